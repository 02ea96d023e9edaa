"""The ids that were deleted by id (tombstones), which an update does not take from the source again.

Adding such an id leaves it listed, since an added photo wins over the source in any case.
"""

import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from tern.index.format import DELETED_IDS_FILE, INDEX
from tern.index.manifest import Manifest
from tern.io.files import flush_to_disk


def read_deleted_ids(index: Path, manifest: Manifest) -> set[str]:
    if manifest.deleted_ids is None:
        return set()
    with INDEX.opening(index):
        return set(json.loads((index / manifest.deleted_ids).read_bytes()))


def with_deleted_ids(index: Path, manifest: Manifest, ids: Collection[str]) -> Manifest:
    """Write the whole list for the next change, and return the manifest that names it."""
    if not ids:
        return replace(manifest, deleted_ids=None)
    file = index / DELETED_IDS_FILE.format(generation=manifest.next_generation)
    file.write_text(json.dumps(sorted(ids)), encoding="utf-8")
    flush_to_disk(file)
    return replace(manifest, deleted_ids=file.name)
