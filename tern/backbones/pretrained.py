"""Naming and loading models from the Hugging Face hub or a folder, with one clear error when that fails.

transformers is imported on first use: it takes seconds, which ready features should not pay.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tern.backbones.model_files import holds_model, open_clip_weights
from tern.errors import TernError
from tern.runtime.hub import begin_download

DEFAULT_MODEL = "siglip2"
ALIASES = {"siglip2": "google/siglip2-base-patch16-224", "detr": "facebook/detr-resnet-50"}
OPEN_CLIP = "open_clip"
_DUAL_ENCODERS = ("clip", "siglip", "siglip2")


def canonical_name(name: str) -> str:
    """The name to record for a model: an alias spelt out, a folder as an absolute path, a hub name as it is."""
    if name in ALIASES:
        return ALIASES[name]
    if holds_model(Path(name)):
        return str(Path(name).resolve())
    if not Path(name).exists() and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(@[0-9a-f]{40})?", name):
        raise TernError(f"Cannot load the model {name!r}: there is no such folder, and it is no Hugging Face name.")
    return name


def pinned_name(name: str, revision: str | None) -> str:
    """A name for one commit of a model on the hub, which every function here takes."""
    return f"{name.partition('@')[0]}@{revision}" if revision else name


def cached_snapshot(name: str) -> Path | None:
    """The folder in the hub's cache with whichever of the model's files have been downloaded."""
    from huggingface_hub import try_to_load_from_cache

    repository, _, revision = name.partition("@")
    with suppress(ValueError):  # no name that the hub would take
        config = try_to_load_from_cache(repository, "config.json", revision=revision or None)
        return Path(config).parent if isinstance(config, str) else None
    return None


def load_pretrained(auto_class: Any, name: str, is_whole: Callable[[Any], bool] | None = None, **options: Any) -> Any:
    """`auto_class.from_pretrained`, which asks the hub only for what is not on disk.

    `is_whole` judges the result, for a class that makes do without the files that it lacks.
    """
    from safetensors import SafetensorError
    from transformers.utils import logging as transformers_logging

    failures = (OSError, ImportError, ValueError, TypeError, RuntimeError, SafetensorError)
    if "Model" in auto_class.__name__ or hasattr(auto_class, "base_model_prefix"):
        options["use_kernels"] = False  # or on a GPU, it downloads some whenever it changes between train and eval
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()  # it would report the layers and towers that we leave out on purpose
    transformers_logging.disable_progress_bar()
    try:
        if Path(name).exists():
            return auto_class.from_pretrained(name, **options)
        repository, _, revision = name.partition("@")
        if snapshot := cached_snapshot(name):
            revision = snapshot.name  # what is missing must come from the commit that the rest is from
            with suppress(*failures):
                loaded = auto_class.from_pretrained(str(snapshot), **options)
                if is_whole is None or is_whole(loaded):
                    return loaded
        begin_download(repository)
        return auto_class.from_pretrained(repository, revision=revision or "main", **options)
    except TernError:
        raise
    except failures as error:
        cause = str(error).strip().partition("\n")[0].removesuffix(".") + "."
        raise TernError(
            f"Cannot load the model {name!r}: {cause} Give a Hugging Face model's name, or a folder that holds one."
        ) from error
    finally:
        transformers_logging.set_verbosity(verbosity)


def pretrained_config(name: str) -> Any:
    from transformers import AutoConfig

    return load_pretrained(AutoConfig, name)


def model_type(name: str) -> str:
    """That of transformers, or `OPEN_CLIP`."""
    return OPEN_CLIP if open_clip_weights(name) else pretrained_config(name).model_type


def is_dual_encoder(name: str) -> bool:
    return model_type(name) in (*_DUAL_ENCODERS, OPEN_CLIP)


def dual_encoder_config(name: str) -> Any:
    config = pretrained_config(name)
    if config.model_type not in _DUAL_ENCODERS:
        raise TernError(f"{name} is a {config.model_type} model. Give a run, or a CLIP or SigLIP with both its towers.")
    return config
