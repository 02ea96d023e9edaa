"""Which library loads a pretrained model, judged by the files in its folder or repository."""

from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path

from tern.errors import TernError
from tern.runtime.hub import Commit, files_on_disk, find_commit

OPEN_CLIP_CONFIG = "open_clip_config.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in the order that transformers prefers
_OPEN_CLIP_WEIGHTS = (  # likewise for open_clip
    "open_clip_model.safetensors",
    "open_clip_pytorch_model.safetensors",
    "open_clip_pytorch_model.bin",
    "open_clip_pytorch_model.pth",
    *WEIGHT_FILES,
)
TOKENIZER_FILES = ("*token*.json", "vocab.*", "merges.txt", "*.model")


def holds_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() or (folder / OPEN_CLIP_CONFIG).is_file()


def other_commit(name: str) -> Commit | None:
    """The commit that a hub name means, unless it is a model for transformers, which finds its own files."""
    if _is_for_transformers(files_on_disk(name)):
        return None
    commit = find_commit(name)
    return None if _is_for_transformers(commit.files) else commit


def open_clip_weights(name: str) -> Path | None:
    """The weights file of an open_clip model, downloaded with all that goes beside it; None for any other model.

    Many repositories serve both libraries. Those are left to transformers.
    """
    commit = None if Path(name).exists() else other_commit(name)
    files = commit.files if commit else [file.name for file in Path(name).glob("*")]
    if OPEN_CLIP_CONFIG not in files or _is_for_transformers(files):
        return None
    if (weights := next((file for file in _OPEN_CLIP_WEIGHTS if file in files), None)) is None:
        raise TernError(f"{name} has an {OPEN_CLIP_CONFIG} but no weights. Add them as {_OPEN_CLIP_WEIGHTS[0]}.")
    tokenizer = [file for file in files if "/" not in file and any(fnmatch(file, own) for own in TOKENIZER_FILES)]
    return (commit.download([OPEN_CLIP_CONFIG, *tokenizer, weights]) if commit else Path(name)) / weights


def _is_for_transformers(files: Collection[str]) -> bool:
    return "config.json" in files and any(own in files or f"{own}.index.json" in files for own in WEIGHT_FILES)
