"""The index's folder. See docs/formats.md."""

from tern.io.manifest import FolderFormat

INDEX = FolderFormat(kind="index", version=1, made_by="`tern index`", contents=("model", "generation-*"))
