"""The names of the files and folders in an index, and a check that none is truncated. See docs/formats.md."""

from collections.abc import Mapping
from pathlib import Path

from tern.io.manifest import FolderFormat

MANIFEST_FILE = "index.json"
SPARE_MANIFEST_FILE = "index.spare.json"
MODEL_FOLDER = "model"  # the index's copy of the model
PHOTOS_FOLDER = "photos"  # photos that were added as bytes or pixels
DRAFT_FOLDER = "draft"  # new rows of an update from the source, which a rerun resumes
EDIT_FOLDER = "edit"  # new rows of any other change
ABSENT_EDITS_FILE = "absent-edits-{generation}.json"
GALLERIES = ("images", "captions")
WRITE_PATIENCE_SECONDS = 60.0  # how long a change waits for its turn

INDEX = FolderFormat(
    kind="index",
    version=3,
    made_by="`tern index`",
    contents=(
        MODEL_FOLDER,
        PHOTOS_FOLDER,
        DRAFT_FOLDER,
        EDIT_FOLDER,
        SPARE_MANIFEST_FILE,
        "generation-*",
        "absent-edits-*",
    ),
)


def segment_folder(index: Path, gallery: str, generation: int) -> Path:
    """Where the change numbered `generation` wrote its segment of images or of captions."""
    return index / f"generation-{generation}" / gallery


def file_sizes(folder: Path) -> dict[str, int]:
    """The size of each file below `folder`, except a run's manifest, since a user may correct a path in that."""
    files = (file for file in folder.rglob("[!.]*") if file.is_file() and file.name != "run.json")
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}


def has_sizes(folder: Path, sizes: Mapping[str, int]) -> bool:
    """Whether every file that `file_sizes` listed still exists, with the same size."""
    try:
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except OSError:  # it may just have been removed by a writer
        return False
