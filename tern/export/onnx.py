"""Exports a model's text and image encoders as ONNX graphs, for use without PyTorch. See docs/model-export.md."""

import logging
from importlib.util import find_spec
from pathlib import Path

import torch

from tern.errors import TernError
from tern.export.onnx_encoders import OnnxEncoder, OnnxPhotoEncoder, OnnxRegionEncoder, OnnxTextEncoder
from tern.export.onnx_graphs import write_graphs
from tern.io.manifest import FolderFormat
from tern.models.formulas import FORMULAS, floors_regions, pooling_of
from tern.models.saving import load_model, model_identity

log = logging.getLogger(__name__)

_CONTENTS = (
    "text.onnx",
    "text_batch.onnx",
    "text.onnx.data",
    "image.onnx",
    "image_batch.onnx",
    "image.onnx.data",
    "tokenizer.json",
)
ONNX = FolderFormat(kind="onnx", version=1, made_by="`tern export --onnx`", contents=_CONTENTS)


def export_onnx(run: Path, out: Path, trust_code: bool, dimensions: int | None = None) -> None:
    """Write the folder `out`. Nothing is written unless ONNX Runtime reproduces the model's vectors."""
    if not all(find_spec(package) for package in ("onnx", "onnxscript", "onnxruntime")):
        raise TernError("Exporting to ONNX needs tern's onnx extra: pip install onnx onnxscript onnxruntime")
    with ONNX.replacing(out) as folder, torch.no_grad():
        model = load_model(run, torch.device("cpu"), trust_code=trust_code, dimensions=dimensions)
        text = OnnxTextEncoder(model)
        image = OnnxPhotoEncoder(model) if model.reads_photos else OnnxRegionEncoder(model)
        (folder / "tokenizer.json").write_text(text.tokenizer.to_str(), encoding="utf-8")
        difference = max(_export(text, folder / "text.onnx"), _export(image, folder / "image.onnx"))
        pooling = pooling_of(model.scorer)
        input_size = image.network.input_size if isinstance(image, OnnxPhotoEncoder) else None
        manifest = {
            "model": model_identity(run, model),
            "width": model.width,
            "short_side": input_size.short_side if input_size else None,
            "pooling": pooling,
            "formula": FORMULAS.get(pooling),
            "floor_regions": floors_regions(model.scorer),
        }
        ONNX.write(folder, manifest)
    log.info("Wrote %s. In ONNX Runtime, its vectors were within %.0e of the model's.", out, difference)
    if not model.reads_photos:
        log.warning("The model was trained on ready features, so image.onnx takes those, and no photo.")


def _export(encoder: OnnxEncoder, file: Path) -> float:
    """Write an encoder's graphs. Returns the largest difference between their outputs and the model's."""
    log.info("Exporting the %s encoder.", file.stem)
    batch_file = file.with_stem(f"{file.stem}_batch")
    try:
        return write_graphs(encoder, file, batch_file)
    except TernError:  # a custom part may be traceable only for a fixed number of items
        batch_file.unlink(missing_ok=True)
    difference = write_graphs(encoder, file, None)
    log.warning(
        "There is no %s, since the %s encoder can be traced only for one item a call. For batches, a custom part must "
        "mask its padding, and call neither len() nor Ragged.of().",
        batch_file.name,
        file.stem,
    )
    return difference
