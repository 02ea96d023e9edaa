"""Builds the model that training starts with: a new one, or with `init_from` one with another run's weights."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from tern.backbones.image import ImageBackbone
from tern.backbones.precision import available_precisions
from tern.backbones.tunable_image import TunableImageBackbone
from tern.backbones.tuning import is_tuned
from tern.data.store import FeatureSpec
from tern.errors import TernError, abridge
from tern.models.architecture import build_model
from tern.models.dual_encoder import DualEncoder
from tern.models.run import TEXT_FILES, SavedRun
from tern.models.saving import read_weights
from tern.models.settings import PARTS
from tern.runtime.allocator import map_large_blocks
from tern.runtime.devices import autocast_dtype
from tern.training.settings import TrainSettings
from tern.training.starting_run import continued_run, starting_run

log = logging.getLogger(__name__)


def initial_model(settings: TrainSettings, features: FeatureSpec, device: torch.device) -> DualEncoder:
    """Build the model for these `features`, on `device`. For a resumed run, Lightning loads the checkpoint later."""
    torch.manual_seed(settings.seed)
    start = starting_run(settings.init_from, settings.out)
    model = _build_new(settings, features) if start is None else _build_like(start, settings, features)
    _start_tuning(model, settings, device)
    if start is not None:
        _load_matching_weights(model, start)
    model.to(device)
    if settings.validation.shares and not model.is_pretrained:
        raise TernError("validation.shares needs a pretrained model, as in experiment=finetune. Leave it out.")
    largest = max(settings.matryoshka.dimensions, default=0)
    if largest and largest > model.eval().width:
        raise TernError(f"loss.dimensions has {largest}, but the model's vectors have only {model.width}.")
    return model


def _build_new(settings: TrainSettings, features: FeatureSpec) -> DualEncoder:
    """A resumed run uses its saved text encoder's files, since the encoder's name may now refer to other ones."""
    run = continued_run(settings.out)
    text_files = Path(settings.out, TEXT_FILES)
    if run is None or not text_files.is_dir():
        return build_model(settings.model, features)
    if any(run.model.get(key) != settings.model.get(key) for key in ("text_model", "text_layers")):
        return build_model(settings.model, features)  # `read_run_state` later refuses the changed setting
    model = build_model(settings.model, features, str(text_files))
    model.pretrained |= run.pretrained
    return model


def _build_like(start: SavedRun, settings: TrainSettings, offered: FeatureSpec) -> DualEncoder:
    """Build for the features that `start` was trained on. An imported run records no extractor, so takes the data's."""
    features = start.features
    if features.extractor is None:
        features = replace(features, extractor=offered.extractor, weights=offered.weights)
    if settings.model.get("text_model") != start.model.get("text_model"):
        return build_model(settings.model, features)
    model = build_model(settings.model, features, str(start.folder / TEXT_FILES))
    model.pretrained |= start.pretrained
    return model


def _start_tuning(model: DualEncoder, settings: TrainSettings, device: torch.device) -> None:
    """Make the unfrozen blocks of pretrained backbones trainable."""
    trainer = settings.trainer
    tuned = [backbone for backbone in (model.image.backbone, model.text.backbone) if is_tuned(backbone)]
    if trainer.gradient_checkpointing and not tuned:
        raise TernError("trainer.gradient_checkpointing is for model.unfrozen_layers. Use trainer.chunk_size instead.")
    if tuned and device.type == "cpu":
        map_large_blocks()
    dtype = autocast_dtype(trainer.precision, device)
    for backbone in tuned:
        backbone.start_training(dtype=dtype, checkpoints=trainer.gradient_checkpointing)
    if trainer.frozen_precision:
        _quantize_frozen_blocks(model.image.backbone, device)


def _quantize_frozen_blocks(backbone: ImageBackbone, device: torch.device) -> None:
    if not (isinstance(backbone, TunableImageBackbone) and backbone.has_cacheable_part):
        raise TernError(
            "trainer.frozen_precision is for the frozen blocks of an image backbone that trains, as in "
            "experiment=finetune. Leave it out. For a backbone that is frozen whole, use tern prepare --precision int8."
        )
    if "int8" not in available_precisions(device):
        raise TernError("trainer.frozen_precision=int8 needs training on an x86 CPU with AVX2. Leave it out.")
    backbone.run_frozen_blocks_in_int8()


def _load_matching_weights(model: DualEncoder, start: SavedRun) -> None:
    """Load the weights of `start` that fit the model, and warn of missing weights and of unused fine-tuned ones."""
    has_same_text_model = model.description.get("text_model") == start.model.get("text_model")
    has_same_parts = all(model.description.get(key) == start.model.get(key) for key in PARTS)
    saved, needed = read_weights(start), model.state_dict()
    common = saved.keys() & needed.keys()
    if not has_same_text_model:
        common = {name for name in common if not name.startswith("text.backbone.")}
    misfits = {name for name in common if saved[name].shape != needed[name].shape}
    if misfits and has_same_text_model and has_same_parts:
        raise TernError(
            f"These settings change the shape of {abridge(sorted(misfits), 3)} in {start.folder}. "
            "Leave its sizes alone."
        )
    loaded = common - misfits
    model.load_state_dict({name: saved[name] for name in loaded}, strict=False)

    log.info("The model's settings and weights come from %s.", start.weights)
    fresh = sorted(needed.keys() - loaded)
    if fresh:
        log.warning("It has no weights for %s, which start as in a new run.", abridge(fresh, 3))
    lost = sorted(name for name in saved.keys() - needed.keys() if ".backbone." in name)
    if lost and start.model.get("unfrozen_layers"):
        log.warning("This model has no place for its %s, so those layers are as pretrained again.", abridge(lost, 3))
