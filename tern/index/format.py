"""The index's folder and its manifest. See docs/formats.md."""

import logging
import shutil
import uuid
from pathlib import Path
from typing import Any

from tern.io.files import replacing_file
from tern.io.manifest import FolderFormat
from tern.models.run import RUN

log = logging.getLogger(__name__)

MODEL, PHOTOS, DRAFT, EDIT = "model", "photos", "draft", "edit"
SIDES = ("images", "captions")
_MANIFEST, _SPARE = "index.json", "index.spare.json"
_CONTENTS = (MODEL, PHOTOS, DRAFT, EDIT, _SPARE, "generation-*")
INDEX = FolderFormat(kind="index", version=2, made_by="`tern index`", contents=_CONTENTS)


def read_manifest(folder: Path) -> dict[str, Any]:
    """In today's terms, whichever version wrote it. Its `state` differs after every update and rebuild."""
    with INDEX.opening(folder) as manifest:
        if manifest["version"] == 1:  # whose one generation is a segment as it stands
            status = (folder / _MANIFEST).stat()
            state = f"{status.st_ino:x}-{status.st_mtime_ns:x}"
            manifest = blank_manifest(manifest["model"]) | manifest | {"state": state}
            for facts in (manifest[side] for side in SIDES if side in manifest):
                own = {"generation": manifest["generation"], "id": state, "rows": facts["count"], "deleted": None}
                facts["segments"] = [own | {"sizes": {}}]
        return blank_manifest(manifest["model"]) | manifest


def blank_manifest(model: dict[str, str]) -> dict[str, Any]:
    """Of an index that holds nothing yet."""
    unknown = dict.fromkeys(("generation", "state", "graphs", "photo_folder", "source", "factory", "recall"))
    empty: dict[str, Any] = {
        "model_sizes": {},
        "fields": {},
        "group_field": None,
        "id_field": None,
        "has_added": False,
        "discarded": [],
    }
    return unknown | empty | {"model": model, "precision": "fp32"}


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    own = {key: value for key, value in manifest.items() if key not in ("format", "version", "tern")}
    INDEX.write(folder, own | {"state": uuid.uuid4().hex})


def keep_spare_manifest(folder: Path) -> None:
    with replacing_file(folder / _SPARE) as draft:
        shutil.copyfile(folder / _MANIFEST, draft)


def mend_manifest(folder: Path) -> None:
    """Put the spare copy in the place of a manifest that is damaged or gone. Call it as the `sole_writer`."""
    if not INDEX.holds(folder) and (folder / _SPARE).is_file():
        log.warning("%s is damaged, so its spare copy takes its place.", folder / _MANIFEST)
        with replacing_file(folder / _MANIFEST) as draft:
            shutil.copyfile(folder / _SPARE, draft)


def segment_folder(index: Path, side: str, record: dict[str, Any]) -> Path:
    return index / f"generation-{record['generation']}" / side


def file_sizes(folder: Path) -> dict[str, int]:
    """But for a model's manifest, in which a user may correct a path."""
    files = (file for file in folder.rglob("[!.]*") if file.is_file() and file.name != "run.json")
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}


def has_whole_model(index: Path, manifest: dict[str, Any]) -> bool:
    return RUN.holds(index / MODEL) and has_sizes(index / MODEL, manifest["model_sizes"])


def has_sizes(folder: Path, sizes: dict[str, int]) -> bool:
    """Whether no file that `file_sizes` listed has been cut short or removed."""
    return sizes.items() <= file_sizes(folder).items()
