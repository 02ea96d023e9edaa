"""The photos of one part, with the ids and the typed fields that they are written with."""

from dataclasses import dataclass

from tern.data.catalogue import composed, photo_fields
from tern.data.kinds.reading import Fields, typed_values
from tern.export.folder.blocks import ExportListing, PhotoRow, raw_row
from tern.export.folder.plan import Part, Plan
from tern.export.folder.repeated_ids import COPY, RENAMED


@dataclass(frozen=True, eq=False)
class Task:
    """One photo to write."""

    part: Part
    photo: PhotoRow
    image_id: str  # the photo's own, unless another shard has that too
    is_copy: bool  # of a photo in another part, so that only its captions are written


def tasks_of(plan: Plan, part: Part) -> list[Task]:
    photos = plan.listing.blocks[part.block].photos(part.start, part.stop)
    if plan.repeated_ids is None:
        return [Task(part, photo, photo.id, is_copy=False) for photo in photos]
    verdicts = plan.repeated_ids.verdicts(part.block)
    tasks = []
    for row, photo in enumerate(photos, part.start):
        image_id = str(photo.file) if verdicts[row] == RENAMED else part.originals.get(row, photo.id)
        tasks.append(Task(part, photo, image_id, is_copy=bool(verdicts[row] >= COPY)))
    return tasks


def fields_of(listing: ExportListing, photo: PhotoRow) -> Fields:
    if listing.fields_from_files:
        return photo_fields(listing.photo_folder / str(photo.file), str(photo.file))
    if not listing.is_packed:
        return dict(photo.fields)
    fields = typed_values(raw_row(str(photo.file), photo.fields), listing.field_types)
    return {name: composed(value) for name, value in fields.items()}
