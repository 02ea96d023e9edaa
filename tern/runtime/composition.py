"""What `tern train`, `tern evaluate` and `tern.train` share of Hydra: paths without quoting, and plain settings."""

import glob
import os
from pathlib import Path
from typing import Any, cast

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tern.errors import TernError

_PATH_KEYS = {
    "out",
    "checkpoint",
    "embeddings",
    "scores",
    "data.path",
    "data.images",
    "model.text_model",
    "hydra.sweep.dir",
}
_PATH_KEYS |= {"init_from", "rouge_l_file", "spice_file", "spacy_model", "judgements", "ratings"}
_PATH_KEYS |= {"data.image_field", "data.caption_field", "data.split_field", "data.id_field"}
_PATH_KEYS |= {"index", "queries", "by", "data.catalogue", "data.group_field", "data.weight_field"}
_LIST_KEYS = {"data.path", "checkpoint", "embeddings", "scores"}
_HINGE_KEYS = {"loss.margin", "loss.warmup_epochs"}  # released commands give them with any loss


def _if_teran(for_teran: Any, otherwise: Any, *, _root_: DictConfig) -> Any:
    """`${if_teran:A,B}` lets one recipe hold a setting for `model=teran` and another for the rest."""
    return for_teran if OmegaConf.select(_root_, "model.kind") == "teran" else otherwise


OmegaConf.register_new_resolver("if_teran", _if_teran, replace=True)


def hydra_override(argument: str, is_sweep: bool = False) -> str:
    """Quote a path, since spaces, commas, brackets, `=` and accents mean something else in Hydra's grammar."""
    key, _, value = argument.partition("=")
    if (
        key in _HINGE_KEYS or key.lstrip("+") == "loss.dimensions" or key.startswith("+optim.")
    ):  # whether these exist depends on the recipe
        return f"++{argument.lstrip('+')}"
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if key.lstrip("+") not in _PATH_KEYS or is_quoted or value == "null":
        return argument
    if key in _LIST_KEYS and value.startswith("[") and value.endswith("]") and not Path(value).exists():
        return f"{key}=" + ",".join(f"[{_quoted(_paths(key, own))}]" for own in value[1:-1].split("],["))
    if key in _LIST_KEYS - {"data.path"} and "*" in value and not is_sweep and not os.path.exists(value):  # noqa: PTH110
        raise TernError(f"To evaluate each match of {value}, add --multirun. For their ensemble, write [{value}].")
    return f"{key}={_quoted(_paths(key, value) if is_sweep and key != 'out' else [value])}"


def resolved(config: DictConfig) -> dict[str, Any]:
    """The composed settings as plain values."""
    try:
        if missing := sorted(OmegaConf.missing_keys(config)):
            raise TernError(f"Give {' and '.join(f'{key}=...' for key in missing)}. See --help.")
        return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    except OmegaConfBaseException as error:
        raise TernError(f"Cannot resolve a setting: {str(error).splitlines()[0]}") from error


def _paths(key: str, listed: str) -> list[str]:
    """Split at the commas that are not within the name of something that exists, such as `runs/model=tern,seed=0`.

    Among stores, runs and files to evaluate, a `*` stands for any part of a name.
    """
    may_match = key in _LIST_KEYS

    def existing(text: str) -> list[str]:
        """Not by `Path.exists`, which fails on a name that is too long."""
        path = text.strip(" '\"")
        if os.path.exists(path) or not (may_match and "*" in path):  # noqa: PTH110
            return [path] * os.path.exists(path)  # noqa: PTH110
        return sorted(glob.glob(glob.escape(path).replace("[*]", "*")))  # noqa: PTH207

    pieces, paths = listed.split(","), list[str]()
    while pieces:
        count = next((n for n in range(len(pieces), 0, -1) if existing(",".join(pieces[:n]))), 1)
        text, pieces = ",".join(pieces[:count]), pieces[count:]
        if may_match and "*" in text and not existing(text):
            raise TernError(f"{key}: nothing matches {text}.")
        paths += existing(text) or [text.strip(" '\"")]
    return paths


def _quoted(paths: list[str]) -> str:
    return ",".join(QuotedString(path, Quote.single).with_quotes() for path in paths)
