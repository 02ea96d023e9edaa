"""The format of the folder that `tern export --out DIR/` writes: its manifest, and the files of each part."""

from dataclasses import dataclass
from pathlib import Path

from tern.io.manifest import FolderFormat

# Spark and Arrow pass over names that begin with "_" or ".", and DuckDB over files that do not end in .parquet. So a
# read of the whole folder finds the images alone.
MANIFEST_FILE = "_embeddings.json"
EXPORT_FOLDER = FolderFormat(
    kind="embeddings",
    noun="export",
    manifest_name=MANIFEST_FILE,
    version=1,
    made_by="`tern export`",
    contents=("part-*.parquet", "_captions", "_skipped"),
)
PART_FILES = {"image": "part-{}.parquet", "caption": "_captions/part-{}.pq", "skipped": "_skipped/part-{}.jsonl"}
KEY_DIGITS = 24


@dataclass(frozen=True, kw_only=True)
class PartRecord:
    """Some images with their captions, which one rank wrote at once."""

    key: str  # a hash of all that decides what its files hold
    rows: dict[str, int]  # of each of the PART_FILES that it has
    sizes: dict[str, int]  # of those, in bytes
    vectors_key: str | None = None  # the same, but for its fields
    span: int | None = None  # into parts of how many photos its stretch of the source was cut

    def file(self, folder: Path, kind: str) -> Path:
        return folder / PART_FILES[kind].format(self.key)


def is_export_folder(path: Path) -> bool:
    """Judges by the manifest's name, so that a damaged export is reported as that."""
    return (path / MANIFEST_FILE).is_file()
