"""Names of pretrained models, and loading them with transformers from the Hugging Face hub or from a folder.

transformers is imported only inside functions, because the import takes seconds that a search should not wait for. For
the same reason, what transformers reports about a model, such as its config, is saved in the disk cache.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from tern.backbones.model_files import holds_model
from tern.errors import TernError
from tern.runtime.disk_cache import disk_cached
from tern.runtime.hub import begin_download, cached_snapshot
from tern.version import __version__

T = TypeVar("T")

DEFAULT_MODEL = "siglip2"
ALIASES = {"siglip2": "google/siglip2-base-patch16-224", "detr": "facebook/detr-resnet-50"}
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[0-9a-f]{40})?")  # [owner/]name[@commit]


def canonical_name(name: str) -> str:
    """The name to record for a model: an alias spelt out, a folder as an absolute path, a hub name as it is."""
    if name in ALIASES:
        return ALIASES[name]
    if holds_model(Path(name)):
        return str(Path(name).resolve())
    if not Path(name).exists() and not _HUB_NAME.fullmatch(name):
        raise TernError(f"Cannot load the model {name!r}: there is no such folder, and it is no Hugging Face name.")
    return name


def pinned_name(name: str, revision: str | None) -> str:
    """`name@revision`: one commit of a model on the hub. Every function here takes such a name."""
    return f"{name.partition('@')[0]}@{revision}" if revision else name


def model_folder(name: str) -> Path | None:
    """The local folder with the model's files, or None if there is none yet."""
    return Path(name) if Path(name).is_dir() else cached_snapshot(name)


def load_pretrained(
    auto_class: Any, name: str, is_complete: Callable[[Any], bool] | None = None, **options: Any
) -> Any:
    """`auto_class.from_pretrained(name)`, which asks the hub only for what is not on disk, and fails with a TernError.

    Some classes load without an error even if files are missing. For those, `is_complete` checks the object that was
    loaded from the hub's cache, and False causes a download.
    """
    from safetensors import SafetensorError

    failures = (OSError, ImportError, ValueError, TypeError, RuntimeError, SafetensorError)
    if "Model" in auto_class.__name__ or hasattr(auto_class, "base_model_prefix"):
        # Otherwise, on a GPU, the model downloads kernels whenever it switches between train and eval mode.
        options["use_kernels"] = False
    try:
        with quiet_transformers():
            if Path(name).exists():
                return auto_class.from_pretrained(name, **options)
            repository, _, revision = name.partition("@")
            snapshot = cached_snapshot(name)
            if snapshot is not None:
                revision = snapshot.name  # missing files must come from the same commit as the cached ones
                with suppress(*failures):
                    loaded = auto_class.from_pretrained(str(snapshot), **options)
                    if is_complete is None or is_complete(loaded):
                        return loaded
            begin_download(repository)
            return auto_class.from_pretrained(repository, revision=revision or "main", **options)
    except TernError:
        raise
    except failures as error:
        cause = str(error).strip().partition("\n")[0].removesuffix(".")
        raise TernError(
            f"Cannot load the model {name!r}: {cause}. Give a Hugging Face model's name, or a folder that holds one."
        ) from error


def pretrained_config(name: str) -> Any:
    """The model's config, as transformers' object."""
    from transformers import AutoConfig

    return load_pretrained(AutoConfig, name)


def config_values(name: str) -> dict[str, Any]:
    """The model's config as a dict, with transformers' defaults filled in."""

    def read() -> dict[str, Any]:
        return json.loads(pretrained_config(name).to_json_string(use_diff=False))

    return cached_for_model(name, "config", ["config.json"], read)


def model_type(name: str) -> str:
    """The `model_type` in the model's config.json, which need not be one that transformers knows."""

    def read() -> str:
        from transformers import PreTrainedConfig

        # Where the file is absent or names no type, AutoConfig either infers the type or raises a clear error.
        return load_pretrained(PreTrainedConfig, name).model_type or pretrained_config(name).model_type

    return cached_for_model(name, "model type", ["config.json"], read)


def cached_for_model(name: str, label: str, patterns: Sequence[str], compute: Callable[[], T]) -> T:
    """The value of `compute()`, cached on disk until any of the model's files that match `patterns` changes.

    `compute` may itself download those files.
    """

    def stamps() -> list[tuple[str, int, int, int]]:
        folder = model_folder(name)
        if folder is None:
            return []
        return sorted(file_stamp(file) for pattern in patterns for file in folder.glob(pattern) if file.is_file())

    before = stamps()
    value = disk_cached("models", [label, before, _versions()], compute) if before else compute()
    after = stamps()
    if set(before) < set(after):  # files were downloaded, so the next command will look under another key
        disk_cached("models", [label, after, _versions()], lambda: value)
    return value


def file_stamp(file: Path) -> tuple[str, int, int, int]:
    """A tuple that changes whenever the file does. It includes `st_ctime`, which unlike the mtime cannot be reset."""
    status = file.stat()
    return str(file.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


@cache
def _versions() -> list[str]:
    return [__version__, version("transformers"), version("tokenizers")]


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' progress bars, and its warnings about the layers and towers that tern omits on purpose."""
    from transformers.utils import logging as transformers_logging

    def hidden_bar(tqdm: Any, arguments: Any, keywords: Any) -> Any:
        return tqdm(*arguments, **(keywords | {"disable": True}))

    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    previous_hook = transformers_logging.set_tqdm_hook(hidden_bar)
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous_hook)
        transformers_logging.set_verbosity(verbosity)
