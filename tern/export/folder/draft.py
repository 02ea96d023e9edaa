"""The hidden draft in which an export's parts gather, and their move into the folder once all are there."""

import json
import shutil
import uuid
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tern.data.export_folder import EXPORT_FOLDER, KEY_DIGITS, MANIFEST_FILE, PART_FILES, PartRecord
from tern.data.export_record import ExportRecord
from tern.errors import TernError, counted
from tern.export.parquet import ParquetWriter
from tern.index.items import Entries
from tern.io.files import flush_to_disk, sole_writer

DRAFT_FOLDER = ".tern-export"
_RECEIPT = "part.json"
# The keys of the manifest that say how vectors were made, with what a message calls a difference in each.
_ENCODING_KEYS = {
    "model_sha256": "by another model, or by this run before it trained on",
    "dimensions": "with other `dimensions`",
    "widths": "with another choice of `tokens`",
    "precision": "in another `precision`",
}


class PartWriter:
    """Writes one part, on any rank. It counts only after `commit`, which is one rename."""

    def __init__(self, out: Path, record: ExportRecord, stack: ExitStack) -> None:
        """`stack` closes the files, and removes them if they were not committed."""
        self._draft = out / DRAFT_FOLDER
        self.folder = self._draft / "writing" / uuid.uuid4().hex  # holds a file for each kind of rows, by that name
        self.folder.mkdir()
        stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
        # Only the manifest says where the photos and the model are, since they may move while a part stays.
        metadata = record.as_json(out) | {"photo_folder": None, "model_folder": None}
        self._parquet = ParquetWriter(record, metadata, lambda kind: self.folder / kind, stack)
        self._skipped: list[str] = []

    def add(self, kind: str, entries: Entries) -> None:
        self._parquet.add(kind, entries)

    def skip(self, image_id: str, reason: str) -> None:
        self._skipped.append(json.dumps({"id": image_id, "reason": reason}) + "\n")

    def close(self) -> None:
        self._parquet.close()

    def commit(self, key: str, vectors_key: str | None = None, span: int | None = None) -> None:
        self.close()
        rows = dict(self._parquet.counts)
        if self._skipped:
            (self.folder / "skipped").write_text("".join(self._skipped), encoding="utf-8")
            rows["skipped"] = len(self._skipped)
        sizes = {kind: (self.folder / kind).stat().st_size for kind in rows}
        receipt = PartRecord(key=key, rows=rows, sizes=sizes, vectors_key=vectors_key, span=span)
        (self.folder / _RECEIPT).write_text(json.dumps(asdict(receipt)), encoding="utf-8")
        for file in self.folder.iterdir():
            flush_to_disk(file)
        target = self._draft / "parts" / key
        try:
            self.folder.rename(target)
        except OSError:
            if not (target / _RECEIPT).exists():  # or else a rank of a killed job has lived on, and written the same
                raise


class FolderDraft:
    """Rank 0's view of the folder. It holds the folder's lock until `stack` closes."""

    def __init__(self, out: Path, stack: ExitStack, *, replace: bool) -> None:
        """With `replace`, parts that the folder holds may be dropped."""
        self.out = out
        self.folder = out / DRAFT_FOLDER
        self._replace = replace
        self._is_finished = False
        EXPORT_FOLDER.check_replaceable(out)
        stack.enter_context(sole_writer(out))
        self._manifest: dict[str, Any] = {}
        self._published: list[PartRecord] = []
        if EXPORT_FOLDER.holds(out):
            with EXPORT_FOLDER.opening(out) as self._manifest:
                self._published = [PartRecord(**values) for values in self._manifest["parts"]]
        else:
            stack.callback(self._remove_if_unused)
        self.written = self._find_parts()  # by key, whether they are published or in the draft

    @property
    def precision(self) -> str | None:
        """That of the photos that are encoded already."""
        return self._manifest.get("precision") if self.written else None

    def begin(self, record: ExportRecord) -> None:
        """Refuse vectors of another sort than the folder's, before any time is spent on the source."""
        values = record.as_json(self.out)
        if self._holding_vectors(self.written) and not self._replace:
            for key, difference in _ENCODING_KEYS.items():
                if self._manifest.get(key, values[key]) != values[key]:
                    raise TernError(
                        f"{self.out} holds vectors that were made {difference}. "
                        "Choose a new folder, or give `replace=True` to encode everything again."
                    )
        if not self._manifest.get("finished"):
            self._write_manifest(record, self._published, finished=False)
        shutil.rmtree(self.folder / "writing", ignore_errors=True)
        for name in ("writing", "parts"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)

    def check_keeps_all(self, keys: Collection[str]) -> None:
        """Refuse to drop vectors without `replace`. `keys` are those of the parts whose vectors stay."""
        dropped = self._holding_vectors(self.written.keys() - set(keys))
        if dropped and not self._replace:
            images = sum(part.rows.get("image", 0) for part in dropped)
            total = sum(part.rows.get("image", 0) for part in self.written.values())
            raise TernError(
                f"{self.out} no longer matches its source in {counted(len(dropped), 'part')} with {images:,} of its "
                f"{total:,} images: at least one photo, id or caption there has changed or gone, or an option has "
                "changed. Nothing was written. If the source is whole, give `replace=True`, which encodes only what it "
                "still has of those parts. For another source, choose a new folder."
            )

    def discard_new_parts(self, keys: Collection[str]) -> None:
        """Remove those of these parts that the folder did not have before."""
        for key in set(keys) - self.written.keys():
            shutil.rmtree(self.folder / "parts" / key)

    def parts(self, keys: Sequence[str]) -> list[PartRecord]:
        """The records of these parts, all of which have been committed by now."""
        return [self.written.get(key) or self._read_receipt(key) for key in keys]

    def file(self, part: PartRecord, kind: str) -> Path:
        """Where one of a part's files is now."""
        drafted = self.folder / "parts" / part.key / kind
        return drafted if drafted.exists() else part.file(self.out, kind)

    def publish(self, record: ExportRecord, parts: Sequence[PartRecord]) -> None:
        """Make these parts the folder's. It is marked as unfinished meanwhile, and the next attempt can go on."""
        if list(parts) != self._published or any((self.folder / "parts").iterdir()):
            self._write_manifest(record, parts, finished=False)
        wanted = {part.file(self.out, kind) for part in parts for kind in part.rows}
        for pattern in PART_FILES.values():
            for file in set(self.out.glob(pattern.format("[0-9a-f]" * KEY_DIGITS))) - wanted:
                file.unlink()
        for part in parts:
            for kind in part.rows:
                drafted = self.folder / "parts" / part.key / kind
                if drafted.exists():
                    part.file(self.out, kind).parent.mkdir(exist_ok=True)
                    drafted.replace(part.file(self.out, kind))
        self._write_manifest(record, parts, finished=True)
        self._is_finished = True
        shutil.rmtree(self.folder, ignore_errors=True)

    def _remove_if_unused(self) -> None:
        """An attempt that was refused before it did any work leaves nothing behind."""
        has_work = self._is_finished or any(self.folder.glob("parts/*")) or any(self.folder.glob("shards/*"))
        if self.folder.is_dir() and not has_work:
            shutil.rmtree(self.folder, ignore_errors=True)
            (self.out / MANIFEST_FILE).unlink(missing_ok=True)

    def _holding_vectors(self, keys: Collection[str]) -> list[PartRecord]:
        return [self.written[key] for key in keys if self.written[key].rows.keys() - {"skipped"}]

    def _find_parts(self) -> dict[str, PartRecord]:
        """A part with a missing or shortened file is left out, and so is written again."""
        parts = {part.key: part for part in self._published if self._is_whole(part)}
        drafts = self.folder / "parts"
        for key in [folder.name for folder in drafts.glob("*")]:
            try:
                part = self._read_receipt(key)
            except (FileNotFoundError, ValueError):  # a kill came while the draft was being removed
                part = None
            if part and self._is_whole(part):
                parts[key] = part
            else:
                shutil.rmtree(drafts / key)
        return parts

    def _read_receipt(self, key: str) -> PartRecord:
        return PartRecord(**json.loads((self.folder / "parts" / key / _RECEIPT).read_text(encoding="utf-8")))

    def _is_whole(self, part: PartRecord) -> bool:
        files = {self.file(part, kind): size for kind, size in part.sizes.items()}
        return all(file.is_file() and file.stat().st_size == size for file, size in files.items())

    def _write_manifest(self, record: ExportRecord, parts: Sequence[PartRecord], *, finished: bool) -> None:
        values = {"finished": finished, **count_rows(parts), **record.as_json(self.out)}
        EXPORT_FOLDER.write(self.out, values | {"parts": [asdict(part) for part in parts]})


def count_rows(parts: Sequence[PartRecord]) -> dict[str, int]:
    """How many `images` and `captions` these parts hold, and how many photos they `skipped`."""
    names = {"images": "image", "captions": "caption", "skipped": "skipped"}
    return {name: sum(part.rows.get(kind, 0) for part in parts) for name, kind in names.items()}
