"""The part of an `ExportRecord` that follows from the model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tern.data.export_record import ExportRecord
from tern.errors import TernError
from tern.models.dual_encoder import DualEncoder
from tern.models.formulas import FORMULAS
from tern.models.retriever import Retriever

_FLOOR = ", where a region's max over words is at least 0"


def widths_of(model: DualEncoder) -> list[int]:
    """The width of its single vectors, and then that of its regions and words if it has any."""
    return model.for_search(Retriever(model).encode_texts(["a"])).widths


def record_of_model(
    identity: Mapping[str, Any], pooling: str, floor_regions: bool, widths: Sequence[int], tokens: bool
) -> ExportRecord:
    """`identity` is from `model_identity`. Without `tokens`, the files hold single vectors, which a cosine scores."""
    model_has_tokens = len(widths) > 1
    if tokens and not model_has_tokens:
        raise TernError("This model ranks by single vectors, and has no regions or words. Leave out `tokens`.")
    if model_has_tokens and not tokens:
        pooling, floor_regions = "cls", False
    formula = FORMULAS.get(pooling)
    if formula and floor_regions:
        formula += _FLOOR
    path = Path(identity["path"])
    return ExportRecord(
        model=identity["path"],
        model_sha256=identity["sha256"],
        model_folder=path if path.exists() else None,
        dimensions=identity.get("dimensions"),
        widths=list(widths if tokens else widths[:1]),
        pooling=pooling,
        formula=formula,
        floor_regions=int(floor_regions),
        lacks_tokens=model_has_tokens and not tokens,
    )
