"""Writes a model into a run, and loads one from a run or by a pretrained model's name."""

import hashlib
import logging
import pickle
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from tern.backbones.weights import identify
from tern.data.provenance import record_weights
from tern.data.store import FeatureSpec
from tern.errors import TernError
from tern.io.files import replacing_file
from tern.models import version_1, version_2
from tern.models.architecture import build_model
from tern.models.dual_encoder import DualEncoder
from tern.models.run import LAST_CHECKPOINT, NOT_SAVED_YET, RUN, TEXT_FILES, WEIGHTS, SavedRun, find_model, stop_notice
from tern.models.settings import ZERO_SHOT
from tern.runtime.targets import check_trusted

log = logging.getLogger(__name__)


def describe_model(folder: Path, model: DualEncoder, origin: dict[str, Any]) -> None:
    """Write a run's manifest and text backbone files, but not its weights. `origin` says what made it."""
    model.text.backbone.save_files(folder / TEXT_FILES)
    write_manifest(folder, model, origin)


def write_manifest(folder: Path, model: DualEncoder, origin: dict[str, Any]) -> None:
    """Write run.json."""
    fields = {"model": model.description, "features": model.features.record, "origin": origin}
    RUN.write(folder, fields | {"dimensions": model.dimensions, "pretrained": record_weights(model.pretrained, folder)})


def save_weights(folder: Path, model: DualEncoder, step: int | None = None) -> None:
    """Write model.safetensors, and in it the training `step` that the weights are from."""
    # Copied, because safetensors refuses the tied embeddings that some text models have.
    weights = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in model.state_dict().items()}
    content = safetensors.torch.save(weights, None if step is None else {"step": str(step)})
    with replacing_file(folder / WEIGHTS) as file:
        file.write_bytes(content)  # safetensors' own writer would not raise OSError on a full disk


def load_model(
    path: Path, device: torch.device, *, trust_code: bool = False, dimensions: int | None = None
) -> DualEncoder:
    """Load a model for inference: a run's best weights, one of its checkpoints, or a CLIP or SigLIP model by name.

    `dimensions` truncates each vector to that many leading dimensions.
    """
    run = find_model(path)
    if isinstance(run, str):
        return load_zero_shot(run, device).cut_to(dimensions)
    if not trust_code:
        check_trusted(run.model, Path(run.hub_name or run.folder))
    weights = read_weights(run)
    model = build_model(run.model, run.features, str(run.folder / TEXT_FILES), only_encodes=True)
    model.pretrained |= run.pretrained
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        cause = str(error).splitlines()[-1].strip()
        raise TernError(f"{run.weights} does not fit the model that its run.json and code make: {cause}") from error
    model.run = run
    if is_stopped(run):
        log.warning("%s", stop_notice(str(run.hub_name or run.folder), step_of(run)))
    return model.to(device).eval().cut_to(run.dimensions if dimensions is None else dimensions)


def load_zero_shot(name: str, device: torch.device) -> DualEncoder:
    """Load a pretrained CLIP or SigLIP model as it is, even if its repository on the hub also holds a run."""
    from tern.backbones.halves import vector_width  # slow to import

    width = vector_width(name)
    # It reads only the whole image's vector, so it takes a store without boxes too.
    features = FeatureSpec(extractor=name, width=width, has_boxes=False, has_whole=True, weights=identify(name))
    return build_model({"_target_": ZERO_SHOT}, features).to(device).eval()


def read_weights(run: SavedRun) -> dict[str, Tensor]:
    """The model's state dict, from the run's best weights or from the checkpoint that it was opened by."""
    if run.weights.name == WEIGHTS:
        with RUN.opening(run.folder, SafetensorError):
            weights = safetensors.torch.load_file(run.weights)
    else:
        saved = read_checkpoint(run.folder, run.weights)["state_dict"]
        weights = {name.removeprefix("model."): saved[name] for name in saved if name.startswith("model.")}
    return version_2.upgrade_weights(version_1.upgrade_weights(weights), run.model)


def read_checkpoint(folder: Path, file: Path) -> dict[str, Any]:
    """One of Lightning's checkpoints, of the run in `folder`. No pickled code is run."""
    with RUN.opening(folder, RuntimeError, pickle.UnpicklingError):  # how torch reports a truncated file
        return dict(torch.load(file, map_location="cpu", weights_only=True, mmap=True))


def step_of(run: SavedRun) -> int | None:
    """The training step at which the run's weights were saved, or None if it is not recorded."""
    if run.weights.name != WEIGHTS:
        return int(read_checkpoint(run.folder, run.weights)["global_step"])
    with safetensors.safe_open(run.weights, "pt") as file:
        metadata = file.metadata() or {}
    if "step" in metadata:
        return int(metadata["step"])
    last = run.folder / LAST_CHECKPOINT
    return version_1.best_step(read_checkpoint(run.folder, last)) if last.exists() else None


def is_stopped(run: SavedRun) -> bool:
    """Whether its training has not reached its end."""
    if "finished" in run.origin:
        return not run.origin["finished"]
    last = run.folder / LAST_CHECKPOINT
    if not last.exists():
        return (run.folder / NOT_SAVED_YET).exists()
    try:
        return not version_2.had_finished(read_checkpoint(run.folder, last), run.config())
    except (TernError, KeyError):  # the best weights remain usable even if these files are damaged or missing
        return False


def model_identity(path: Path, model: DualEncoder) -> dict[str, Any]:
    """What results, exports and indexes record of the `model` that was loaded from `path`."""
    cut = {"dimensions": model.dimensions} if model.dimensions else {}
    if model.run:
        return {"path": model.run.hub_name or str(path), "sha256": model.run.weights_hash()} | cut
    fingerprint = safetensors.torch.save({"fingerprint": model.get_buffer("text.backbone.fingerprint").cpu()})
    return {"path": model.features.extractor, "sha256": hashlib.sha256(fingerprint).hexdigest()} | cut
