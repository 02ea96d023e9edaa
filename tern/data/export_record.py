"""`ExportRecord`: what exported Parquet files say of themselves, in their metadata and in their folder's manifest."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from tern.data.field_columns import FieldColumn
from tern.io.files import locate_path, record_path

_FOLDERS = ("model_folder", "photo_folder")


@dataclass(frozen=True, kw_only=True)
class ExportRecord:
    """All that the rows of one export have in common. docs/formats.md lists the keys."""

    model: str  # its folder as the user gave it, or its name on the hub
    model_sha256: str
    model_folder: Path | None = None
    dimensions: int | None = None  # set if the vectors are truncated to this many dimensions (Matryoshka)
    precision: str | None = None  # in which the photos were encoded, if known
    widths: Sequence[int]  # of the single vectors, and then of the regions and words if the files hold those
    pooling: str = "cls"  # how what the files hold is scored
    formula: str | None = None  # the same in words; None for a custom scorer
    floor_regions: int = 0  # 1 if a region's cosine with its best word counts as at least 0
    lacks_tokens: bool = False  # whether the model ranks by regions and words, which were left out
    columns: Sequence[FieldColumn] = ()
    photo_folder: Path | None = None  # what the column `file` is relative to
    text_fields: Sequence[str] = ()
    group_field: str | None = None
    id_field: str | None = None

    @property
    def has_tokens(self) -> bool:
        return len(self.widths) > 1

    @property
    def field_kinds(self) -> dict[str, str]:
        return {column.field: column.kind for column in self.columns}

    @property
    def model_path(self) -> Path:
        """What to load the model by."""
        return self.model_folder or Path(self.model)

    def as_json(self, base: Path) -> dict[str, Any]:
        """For files in the folder `base`, which may then move together with the photos and the model, or apart."""
        folders = {name: record_path(getattr(self, name), base) for name in _FOLDERS}
        return asdict(self) | folders

    @classmethod
    def from_json(cls, values: Mapping[str, Any], base: Path) -> Self:
        attributes = {field.name: values[field.name] for field in fields(cls)}
        for name in _FOLDERS:
            attributes[name] = locate_path(values[name], base)
        attributes["columns"] = tuple(FieldColumn(**column) for column in values["columns"])
        return cls(**attributes)
