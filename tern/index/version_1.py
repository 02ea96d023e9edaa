"""An index of format version 1 opens as it is. Its first update migrates it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from tern.index.changes import Change, apply
from tern.index.format import MODEL, SIDES, file_sizes, segment_folder
from tern.index.gallery import GalleryWriter, Item, fresh_edit_folder, open_draft
from tern.index.segments import Side
from tern.index.shortlist import default_factory
from tern.models.dual_encoder import DualEncoder


def image_finder(images: Side) -> Callable[[Item], str | None]:
    """Its captions do not name their image, so that is found by its file, or by the `#` in the caption's id."""
    items = images.items(images.live_rows)
    by_file, ids = {item.file: item.id for item in items if item.file}, {item.id for item in items}
    return lambda item: by_file.get(item.file or "") or (own if (own := item.id.rpartition("#")[0]) in ids else None)


def migrate(index: Path, manifest: dict[str, Any], model: DualEncoder) -> dict[str, Any]:
    """The images stay where they are, and the captions are written again. Returns the new manifest."""
    has_tokens, facts = model.scorer.uses_tokens, manifest["images"]
    images, captions = (Side.open(index, name, manifest, has_tokens) for name in SIDES)
    images.records[0]["sizes"] = file_sizes(segment_folder(index, "images", images.records[0]))
    is_of_photos = images.items(images.live_rows[:1])[0].stamp is not None
    kind = "folder" if is_of_photos else "store" if manifest["photo_folder"] else None  # or a store of features alone
    source = {"kind": kind, "path": manifest["photo_folder"] if is_of_photos else None, "digest": None}
    chosen = None if facts["factory"] == default_factory(len(images), model.width) else facts["factory"]
    manifest = manifest | {"source": source, "factory": chosen, "model_sizes": file_sizes(index / MODEL)}
    with fresh_edit_folder(index) as folder:
        if len(captions):
            with ExitStack() as stack:
                writer, image_of = GalleryWriter(folder / "captions", stack), image_finder(images)
                for entries in captions.entries(captions.live_rows):
                    writer.add(replace(entries, items=[own._replace(image=image_of(own)) for own in entries.items]))
                writer.commit()
        linked = Change(captions, captions.live_rows.tolist(), open_draft(folder / "captions", has_tokens))
        return apply(index, manifest, {"images": Change(images), "captions": linked}, model)
