"""What the user says about a source, which detection then does not have to guess."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from tern.io.text import check_encoding


class Contents(Enum):
    """What a source is expected to hold."""

    CAPTIONED_PHOTOS = auto()
    CATALOGUE = auto()  # photos with fields, which need no captions
    PAIRS_BY_ID = auto()  # texts with the ids of a catalogue's items, such as a click log
    CONTRAST_ITEMS = auto()  # a photo with right and wrong captions in each record
    PHOTOS = auto()  # a folder of photos; any captions in it are ignored


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """Whatever is None is detected. A field is given by its literal name, or by a JMESPath into a record."""

    contents: Contents = Contents.CAPTIONED_PHOTOS
    images: Path | None = None  # the photos' folder
    encoding: str | None = None  # of the text files that are not Unicode, such as cp1250
    image_field: str | None = None
    caption_field: str | None = None
    split_field: str | None = None
    id_field: str | None = None
    negative_field: str | None = None
    group_field: str | None = None  # this and `weight_field` name a field without a role, and cannot be a JMESPath
    weight_field: str | None = None
    text_fields: Sequence[str] = ()  # those that an index searches by keywords
    fields: Mapping[str, str] = field(default_factory=dict)  # the kinds that the user chose, as `checked_kinds` gives
    earlier_kinds: Mapping[str, str] = field(default_factory=dict)  # those that an index has, such as date:day-first
    keeps_folders: bool = False  # an index has found the source's folders on disk before, so none is dropped now
    # If set, shards that contain photos are detected from only this many records. Other sources are parsed in full.
    sample_size: int | None = None

    def __post_init__(self) -> None:
        check_encoding(self.encoding)

    @property
    def is_catalogue(self) -> bool:
        return self.contents is Contents.CATALOGUE

    @property
    def chooses_roles(self) -> bool:
        """Whether the user has named the field of the photo, the captions, the negatives or the split."""
        return any((self.image_field, self.caption_field, self.split_field, self.negative_field))


NO_OVERRIDES = Overrides()
