"""`tern.train`, and the conversion of Hydra's composed config to validated settings, which `tern train` shares."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, open_dict

from tern.data.datasets import is_dataset
from tern.errors import TernError, check_choice
from tern.models.run import SavedRun
from tern.models.settings import HEADS, PARTS, architecture_settings, is_same_architecture
from tern.runtime.composition import compose_config, hydra_override, resolved
from tern.runtime.config_groups import custom_config_folder
from tern.runtime.targets import TARGET
from tern.training.result import TrainedRun
from tern.training.settings import VALIDATION_ARGUMENTS, MatryoshkaSettings, TrainSettings
from tern.training.starting_run import continued_run, inherited_model, starting_run

PathLike = str | os.PathLike[str]

# The setting that each keyword argument of `train` replaces.
_KEYS = {name: f"model.{name}" for name in PARTS} | {
    "loss": "loss",
    "logger": "logger",
    "optim": f"optim.{TARGET}",
    "scheduler": "optim.scheduler",
    "callbacks": "trainer.callbacks",
}
_PLAN_KEYS = [("trainer", "max_epochs"), ("optim", "warmup_steps"), ("validation", "times"), ("validation", "patience")]
# Placeholders for the required keys. Their real values bypass Hydra, and are inserted after composition.
_ANY_OUT = "out=."
_ANY_PATH = "++data.path=."


def train(
    store: Any,
    out: PathLike,
    *overrides: str,
    config_dir: PathLike | None = None,
    **objects: Any,
) -> TrainedRun:
    """Train into the folder `out`, or resume the run there, as `tern train` does.

    Args:
        store: the data. Either `data.path`: a caption file, a data set's folder, a store, or a list of those. Or a
            Hugging Face or map-style PyTorch data set, or a dict of those by split. None for a custom batch source.
        overrides: that command's arguments, such as "experiment=siglip2" or "trainer.max_epochs=3".
        config_dir: a folder of your configs; by default $TERN_CONFIG_DIR.
        objects: `loss`, `scorer`, `image_backbone`, `text_backbone`, `logger` and a list of `callbacks`; and
            `image_tower`, `text_tower`, `optim` and `scheduler`, each as a class or a `functools.partial` of one.
    """
    given: dict[str, Any] = {"out": os.fspath(out)}
    for name, value in objects.items():
        check_choice("A keyword of tern.train", name, _KEYS)
        given[_KEYS[name]] = value
    stand_ins = [_ANY_OUT]
    if store is not None:
        stand_ins.append(_ANY_PATH)
        if is_dataset(store):
            given |= {"data.dataset": store, "data.path": []}
        else:
            paths = [store] if isinstance(store, str | os.PathLike) else store
            given["data.path"] = [os.fspath(path) for path in paths]
    settings = training_settings(_compose(overrides, stand_ins, config_dir), overrides, given)

    from tern.training.fit import fit  # slow to import, so a mistake in the settings is refused first

    return fit(settings)


def training_settings(config: DictConfig, overrides: Sequence[str], given: Mapping[str, Any] = {}) -> TrainSettings:
    """Validate the `config` that Hydra composed from `overrides`, and complete it from any run that it resumes or
    starts from. `given` maps dotted keys to Python values, which cannot pass through Hydra."""
    out = given.get("out") or resolved(config)["out"]
    user_keys = _UserKeys([*overrides, *given])
    start = starting_run(config.get("init_from"), out)
    if start and "kind" in start.model and not user_keys.has("model"):
        with open_dict(config):
            config.model.kind = start.model["kind"]  # so that the resolver `if_teran` sees that run's kind

    values = resolved(config)
    values.pop("loss_defaults", None)
    values["pretrained"] = values["model"].pop("pretrained", None)
    dimensions = values["loss"].pop("dimensions", None) if values.get("loss") else None
    values["matryoshka"] = MatryoshkaSettings.of({} if dimensions is None else {"dimensions": dimensions}, "loss")
    _clear_removed_groups(values, user_keys)
    _insert_objects(values, given, user_keys)
    continued = continued_run(out)
    if continued:
        _apply_fixed_settings(values, continued, user_keys)
    _settle_plan(values, continued, user_keys)
    if start:
        trust_code = values["trust_code"] is True
        values["model"] = inherited_model(start, values["model"], user_keys.under("model"), trust_code)

    model = values["model"]
    if dimensions and is_same_architecture(model.get(TARGET), HEADS):
        model.setdefault("rotate", True)
    if model.get("scorer") and "pooling" in user_keys.under("model"):
        raise TernError("model.pooling has no effect beside a custom scorer. Leave it out, or give +model.scorer=null.")
    return TrainSettings.of(values)


def model_settings(overrides: Sequence[str], config_dir: PathLike | None) -> dict[str, Any]:
    """The config group `model` that `tern train` would compose from these `overrides`."""
    model: dict[str, Any] = resolved(_compose(overrides, [_ANY_OUT, _ANY_PATH], config_dir))["model"]
    architecture_settings({key: value for key, value in model.items() if key != "pretrained"})
    return model


class _UserKeys:
    """The keys that the user has set explicitly, as opposed to those that come from a recipe."""

    def __init__(self, overrides: Sequence[str]) -> None:
        keys = [override.partition("=")[0].lstrip("+") for override in overrides]
        self.paths = [re.split("[./]", key) for key in keys]

    def has(self, key: str) -> bool:
        """Whether the user gave this top-level key, such as `model` or `~loss`."""
        return [key] in self.paths

    def under(self, group: str) -> set[str]:
        """The keys that the user set inside a group, such as `lr` for `optim`."""
        return {path[1] for path in self.paths if path[0] == group and len(path) > 1}


def _compose(overrides: Sequence[str], stand_ins: Sequence[str], config_dir: PathLike | None) -> DictConfig:
    folder = custom_config_folder() if config_dir is None else Path(config_dir)
    return compose_config("train", [*map(hydra_override, overrides), *stand_ins], folder)


def _clear_removed_groups(values: dict[str, Any], user_keys: _UserKeys) -> None:
    """For `~loss` or `~optim`, also drop the recipe's keys in that group. Hydra removes only the group's file."""
    for group in ("loss", "optim"):
        if user_keys.has(f"~{group}") and not user_keys.has(group):
            section = values.get(group, {})
            values[group] = {key: value for key, value in section.items() if key in user_keys.under(group)}


def _insert_objects(values: dict[str, Any], given: Mapping[str, Any], user_keys: _UserKeys) -> None:
    for key, value in given.items():
        group, _, name = key.rpartition(".")
        section = values.setdefault(group, {}) if group else values
        section[name] = value
    # The keywords of an optimiser's partial override the recipe's settings, but not the user's.
    keywords = getattr(given.get(_KEYS["optim"]), "keywords", {})
    for name, value in keywords.items():
        if name in values["optim"] and name not in user_keys.under("optim"):
            values["optim"][name] = value


def _settle_plan(values: dict[str, Any], continued: SavedRun | None, user_keys: _UserKeys) -> None:
    """Drop the recipe's length or times of validation where the user, or the run that is resumed, has others."""
    trainer, validation = values.get("trainer", {}), values.get("validation", {})
    given = user_keys.under("trainer")
    began_with = continued.config() if continued else {}
    if trainer.get("steps") and began_with:
        # The recipe may have counted epochs when the run began, and its change must not make a finished run go on.
        for group, key in _PLAN_KEYS:
            if group in values and key not in user_keys.under(group):
                values[group][key] = began_with[group].get(key)

    if "steps" in given and trainer.get("steps") is not None:
        if "max_epochs" not in given:
            trainer["max_epochs"] = None
    elif trainer.get("max_epochs"):
        trainer["steps"] = None

    # A custom scheduler may watch the validation at each epoch's end.
    has_scheduler = values.get("optim", {}).get("scheduler") is not None
    if "times" not in user_keys.under("validation") and (has_scheduler or trainer.keys() & VALIDATION_ARGUMENTS):
        validation["times"] = None


def _apply_fixed_settings(values: dict[str, Any], run: SavedRun, user_keys: _UserKeys) -> None:
    """A resumed run keeps its architecture's class and any `fixed_settings`, even if the recipe has since changed."""
    if not is_same_architecture(values["model"].get(TARGET), run.model[TARGET]):
        return  # resuming is refused later, with all the settings that differ
    values["model"][TARGET] = run.model[TARGET]
    for group, fixed in run.origin.get("fixed_settings", {}).items():
        values[group] |= {key: value for key, value in fixed.items() if key not in user_keys.under(group)}
