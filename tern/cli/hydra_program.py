"""Runs `train` and `evaluate` under Hydra, with paths that need no quoting."""

import dataclasses
import sys
import tempfile
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tern.cli.terminal import reporting
from tern.errors import TernError

T = TypeVar("T")

_PATH_KEYS = {"out", "checkpoint", "embeddings", "data.path", "data.images", "model.text_model", "hydra.sweep.dir"}
_PATH_KEYS |= {"rouge_l_file", "spice_file", "spacy_model", "judgements", "ratings"}
_SWEEP_FLAGS = ("-m", "--multirun")


def conf_folder() -> Path:
    """The wheel carries conf/ inside the package; a checkout has it beside."""
    package = Path(__file__).resolve().parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def run_program(name: str, program: Callable[[dict[str, Any]], None], arguments: list[str], command: list[str]) -> None:
    """Run `program` with conf/<name>.yaml and these arguments. `command` is what came before them."""
    is_sweep = any(flag in arguments for flag in _SWEEP_FLAGS)
    arguments = [_quoted(argument, is_sweep) for argument in arguments if argument not in _SWEEP_FLAGS]
    script, *original_arguments = sys.argv

    @hydra.main(str(conf_folder()), name, version_base="1.3")
    def job(config: DictConfig) -> None:
        with reporting():
            own = _sweep_job(config, arguments) if is_sweep else arguments
            sys.argv = [script, *command, *own]  # what Lightning starts the other ranks with
            program(_plain(config))

    with tempfile.TemporaryDirectory() as scratch:
        sweep = [_quoted(f"hydra.sweep.dir={scratch}", False), "--multirun"] if is_sweep else []
        # Hydra wants its overrides in one run, before any flag that follows them.
        overrides = [argument for argument in arguments if _is_override(argument)]
        flags = [argument for argument in arguments if not _is_override(argument)]
        sys.argv = [script, *overrides, *sweep, *flags]
        try:
            job()
        finally:
            sys.argv = [script, *original_arguments]


def _is_override(argument: str) -> bool:
    return argument.startswith("~") or ("=" in argument and not argument.startswith("-"))


def _quoted(argument: str, is_sweep: bool) -> str:
    """Spaces, commas, brackets, `=` and accents mean something else in Hydra's grammar, or nothing."""
    key, _, value = argument.partition("=")
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if key.lstrip("+") not in _PATH_KEYS or is_quoted or value == "null":
        return argument
    is_list = is_sweep and key != "out" and not Path(value).exists()
    parts = value.split(",") if is_list else [value]
    return f"{key}=" + ",".join(QuotedString(part, Quote.single).with_quotes() for part in parts)


def _sweep_job(config: DictConfig, arguments: list[str]) -> list[str]:
    """Give one job of a sweep a folder of its own, named for its values. Returns the arguments that run it alone."""
    overrides = list(HydraConfig.get().overrides.task)
    swept = {
        key for key, _, value in (argument.partition("=") for argument in arguments) if "," in value or "(" in value
    }
    values = [override for override in overrides if override.partition("=")[0] in swept - {"out"}]
    if not OmegaConf.is_missing(config, "out") and not OmegaConf.is_interpolation(config, "out"):
        name = ",".join(values).replace("'", "").replace("/", "_").replace("\\", "_")
        config.out = str(Path(config.out, name))
        overrides.append(_quoted(f"out={config.out}", False))
    return overrides + [argument for argument in arguments if not _is_override(argument)]


def _plain(config: DictConfig) -> dict[str, Any]:
    try:
        if missing := sorted(OmegaConf.missing_keys(config)):
            raise TernError(f"Give {' and '.join(f'{key}=...' for key in missing)}. See --help.")
        return typing.cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    except OmegaConfBaseException as error:
        raise TernError(f"Cannot resolve a setting: {str(error).splitlines()[0]}") from error


def structured(kind: type[T], settings: Any, prefix: str = "") -> T:
    """Fill a dataclass, and those within it, from nested settings."""
    types = typing.get_type_hints(kind)
    if not isinstance(settings, dict):
        raise TernError(f"{prefix.rstrip('.')} is a group of settings: {', '.join(types)}.")
    values = {}
    for key, value in settings.items():
        if key not in types:
            raise TernError(
                f"There is no setting {prefix}{key}. There are {', '.join(prefix + name for name in types)}."
            )
        if types[key] is bool and not isinstance(value, bool):
            raise TernError(f"{prefix}{key} must be true or false; got {value!r}.")
        nested = _best_dataclass(types[key], value)
        values[key] = structured(nested, value, f"{prefix}{key}.") if nested else value
    return kind(**values)


def _best_dataclass(hint: Any, settings: Any) -> Any:
    """The dataclass that `hint` names, or of several the one that knows most of the settings. None if it names none."""
    kinds = [kind for kind in typing.get_args(hint) or [hint] if dataclasses.is_dataclass(kind)]
    given = set(settings) if isinstance(settings, dict) else set()
    return max(kinds, key=lambda kind: len(given & {field.name for field in dataclasses.fields(kind)}), default=None)
