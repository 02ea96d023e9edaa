"""Composes a command's settings with Hydra, from the files in conf/ and the user's KEY=VALUE overrides.

On top of Hydra, paths need no quoting, and a mistyped key or config name gets one line with the nearest one.
"""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tern.errors import TernError
from tern.runtime.settings import conf_folder, nearest_key

# Keys whose value is one model or file, or a list of them to ensemble. With `*`, a sweep takes each match.
_MODEL_KEYS = {"checkpoint", "embeddings", "scores"}
_LIST_KEYS = _MODEL_KEYS | {"data.path"}
# Keys whose value is a path or a field's name, and so may hold any character.
_QUOTED_KEYS = _LIST_KEYS | {
    "by",
    "collection",
    "data.caption_field",
    "data.catalogue",
    "data.group_field",
    "data.id_field",
    "data.image_field",
    "data.images",
    "data.negative_field",
    "data.split_field",
    "data.weight_field",
    "hydra.sweep.dir",
    "index",
    "init_from",
    "judgements",
    "model.pretrained",
    "model.text_model",
    "out",
    "queries",
    "ratings",
    "rouge_l_file",
    "spacy_model",
    "spice_file",
}
# Keys that may be given with any loss, whether or not its config has them. Another loss warns of the hinge's two.
_KEYS_FOR_ANY_LOSS = {"loss.dimensions", "+loss.dimensions", "loss.margin", "loss.warmup_epochs"}
_UNKNOWN_KEY = re.compile(r"Could not (?:override|delete from config\.) '(?P<key>[^']+)'")


def _if_teran(for_teran: Any, otherwise: Any, *, _root_: DictConfig) -> Any:
    """`${if_teran:A,B}` lets one recipe hold a setting for `model=teran` and another for the rest."""
    return for_teran if OmegaConf.select(_root_, "model.kind") == "teran" else otherwise


OmegaConf.register_new_resolver("if_teran", _if_teran, replace=True)


def compose_config(name: str, overrides: Sequence[str], config_dir: Path | None) -> DictConfig:
    """conf/<name>.yaml with `overrides`, which are in Hydra's grammar. `config_dir` adds the user's configs."""
    try:
        return _compose(name, overrides, config_dir)
    except HydraException as error:
        raise explain_refusal(error, name, overrides, config_dir) from None


def explain_refusal(error: HydraException, name: str, overrides: Sequence[str], config_dir: Path | None) -> TernError:
    """One line on why Hydra could not compose conf/<name>.yaml with these overrides."""
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, _, option = error.missing_cfg_file.rpartition("/")
        hint = "" if config_dir else " For your own configs, set TERN_CONFIG_DIR."
        return TernError(
            f"There is no config {group}={option}. Did you mean {group}={nearest_key(option, error.options)}? "
            f"Choose from {', '.join(error.options)}.{hint}"
        )
    unknown = _UNKNOWN_KEY.match(str(error))
    if unknown is None or unknown["key"].startswith("hydra"):
        return TernError(" ".join(str(error).partition("Config search path")[0].split()))
    key = unknown["key"]
    nearest = nearest_key(key, _known_keys(name, overrides, config_dir) - {key})
    advice = f" To add a new one, write +{key}." if str(error).startswith("Could not override") else ""
    return TernError(f"There is no setting {key}. Did you mean {nearest}?{advice}")


def hydra_override(argument: str, is_sweep: bool = False) -> str:
    """A KEY=VALUE argument as the user typed it, in Hydra's grammar.

    A path is quoted, since spaces, commas, brackets, `=` and accents mean something else there.
    """
    key, _, value = argument.partition("=")
    if key in _KEYS_FOR_ANY_LOSS or key.startswith("+optim."):
        return f"++{argument.lstrip('+')}"  # add or override: whether the key exists depends on the recipe
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if key.lstrip("+") not in _QUOTED_KEYS or is_quoted or value == "null":
        return argument
    if key in _LIST_KEYS and value.startswith("[") and value.endswith("]") and not _exists(value):
        lists = value[1:-1].split("],[")  # several in a sweep
        return f"{key}=" + ",".join(f"[{_quoted(_split_paths(key, listed))}]" for listed in lists)
    if is_sweep and key != "out":
        return f"{key}={_quoted(_split_paths(key, value))}"
    if key in _MODEL_KEYS and "*" in value and not _exists(value):
        raise TernError(f"To evaluate each match of {value}, add --multirun. For their ensemble, write [{value}].")
    return f"{key}={_quoted([value])}"


def resolved(config: DictConfig) -> dict[str, Any]:
    """The composed settings as plain values, with every `${...}` filled in."""
    try:
        missing = sorted(OmegaConf.missing_keys(config))
        if missing:
            raise TernError(f"Give {' and '.join(f'{key}=...' for key in missing)}. See --help.")
        return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    except OmegaConfBaseException as error:
        raise TernError(f"Cannot resolve a setting: {str(error).splitlines()[0]}") from error


def _compose(name: str, overrides: Sequence[str], config_dir: Path | None) -> DictConfig:
    arguments = list(overrides)
    if config_dir is not None:
        arguments.append(f"hydra.searchpath=['file://{config_dir.resolve().as_posix()}']")
    # The caller may itself run under Hydra, which allows one instance at a time.
    callers_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(conf_folder()), version_base="1.3"):
            return compose(name, arguments)
    finally:
        GlobalHydra.instance().hydra = callers_hydra


def _known_keys(name: str, overrides: Sequence[str], config_dir: Path | None) -> set[str]:
    """The dotted keys that exist under the configs that `overrides` choose, and the names of the groups."""
    folders = [folder for folder in (conf_folder(), config_dir) if folder is not None]
    groups = {file.parent.relative_to(folder).as_posix() for folder in folders for file in folder.glob("*/*.yaml")}
    # Of a sweep's choices, the first will do.
    choices = [override.split(",")[0] for override in overrides if override.partition("=")[0] in groups]
    try:
        config = _compose(name, choices, config_dir)
    except HydraException:  # the mistake is among the choices, as with a group of another command
        config = _compose(name, [], config_dir)
    keys = {key for key in _dotted_keys(OmegaConf.to_container(config)) if not key.startswith("loss_defaults")}
    return keys | groups


def _dotted_keys(section: Any, prefix: str = "") -> Iterator[str]:
    for key, value in section.items():
        yield f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _dotted_keys(value, f"{prefix}{key}.")


def _split_paths(key: str, listed: str) -> list[str]:
    """Split at the commas that are not within the name of something that exists, such as `runs/model=tern,seed=0`.

    Among stores, runs and files to evaluate, a `*` stands for any part of a name.
    """
    allows_star = key in _LIST_KEYS
    pieces = listed.split(",")
    paths: list[str] = []
    while pieces:
        # Take as many pieces as together name something; failing that, one.
        for count in range(len(pieces), 0, -1):
            path = ",".join(pieces[:count]).strip(" '\"")
            matches = _matches(path, allows_star)
            if matches:
                break
        if allows_star and "*" in path and not matches:
            raise TernError(f"{key}: nothing matches {path}.")
        paths += matches or [path]
        pieces = pieces[count:]
    return paths


def _matches(path: str, allows_star: bool) -> list[str]:
    if _exists(path):
        return [path]
    if allows_star and "*" in path:
        return sorted(glob.glob(glob.escape(path).replace("[*]", "*")))  # noqa: PTH207
    return []


def _exists(path: str) -> bool:
    """Not by `Path.exists`, which fails on a name that is too long."""
    return os.path.exists(path)  # noqa: PTH110


def _quoted(paths: list[str]) -> str:
    return ",".join(QuotedString(path, Quote.single).with_quotes() for path in paths)
