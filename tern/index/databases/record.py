"""What a collection in a database records of itself: its source, its model and its fields. See docs/formats.md."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from tern.errors import TernError
from tern.index.fields import FieldSummary
from tern.index.manifest import ModelRecord

VERSION = 1


@dataclass(frozen=True, kw_only=True)
class CollectionRecord:
    """A search needs nothing else to open a collection, and an upload nothing else to know that it is its own."""

    version: int = VERSION
    source: str  # the URI of the index, folder or file that it was uploaded from
    model: ModelRecord  # its `path` is absolute, or a name on the hub
    model_copy: str | None = None  # the absolute path of the index's copy of the model, if an index was uploaded
    pooling: str  # the name of the model's score, as in `FORMULAS`
    width: int  # of the single vectors
    region_width: int | None = None  # set where the model ranks by regions
    has_boxes: bool = False  # whether the regions come with their places in the photo
    fields: dict[str, str] = field(default_factory=dict)  # the kind of each field
    list_fields: list[str] = field(default_factory=list)  # those in which some image has a list
    retypings: dict[str, int] = field(default_factory=dict)  # how often a field's kind, or its being a list, changed
    id_field: str | None = None
    group_field: str | None = None
    photo_folder: str | None = None  # absolute; what an image's `file` is relative to
    # These are as the last upload that finished left them.
    state: str | None = None  # a token that differs after every upload; None until the first has finished
    count: int = 0  # of the images
    summaries: list[FieldSummary] = field(default_factory=list)  # of each field that some image has
    sample_ids: list[str] = field(default_factory=list)  # the `SAMPLE_SIZE` ids with the lowest `id_hashes`
    outside_folder: str | None = None  # absolute; the innermost that holds all photos outside `photo_folder`

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(values: Mapping[str, Any], collection: str) -> "CollectionRecord":
        """`collection` is its name, for a message."""
        try:
            if values["version"] <= VERSION:
                model = ModelRecord(**values["model"])
                summaries = [FieldSummary(**summary) for summary in values["summaries"]]
                return CollectionRecord(**{**values, "model": model, "summaries": summaries})
        except (KeyError, TypeError) as error:
            raise TernError(
                f"The record of the collection {collection} is damaged ({error}). Delete it, and upload it again."
            ) from error
        raise TernError(f"The collection {collection} was uploaded by a later version of tern. Upgrade tern.")
