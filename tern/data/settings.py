"""The keys under `data` that say how to read a source. `tern train` and `tern evaluate` share them."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from tern.data.captions import CatalogueTable
from tern.data.kinds.choices import checked_kinds
from tern.data.layout import Overrides
from tern.errors import TernError, check_exists
from tern.runtime.settings import Settings


class SourceSettings(Settings):
    """The options of `tern prepare`, under the same names."""

    images: str | None = None
    encoding: str | None = None
    image_field: str | None = None
    caption_field: str | None = None
    split_field: str | None = None
    negative_field: str | None = None
    group_field: str | None = None
    weight_field: str | None = None
    catalogue: str | None = None
    id_field: str | None = None
    fields: dict[str, str] | None = None  # the kinds of other columns
    dataset: Any = Field(None, exclude=True)  # from Python: a Hugging Face or PyTorch data set, in place of a path

    @field_validator("fields", mode="before")
    @classmethod
    def _check_kinds(cls, given: Any) -> dict[str, str] | None:
        return checked_kinds(given) or None

    @model_validator(mode="after")
    def _check_catalogue(self) -> Self:
        if self.id_field and not self.catalogue:
            raise TernError("`id_field` names a field of `catalogue`. Give that too, or leave it out.")
        if self.catalogue and self.dataset is not None:
            raise TernError("`catalogue` is for a table of pairs. A data set holds its own photos, so leave it out.")
        return self

    def check_paths(self) -> None:
        for name in ("images", "catalogue"):
            path = getattr(self, name)
            check_exists(f"`{name}`", Path(path) if path else None)

    @property
    def overrides(self) -> Overrides:
        return Overrides(
            images=Path(self.images) if self.images else None,
            encoding=self.encoding,
            image_field=self.image_field,
            caption_field=self.caption_field,
            split_field=self.split_field,
            negative_field=self.negative_field,
            group_field=self.group_field,
            weight_field=self.weight_field,
            fields=self.fields or {},
        )

    @property
    def catalogue_table(self) -> CatalogueTable | None:
        return CatalogueTable(Path(self.catalogue), self.id_field) if self.catalogue else None
