"""Recognises a pretrained model's weights, and finds those that a store, a run or an index was made with."""

import hashlib
import json
import os
import re
from functools import cache
from pathlib import Path

from tern.backbones.model_files import WEIGHT_FILES, holds_model, open_clip_weights
from tern.backbones.pretrained import load_pretrained, model_folder, pinned_name
from tern.data.provenance import Weights
from tern.data.store import FeatureSpec
from tern.errors import TernError
from tern.runtime.kept import Facts, kept


def identify(name: str) -> Weights:
    """The weights that `name` loads now. They are downloaded if need be."""
    files = [own] if (own := open_clip_weights(name)) else transformers_weights(name)
    hashes = [_sha256(file.resolve(), file.stat().st_mtime_ns) for file in files]
    sha256 = hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()
    return Weights(sha256, None, Path(name).resolve()) if Path(name).is_dir() else Weights(sha256, files[0].parent.name)


def locate_model(name: str, recorded: Weights | None) -> str:
    """What to load for the model that was recorded as `name`: its revision on the hub, or its folder as it lies now."""
    if not Path(name).anchor:
        candidates = [pinned_name(name, recorded.revision if recorded else None)]
    else:
        offered = [Path(path) for path in os.environ.get("TERN_MODELS", "").split(os.pathsep) if path]
        # Without a hash to go by, only a folder of the same name can be taken for it.
        offered = [
            own for path in offered for own in (path / Path(name).name, path) if recorded or own.name == Path(name).name
        ]
        folders = (Path(name), recorded and recorded.folder, *offered)
        candidates = [str(folder.resolve()) for folder in folders if folder and holds_model(folder)]
    for candidate in candidates:
        if recorded is None or identify(candidate).sha256 == recorded.sha256:
            return candidate
    if not candidates:
        raise TernError(
            f"The model {name} is not on this machine, or has moved. Set TERN_MODELS to its folder, or the one above."
        )
    raise TernError(
        f"The weights of {candidates[0]} have changed since this store, run or index was made. "
        "Put the earlier ones back, set TERN_MODELS to a folder that has them, or make it anew in another folder."
    )


def extractor_source(features: FeatureSpec) -> str:
    """What to load for the model that made these features."""
    return locate_model(str(features.extractor), features.weights)


def transformers_weights(name: str) -> list[Path]:
    """The files that hold them, downloaded if need be."""
    if not _weight_files(model_folder(name)):
        from transformers import AutoModel

        load_pretrained(AutoModel, name)
    if not (files := _weight_files(model_folder(name))):
        raise TernError(f"{name} has its weights in neither {' nor '.join(WEIGHT_FILES)}. Save it with transformers.")
    return files


def _weight_files(folder: Path | None) -> list[Path]:
    """The model's one file or all its shards; none while a download is incomplete."""
    for file in (folder / name for name in WEIGHT_FILES) if folder else ():
        if file.is_file():
            return [file]
        if (index := file.with_name(f"{file.name}.index.json")).is_file():
            shards = [file.parent / shard for shard in sorted({*json.loads(index.read_bytes())["weight_map"].values()})]
            return shards if all(map(Path.is_file, shards)) else []
    return []


@cache
def _sha256(file: Path, _modified: int) -> str:
    if file.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", file.name):  # the hub's cache names it so
        return file.name

    def read() -> Facts:
        with file.open("rb") as stream:
            return {"sha256": hashlib.file_digest(stream, "sha256").hexdigest()}

    return kept(file.name, lambda: [file], read)["sha256"]
