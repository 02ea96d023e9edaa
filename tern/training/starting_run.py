"""`init_from`: a new run begins as another run's model."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tern.errors import TernError, abridge
from tern.models.run import LAST_CHECKPOINT, TEXT_FILES, SavedRun, find_model
from tern.models.settings import PARTS
from tern.runtime.targets import TARGET, check_trusted

if TYPE_CHECKING:
    from tern.data.store import FeatureSpec
    from tern.models.dual_encoder import DualEncoder

log = logging.getLogger(__name__)


def starting_run(init_from: object, out: object) -> SavedRun | None:
    """The run to take the model from. Once `out` has a checkpoint, that is `out` itself, so the other may be gone."""
    if init_from is None:
        return None
    if (own := Path(str(out), LAST_CHECKPOINT)).exists():
        return SavedRun.open(own)
    if isinstance(run := find_model(Path(str(init_from))), str):
        raise TernError(
            f"init_from takes a run, and {init_from} is none. For a pretrained model, use experiment=siglip2."
        )
    return run


def predates(out: object, key: str) -> bool:
    """Whether `out` holds a run to continue that began before this setting of the model existed."""
    return (own := Path(str(out), LAST_CHECKPOINT)).exists() and key not in SavedRun.open(own).model


def fixed_settings(out: object) -> dict[str, Any]:
    """The `data` settings that the run in `out` continues with, whatever the recipe says by now."""
    last = Path(str(out), LAST_CHECKPOINT)
    return dict(SavedRun.open(last).origin.get("fixed_settings", {})) if last.exists() else {}


def inherited_model(start: SavedRun, recipe: dict[str, Any], overridden: set[str], trust_code: bool) -> dict[str, Any]:
    """The `model` settings of `start`, with those of `recipe` that the user has `overridden` or that name a part."""
    if recipe.get(TARGET) != start.model[TARGET] or recipe.get("kind") != start.model.get("kind"):
        raise TernError(
            f"{start.folder} is another kind of model than these settings choose. Give the experiment and model that "
            "it was trained with, such as experiment=siglip2 or model=tern."
        )
    own = {key: value for key, value in recipe.items() if key in overridden or key in PARTS}
    # A part without a class of its own changes some arguments of the run's.
    changed = {
        key: start.model[key] | part
        for key, part in own.items()
        if isinstance(part, dict) and TARGET not in part and start.model.get(key)
    }
    if not trust_code:
        replaced = {TARGET, *own.keys() - changed.keys()}
        check_trusted({key: value for key, value in start.model.items() if key not in replaced}, start.folder)
    return start.model | own | changed


def own_model(out: Path, settings: dict[str, Any], features: "FeatureSpec") -> "DualEncoder":
    """The model of a run without `init_from`. One that continues has its text encoder in its own folder, and so
    does not depend on what that encoder's name stands for by now."""
    from tern.models.architecture import build_model  # imports torch, which the checks above do not wait for

    run = SavedRun.open(out) if (out / LAST_CHECKPOINT).exists() and (out / TEXT_FILES).is_dir() else None
    if run is None or any(run.model.get(key) != settings.get(key) for key in ("text_model", "text_layers")):
        return build_model(settings, features)
    model = build_model(settings, features, str(out / TEXT_FILES))
    model.pretrained |= run.pretrained
    return model


def started_model(start: SavedRun, settings: dict[str, Any], offered: "FeatureSpec") -> "DualEncoder":
    """The model that `settings` describe, for the features of `start`. `take_weights` completes it."""
    from tern.models.architecture import build_model

    same_text = settings.get("text_model") == start.model.get("text_model")
    features = start.features
    if features.extractor is None:
        features = replace(features, extractor=offered.extractor, weights=offered.weights)
    model = build_model(settings, features, str(start.folder / TEXT_FILES) if same_text else None)
    model.pretrained |= start.pretrained if same_text else {}
    return model


def take_weights(model: "DualEncoder", start: SavedRun) -> None:
    """All those of `start` that the model has a place for."""
    from tern.models.saving import read_weights

    same_text = model.description.get("text_model") == start.model.get("text_model")
    saved, needed = read_weights(start), model.state_dict()
    taken = {
        name: saved[name]
        for name in saved.keys() & needed.keys()
        if saved[name].shape == needed[name].shape and (same_text or not name.startswith("text.backbone."))
    }
    changed = {key for key in PARTS if model.description.get(key) != start.model.get(key)}
    if same_text and not changed and (misfits := sorted((saved.keys() & needed.keys()) - taken.keys())):
        raise TernError(
            f"These settings change the shape of {abridge(misfits, 3)} in {start.folder}. Leave its sizes alone."
        )
    model.load_state_dict(taken, strict=False)
    log.info("The model's settings and weights come from %s.", start.weights)
    if fresh := sorted(needed.keys() - taken.keys()):
        log.warning("It has no weights for %s, which start as in a new run.", abridge(fresh, 3))
    lost = sorted(name for name in saved.keys() - needed.keys() if ".backbone." in name)
    if lost and start.model.get("unfrozen_layers"):
        log.warning("This model has no place for its %s, so those layers are as pretrained again.", abridge(lost, 3))
