"""The run: a folder with all that a trained model needs on another machine. See docs/formats.md."""

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from tern.data.collection import Collection
from tern.data.store import FeatureSpec
from tern.errors import TernError
from tern.files import replacing_file
from tern.manifest import FolderFormat
from tern.models.config import ModelConfig
from tern.models.dual_encoder import DualEncoder
from tern.models.text import TextBackbone

RUN = FolderFormat(kind="run", version=1, made_by="`tern train` or `tern import`")
WEIGHTS = "model.safetensors"
LAST_CHECKPOINT = "last.ckpt"
_TEXT = "text"


def describe_model(folder: Path, model: DualEncoder, origin: dict[str, Any]) -> None:
    """Write all of a run but its weights. `origin` says what made it."""
    model.text_backbone.save_description(folder / _TEXT)
    RUN.write(folder, {"model": asdict(model.config), "features": asdict(model.features), "origin": origin})


def save_weights(folder: Path, model: DualEncoder) -> None:
    # Cloned, because safetensors refuses the tied embeddings that some text models have.
    weights = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in model.state_dict().items()}
    with replacing_file(folder / WEIGHTS) as file:
        file.write_bytes(safetensors.torch.save(weights))  # so that a full disk is an OSError


def load_model(path: Path, device: torch.device) -> DualEncoder:
    """A run's best weights, or those in its `last.ckpt` if that is `path`, ready to encode."""
    folder, weights_file = _locate(path)
    with RUN.opening(folder) as manifest:
        if not weights_file.is_file():
            raise TernError(f"{folder} has no {weights_file.name} yet. Train it to the end of an epoch.")
        config = ModelConfig(**manifest["model"])
        backbone = TextBackbone(config, str(folder / _TEXT), pretrained=False)
        model = DualEncoder(config, FeatureSpec(**manifest["features"]), backbone)
        if weights_file.name == WEIGHTS:
            weights = safetensors.torch.load_file(weights_file)
        else:
            saved = torch.load(weights_file, map_location="cpu", weights_only=True, mmap=True)["state_dict"]
            weights = {name.removeprefix("model."): tensor for name, tensor in saved.items()}
        model.load_state_dict(weights)
    return model.to(device).eval()


def model_identity(path: Path) -> dict[str, str]:
    """What results and indexes record of the model that made them."""
    with _locate(path)[1].open("rb") as weights:
        return {"path": str(path), "sha256": hashlib.file_digest(weights, "sha256").hexdigest()}


def was_trained_on(path: Path, collection: Collection) -> bool:
    with RUN.opening(_locate(path)[0]) as manifest:
        return bool(manifest["origin"].get("data") == collection.digest)


def _locate(path: Path) -> tuple[Path, Path]:
    """The run's folder and the file of weights that `path` means."""
    if path.name in (WEIGHTS, LAST_CHECKPOINT):
        return path.parent, path
    if path.is_file():
        raise TernError(f"{path} is a file, not a run. If it is one of the authors' checkpoints, use `tern import`.")
    return path, path / WEIGHTS
