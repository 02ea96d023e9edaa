"""The changes by id to images that the index does not hold, which apply whenever the source has those ids."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from tern.index.format import ABSENT_EDITS_FILE, INDEX
from tern.index.items import Item
from tern.index.manifest import Manifest
from tern.io.files import flush_to_disk


@dataclass(frozen=True)
class Override:
    """The fields of one image that were changed by id."""

    changes: dict[str, Any]  # None for a field that was removed
    kinds: dict[str, str]  # of the values, since the index's kinds may change while the image is absent

    @staticmethod
    def of(image: Item, kinds: Mapping[str, str]) -> "Override":
        changes = {name: image.fields.get(name) for name in image.overridden}
        return Override(changes, {name: kinds[name] for name in image.overridden if name in image.fields})

    def as_item(self, image_id: str) -> Item:
        """An image that has these fields alone."""
        return Item(image_id, fields={name: self.changes[name] for name in self.kinds}, overridden=sorted(self.changes))


@dataclass(frozen=True)
class AbsentEdits:
    # Tombstones. Adding such an id leaves it listed, since an added photo wins over the source in any case.
    deleted: set[str] = field(default_factory=set)
    overrides: dict[str, Override] = field(default_factory=dict)  # by the id of a row that the source has dropped


def read_absent_edits(index: Path, manifest: Manifest) -> AbsentEdits:
    if manifest.absent_edits is None:
        return AbsentEdits()
    with INDEX.opening(index):
        stored = json.loads((index / manifest.absent_edits).read_bytes())
        overrides = {image_id: Override(**values) for image_id, values in stored["overrides"].items()}
        return AbsentEdits(set(stored["deleted"]), overrides)


def with_absent_edits(index: Path, manifest: Manifest, edits: AbsentEdits) -> Manifest:
    """Write them all for the next change, and return the manifest that names their file."""
    if not edits.deleted and not edits.overrides:
        return replace(manifest, absent_edits=None)
    file = index / ABSENT_EDITS_FILE.format(generation=manifest.next_generation)
    overrides = {image_id: asdict(override) for image_id, override in edits.overrides.items()}
    file.write_text(json.dumps({"deleted": sorted(edits.deleted), "overrides": overrides}), encoding="utf-8")
    flush_to_disk(file)
    return replace(manifest, absent_edits=file.name)
