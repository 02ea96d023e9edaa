"""Naming and loading models from the Hugging Face hub or a folder, with one clear error when that fails.

transformers is imported on first use: it takes seconds, which ready features should not pay.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tern.backbones.model_files import holds_model, open_clip_weights
from tern.errors import TernError
from tern.runtime.hub import begin_download, cached_snapshot
from tern.runtime.kept import Facts, kept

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


def model_folder(name: str) -> Path | None:
    """Where the model's files are on this machine, if any is."""
    return Path(name) if Path(name).is_dir() else cached_snapshot(name)


def kept_about(name: str, label: str, patterns: Sequence[str], find_out: Callable[[], Facts]) -> Facts:
    """What `find_out` gives, which later commands take from the cache until the files that match `patterns` change."""

    def files() -> list[Path]:
        return [file for own in patterns for file in folder.glob(own)] if (folder := model_folder(name)) else []

    return kept(label, files, find_out)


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


def config_values(name: str) -> Facts:
    """Those of `pretrained_config`, defaults included, without the cost of importing transformers again."""

    def read() -> Facts:
        return json.loads(pretrained_config(name).to_json_string(use_diff=False))

    return kept_about(name, "config", ["config.json"], read)


def model_type(name: str) -> str:
    """That of transformers, or `OPEN_CLIP`."""
    return OPEN_CLIP if open_clip_weights(name) else config_values(name)["model_type"]


def is_dual_encoder(name: str) -> bool:
    return model_type(name) in (*_DUAL_ENCODERS, OPEN_CLIP)


def dual_encoder_config(name: str) -> Facts:
    config = config_values(name)
    if (kind := config["model_type"]) not in _DUAL_ENCODERS:
        raise TernError(f"{name} is a {kind} model. Give a run, or a CLIP or SigLIP with both its towers.")
    return config
