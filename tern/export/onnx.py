"""Writes a model's encoders as ONNX graphs, for applications without PyTorch. See docs/export.md."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from tern.errors import TernError
from tern.export.onnx_encoders import PhotoSide, RegionSide, Side, TextSide, Trial
from tern.io.manifest import FolderFormat
from tern.models.formulas import FORMULAS, floors_regions, pooling_of
from tern.models.saving import load_model, model_identity

log = logging.getLogger(__name__)

_CONTENTS = ("text.onnx", "text.onnx.data", "image.onnx", "image.onnx.data", "tokenizer.json")
ONNX = FolderFormat(kind="onnx", version=1, made_by="`tern export --onnx`", contents=_CONTENTS)
_OPSET = 20
_TOLERANCE = 1e-3


def export_onnx(run: Path, out: Path, trust_code: bool, dimensions: int | None = None) -> None:
    """Nothing is written unless ONNX Runtime gives the model's own vectors."""
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise TernError("--onnx needs tern's `onnx` extra: pip install onnx onnxscript onnxruntime")
    with ONNX.replacing(out) as folder, torch.no_grad():
        model = load_model(run, torch.device("cpu"), trust_code=trust_code, dimensions=dimensions)
        text, image = TextSide(model), (PhotoSide if model.reads_photos else RegionSide)(model)
        (folder / "tokenizer.json").write_text(text.tokenizer.to_str(), encoding="utf-8")
        difference = max(_export(text, folder / "text.onnx"), _export(image, folder / "image.onnx"))
        pooling = pooling_of(model.scorer)
        scoring = {"pooling": pooling, "formula": FORMULAS.get(pooling), "floor_regions": floors_regions(model.scorer)}
        size = image.network.input_size if isinstance(image, PhotoSide) else None
        sizes = {"width": model.width, "short_side": size and size.short_side}
        ONNX.write(folder, {"model": model_identity(run, model)} | sizes | scoring)
    log.info("Wrote %s. In ONNX Runtime, its vectors were within %.0e of the model's.", out, difference)
    if not model.reads_photos:
        log.warning("The model was trained on ready features, so image.onnx takes those, and no photo.")


def _export(side: Side, file: Path) -> float:
    """Returns the largest difference that the trials found."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    log.info("Exporting the %s encoder.", file.stem)
    trials = side.eval().trials()
    with _converting(file.stem):
        program = torch.onnx.export(
            side,
            kwargs={name: torch.from_numpy(own) for name, own in trials[0].inputs.items()},
            output_names=["vector", "tokens"][: len(trials[0].expected)],
            dynamic_shapes=side.axes,
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # stack traces, with this machine's paths
    program.save(file, external_data=True)  # which ONNX Runtime maps, rather than reads
    with _converting(file.stem):
        difference = _largest_difference(file, trials)
    if not difference <= _TOLERANCE:
        raise TernError(
            f"The {file.stem} encoder cannot be exported to ONNX: its graph's vectors differ from the model's by "
            f"{difference:.2g}, where {_TOLERANCE} is allowed. Use the model through `tern.load`."
        )
    return difference


def _largest_difference(file: Path, trials: list[Trial]) -> float:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    pairs = (pair for trial in trials for pair in zip(session.run(None, trial.inputs), trial.expected, strict=True))
    return float(np.max([abs(own - due.numpy()).max() if own.shape == due.shape else np.inf for own, due in pairs]))


@contextmanager
def _converting(side: str) -> Iterator[None]:
    """Keep the exporter's pages of notices, and of failures, from the user."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    except Exception as error:  # the exporter and the runtime each have their own
        first: BaseException = error
        while first.__cause__:
            first = first.__cause__
        cause = str(first).strip().partition("\n")[0][:300].removesuffix(".")
        raise TernError(
            f"The {side} encoder cannot be exported to ONNX ({type(first).__name__}: {cause}). "
            "Use the model through `tern.load`."
        ) from error
    finally:
        logging.disable(logging.NOTSET)
