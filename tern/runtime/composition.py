"""What `tern train`, `tern evaluate` and `tern.train` share of Hydra: paths without quoting, and plain settings."""

from pathlib import Path
from typing import Any, cast

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tern.errors import TernError

_PATH_KEYS = {"out", "checkpoint", "embeddings", "data.path", "data.images", "model.text_model", "hydra.sweep.dir"}
_PATH_KEYS |= {"init_from", "rouge_l_file", "spice_file", "spacy_model", "judgements", "ratings"}
_PATH_KEYS |= {"data.image_field", "data.caption_field", "data.split_field"}
_HINGE_KEYS = {"loss.margin", "loss.warmup_epochs"}  # released commands give them with any loss


def _if_teran(for_teran: Any, otherwise: Any, *, _root_: DictConfig) -> Any:
    """`${if_teran:A,B}` lets one recipe hold a setting for `model=teran` and another for the rest."""
    return for_teran if OmegaConf.select(_root_, "model.kind") == "teran" else otherwise


OmegaConf.register_new_resolver("if_teran", _if_teran, replace=True)


def hydra_override(argument: str, is_sweep: bool = False) -> str:
    """Quote a path, since spaces, commas, brackets, `=` and accents mean something else in Hydra's grammar."""
    key, _, value = argument.partition("=")
    if key in _HINGE_KEYS or key.startswith("+optim."):  # whether these exist depends on the recipe
        return f"++{argument.lstrip('+')}"
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if key.lstrip("+") not in _PATH_KEYS or is_quoted or value == "null":
        return argument
    if key == "data.path" and value.startswith("[") and value.endswith("]") and not Path(value).exists():
        swept = value[1:-1].split("],[")
        lists = [[path.strip(" '\"") for path in own.split(",")] for own in swept]
        return f"{key}=" + ",".join(f"[{_quoted(paths)}]" for paths in lists)
    return f"{key}={_quoted(value.split(',') if is_sweep and key != 'out' and not Path(value).exists() else [value])}"


def resolved(config: DictConfig) -> dict[str, Any]:
    """The composed settings as plain values."""
    try:
        if missing := sorted(OmegaConf.missing_keys(config)):
            raise TernError(f"Give {' and '.join(f'{key}=...' for key in missing)}. See --help.")
        return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    except OmegaConfBaseException as error:
        raise TernError(f"Cannot resolve a setting: {str(error).splitlines()[0]}") from error


def _quoted(paths: list[str]) -> str:
    return ",".join(QuotedString(path, Quote.single).with_quotes() for path in paths)
