"""tern's output folders (a store, a run, an index) each hold a JSON manifest that names their kind and format version.

`FolderFormat` writes and reads it, and by it refuses a folder that is damaged, too new, or not tern's to replace.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from tokenize import TokenError
from typing import Any

from tern.errors import TernError, abridge
from tern.io.files import replacing_file, replacing_folder, restore_folder, sole_writer
from tern.io.folder_contents import contents_of
from tern.version import __version__

_DAMAGE_ERRORS = (FileNotFoundError, IsADirectoryError, EOFError, ValueError, LookupError, TypeError, RecursionError)
_NPY_HEADER_ERRORS = (SyntaxError, TokenError)  # NumPy parses an array's header as Python


@dataclass(frozen=True, kw_only=True)
class FolderFormat:
    """One kind of folder, known by its `<kind>.json`."""

    kind: str
    version: int
    made_by: str  # the command that makes one, for messages
    contents: tuple[str, ...] = ()  # patterns of the names in it, besides the manifest
    manifest_name: str | None = None  # if it is not `<kind>.json`
    noun: str | None = None  # what messages call it, if not by its kind

    def holds(self, folder: Path) -> bool:
        """Whether `folder` is of this kind, in any version."""
        restore_folder(folder)
        try:
            return bool(self._fields(folder)["format"] == f"tern-{self.kind}")
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return False

    def check(self, folder: Path) -> None:
        """Refuse anything but a folder of this kind, in a version that can be read."""
        with self.opening(folder):
            pass

    def check_replaceable(self, folder: Path) -> None:
        """Refuse to write over anything but an empty folder or one of this kind."""
        has_our_files = folder.is_dir() and any(any(folder.glob(pattern)) for pattern in self.contents)
        if has_our_files and self._path(folder).is_file() and not self.holds(folder):
            raise TernError(
                f"{self._path(folder)} is damaged, so tern cannot tell that the folder is its own. "
                "Restore that file, or remove the folder, or choose a new one."
            )
        if folder.exists() and not self.holds(folder) and (folder.is_file() or contents_of(folder)):
            raise TernError(f"{folder} exists and is not a tern {self._noun}. Choose a new or empty folder.")

    def check_disposable(self, folder: Path) -> None:
        """Refuse, besides, to replace a folder of this kind that someone has put other things in."""
        self.check_replaceable(folder)
        ours = (self._path(folder).name, *self.contents)
        names = [path.name for path in contents_of(folder)] if folder.is_dir() else []
        foreign = [name for name in names if not any(fnmatch(name, pattern) for pattern in ours)]
        if foreign:
            raise TernError(
                f"Replacing the {self._noun} {folder} would remove {abridge(foreign)}. "
                "Move that out, or choose a new folder."
            )

    @contextmanager
    def replacing(self, folder: Path, *, resumable: bool = False) -> Iterator[Path]:
        """`replacing_folder`, for one writer at a time and never over what is not ours."""
        with sole_writer(folder, creates=False):
            self.check_disposable(folder)
            with replacing_folder(folder, resumable=resumable) as draft:
                yield draft
                self.check_disposable(folder)  # again, since the draft may have taken hours

    def write(self, folder: Path, fields: dict[str, Any]) -> None:
        """Write the manifest: these fields, after the format's name and version."""
        header = {"format": f"tern-{self.kind}", "version": self.version, "tern": __version__}
        with replacing_file(self._path(folder)) as file:
            file.write_text(json.dumps(header | fields, indent=2) + "\n", encoding="utf-8")

    @contextmanager
    def opening(self, folder: Path, *damage_errors: type[Exception]) -> Iterator[dict[str, Any]]:
        """Yield the manifest, to a block that only reads the folder's files.

        The errors that a missing or torn file causes, and any further `damage_errors`, are reported as damage.
        """
        restore_folder(folder)
        if not self._path(folder).is_file():
            problem = f"has no {self._path(folder).name}" if folder.exists() else "does not exist"
            raise TernError(f"{folder} is not a tern {self._noun}: it {problem}. Make one with {self.made_by}.")
        try:
            fields = self._fields(folder)
            if fields["version"] > self.version:
                raise TernError(
                    f"{folder} is a version {fields['version']} {self._noun}, and this tern reads up to "
                    f"version {self.version}. Upgrade tern."
                )
            yield fields
        except TernError:
            raise
        except _DAMAGE_ERRORS + _NPY_HEADER_ERRORS + damage_errors as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise TernError(
                f"The {self._noun} {folder} is damaged ({cause}). Restore it, or remake it with {self.made_by}."
            ) from error

    @property
    def _noun(self) -> str:
        return self.noun or self.kind

    def _path(self, folder: Path) -> Path:
        return folder / (self.manifest_name or f"{self.kind}.json")

    def _fields(self, folder: Path) -> Any:
        return json.loads(self._path(folder).read_text(encoding="utf-8"))
