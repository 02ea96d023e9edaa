"""The earlier run that training builds on: the one in `out`, which it resumes, or the one that `init_from` names.

This file finds that run and takes over its settings, without loading torch; initial_model.py loads its weights.
"""

from pathlib import Path
from typing import Any

from tern.errors import TernError
from tern.models.run import LAST_CHECKPOINT, SavedRun, find_model
from tern.models.settings import PARTS, is_same_architecture
from tern.runtime.targets import TARGET, check_trusted


def continued_run(out: object) -> SavedRun | None:
    """The run in the folder `out`, with its latest weights, if it has a checkpoint to resume from."""
    checkpoint = Path(str(out), LAST_CHECKPOINT)
    return SavedRun.open(checkpoint) if checkpoint.exists() else None


def starting_run(init_from: object, out: object) -> SavedRun | None:
    """With `init_from`, the run to take the model from. Once `out` has a checkpoint, that is `out` itself, so the
    run that `init_from` names need no longer exist."""
    if init_from is None:
        return None
    run = continued_run(out) or find_model(Path(str(init_from)))
    if isinstance(run, str):
        raise TernError(
            f"init_from takes a run, and {init_from} is none. For a pretrained model, use experiment=siglip2."
        )
    return run


def inherited_model(start: SavedRun, recipe: dict[str, Any], overridden: set[str], trust_code: bool) -> dict[str, Any]:
    """The `model` settings of `start`, updated with the keys of `recipe` that are `overridden` or are among `PARTS`.

    `hubness` is never inherited, since it stores vectors of the new training data, which the user must ask for.
    """
    is_same_kind = recipe.get("kind") == start.model.get("kind")
    if not (is_same_kind and is_same_architecture(recipe.get(TARGET), start.model[TARGET])):
        raise TernError(
            f"{start.folder} is another kind of model than these settings choose. Give the experiment and model that "
            "it was trained with, such as experiment=siglip2 or model=tern."
        )
    from_recipe = {*overridden, *PARTS, "hubness"}
    replaced, amended = {}, {}
    for key, value in recipe.items():
        if key not in from_recipe:
            continue
        if isinstance(value, dict) and TARGET not in value and start.model.get(key):
            amended[key] = start.model[key] | value  # without a class, it only changes the inherited part's arguments
        else:
            replaced[key] = value
    if not trust_code:
        inherited = {key: value for key, value in start.model.items() if key != TARGET and key not in replaced}
        check_trusted(inherited, start.folder)
    return start.model | replaced | amended
