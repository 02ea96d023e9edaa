"""Naming and loading models from the Hugging Face hub or a folder, with one clear error when that fails.

transformers is imported on first use: it takes seconds, which ready features should not pay.
"""

import logging
import re
import sys
from pathlib import Path
from typing import Any

from tern.errors import TernError

log = logging.getLogger(__name__)

DEFAULT_MODEL = "siglip2"
ALIASES = {"siglip2": "google/siglip2-base-patch16-224", "detr": "facebook/detr-resnet-50"}
_DUAL_ENCODERS = ("clip", "siglip", "siglip2")


def canonical_name(name: str) -> str:
    """The name to record for a model: an alias spelt out, a folder as an absolute path, a hub name as it is."""
    if name in ALIASES:
        return ALIASES[name]
    if Path(name, "config.json").is_file():
        return str(Path(name).resolve())
    if not Path(name).exists() and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise TernError(f"Cannot load the model {name!r}: there is no such folder, and it is no Hugging Face name.")
    return name


def load_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    """`auto_class.from_pretrained`, without its reports on the layers and towers that we leave out on purpose."""
    from safetensors import SafetensorError
    from transformers.utils import logging as transformers_logging

    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    _show_download(name)
    try:
        return auto_class.from_pretrained(name, **options)
    except (OSError, ImportError, ValueError, TypeError, RuntimeError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0].removesuffix(".") + "."
        raise TernError(
            f"Cannot load the model {name!r}: {cause} Give a Hugging Face model's name, or a folder that holds one."
        ) from error
    finally:
        transformers_logging.set_verbosity(verbosity)


def _show_download(name: str) -> None:
    """A first use can take minutes, which should not look like a hang."""
    from huggingface_hub import constants, utils

    cached = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    if not Path(name).exists() and not cached.exists():
        log.info("Fetching %s from the Hugging Face hub, for this and later commands.", name)
    if sys.stderr.isatty() and not constants.HF_HUB_DISABLE_PROGRESS_BARS:
        utils.enable_progress_bars()


def pretrained_config(name: str) -> Any:
    from transformers import AutoConfig

    return load_pretrained(AutoConfig, name)


def is_dual_encoder(name: str) -> bool:
    return pretrained_config(name).model_type in _DUAL_ENCODERS


def dual_encoder_config(name: str) -> Any:
    config = pretrained_config(name)
    if config.model_type not in _DUAL_ENCODERS:
        raise TernError(f"{name} is a {config.model_type} model. Give a run, or a CLIP or SigLIP with both its towers.")
    return config
