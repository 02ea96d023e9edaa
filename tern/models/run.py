"""The run: a folder with all that a trained model needs on another machine. See docs/formats.md."""

import hashlib
import re
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from tern.data.collection import Collection
from tern.data.store import FeatureSpec
from tern.errors import TernError
from tern.files import replacing_file
from tern.manifest import FolderFormat
from tern.models.config import HeadSettings, ModelConfig
from tern.models.dual_encoder import DualEncoder
from tern.models.heads import HeadsEncoder
from tern.models.reasoning import ReasoningEncoder
from tern.models.text import TextBackbone
from tern.models.zero_shot import ZeroShotEncoder
from tern.pretrained import ALIASES, canonical_name

WEIGHTS = "model.safetensors"
LAST_CHECKPOINT = "last.ckpt"
CONFIG = "config.yaml"
NOT_SAVED_YET = ".not-saved-yet"  # tells a run that died young from one whose checkpoint was tidied away
_TEXT = "text"
_ARCHITECTURES = {ReasoningEncoder: "reasoning", ZeroShotEncoder: "zero-shot", HeadsEncoder: "heads"}
_CONTENTS = (WEIGHTS, LAST_CHECKPOINT, CONFIG, NOT_SAVED_YET, _TEXT, "logs", "wandb")
RUN = FolderFormat(kind="run", version=1, made_by="`tern train` or `tern import`", contents=_CONTENTS)


def describe_model(folder: Path, model: DualEncoder, origin: dict[str, Any]) -> None:
    """Write all of a run but its weights. `origin` says what made it."""
    if isinstance(model, ReasoningEncoder):
        model.text_backbone.save_description(folder / _TEXT)
    architecture = _ARCHITECTURES[type(model)]
    parts = {"model": asdict(model.config), "features": asdict(model.features), "origin": origin}
    RUN.write(folder, {"architecture": architecture} | parts)


def save_weights(folder: Path, model: DualEncoder) -> None:
    with replacing_file(folder / WEIGHTS) as file:
        file.write_bytes(_serialised(model))  # not by safetensors itself, so that a full disk is an OSError


def load_model(path: Path, device: torch.device) -> DualEncoder:
    """Ready to encode: a run's best weights, those in its `last.ckpt`, or a CLIP or SigLIP model by name."""
    if name := _pretrained_name(path):
        return ZeroShotEncoder(name).to(device).eval()
    folder, weights_file = _locate(path)
    with RUN.opening(folder) as manifest:
        if not weights_file.is_file():
            raise TernError(f"{folder} has no {weights_file.name} yet. Train it to the end of an epoch.")
        model = _untrained(folder, manifest)
        model.load_state_dict(_read_weights(weights_file))
    return model.to(device).eval()


def model_identity(path: Path, model: DualEncoder) -> dict[str, str]:
    """What results and indexes record of the `model` that was loaded from `path`."""
    if name := _pretrained_name(path):
        return {"path": name, "sha256": hashlib.sha256(_serialised(model)).hexdigest()}
    return {"path": str(path), "sha256": weights_hash(path)}


def weights_hash(run: Path) -> str:
    with _locate(run)[1].open("rb") as weights:
        return hashlib.file_digest(weights, "sha256").hexdigest()


def was_trained_on(path: Path, collection: Collection) -> bool:
    if _pretrained_name(path):
        return False
    with RUN.opening(_locate(path)[0]) as manifest:
        return bool(manifest["origin"].get("data") == collection.digest)


def _pretrained_name(path: Path) -> str | None:
    """The Hugging Face model that `path` means, unless it means a run. `runs/typo` does if `runs` is a folder."""
    name = path.as_posix()
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not path.parent.exists()
    if not RUN.holds(path) and (name in ALIASES or is_hub_name or (path / "config.json").is_file()):
        return canonical_name(name)
    return None


def _untrained(folder: Path, manifest: dict[str, Any]) -> DualEncoder:
    settings = manifest["model"]
    match manifest["architecture"]:
        case "zero-shot":
            return ZeroShotEncoder(settings["name"])
        case "heads":
            own = {field.name: settings[field.name] for field in fields(HeadSettings)}
            return HeadsEncoder(settings["name"], HeadSettings(**own))
    config = ModelConfig(**settings)
    backbone = TextBackbone(config, str(folder / _TEXT), pretrained=False)
    return ReasoningEncoder(config, FeatureSpec(**manifest["features"]), backbone)


def _serialised(model: DualEncoder) -> bytes:
    # Cloned, because safetensors refuses the tied embeddings that some text models have.
    weights = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in model.state_dict().items()}
    return safetensors.torch.save(weights)


def _read_weights(file: Path) -> dict[str, torch.Tensor]:
    if file.name == WEIGHTS:
        return safetensors.torch.load_file(file)
    saved = torch.load(file, map_location="cpu", weights_only=True, mmap=True)["state_dict"]
    return {name.removeprefix("model."): tensor for name, tensor in saved.items()}


def _locate(path: Path) -> tuple[Path, Path]:
    """The run's folder and the file of weights that `path` means."""
    if path.name in (WEIGHTS, LAST_CHECKPOINT):
        return path.parent, path
    if path.is_file():
        raise TernError(f"{path} is a file, not a run. If it is one of the authors' checkpoints, use `tern import`.")
    return path, path / WEIGHTS
