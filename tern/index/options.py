"""The options of `tern index` and of `Index.build`, whose docstring explains each."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from tern.data.precision import check_precision
from tern.errors import TernError
from tern.index.manifest import Manifest
from tern.rerank.extraction import ExtractorOptions, requested_extractors


@dataclass(frozen=True, kw_only=True)
class IndexOptions:
    """In an update, an option that is None keeps its previous value."""

    factory: str | None = None  # a FAISS factory string, or "auto" to choose by size
    recall: float | None = None
    images: Path | None = None
    encoding: str | None = None
    id_field: str | None = None
    image_field: str | None = None
    caption_field: str | None = None
    fields: Mapping[str, str] = field(default_factory=dict)  # from `checked_kinds`
    text_fields: Sequence[str] | None = None
    rerankers: Sequence[str] = ()
    graphs: bool = False
    regions: bool = False
    boxes: Path | None = None
    precision: str | None = None
    dimensions: int | None = None
    replace: bool = False
    allow_removal: bool = False
    trust_code: bool = False

    def __post_init__(self) -> None:
        check_precision(self.precision)
        if self.recall is not None and not (isinstance(self.recall, int | float) and 0 < self.recall <= 1):
            raise TernError(f"`recall` must be above 0 and at most 1; got {self.recall!r}.")
        text_fields = () if self.text_fields is None else self.text_fields
        if not isinstance(text_fields, list | tuple) or not all(isinstance(name, str) for name in text_fields):
            raise TernError(f"`text_fields` takes a list of names, such as ['title']; got {text_fields!r:.80}.")
        if isinstance(self.rerankers, str):
            raise TernError(f"`rerankers` takes a list, such as [{self.rerankers!r}].")

    @property
    def describes_table(self) -> bool:
        """Whether any option that applies only to tables is given."""
        return self.images is not None or any((self.encoding, self.id_field, self.image_field, self.caption_field))

    @property
    def given(self) -> list[str]:
        """The names of the options that differ from their defaults."""
        defaults = vars(IndexOptions())
        return [name for name, default in defaults.items() if getattr(self, name) not in (default, None)]

    @property
    def discards_edits(self) -> bool:
        """Whether the index is to lose all that was added, changed and deleted by id."""
        return self.replace and self.allow_removal

    @cached_property
    def extractors(self) -> ExtractorOptions:
        """The rerankers whose data each image is to get, with the options for making it."""
        return requested_extractors(self.rerankers, graphs=self.graphs, regions=self.regions, boxes=self.boxes)

    def text_fields_among(self, source_fields: Iterable[str], manifest: Manifest) -> list[str]:
        """The index's text fields after an update with these options. Each must be a field of the source or index."""
        if self.text_fields is None:
            return manifest.text_fields
        from tern.data.field_roles import find_field  # slow to import, and an update without changes needs none

        names = list(dict.fromkeys([*source_fields, *manifest.fields, *manifest.text_fields]))
        return list(dict.fromkeys(find_field(names, name, "to search by keywords") for name in self.text_fields))

    def with_faiss_choices(self, manifest: Manifest) -> Manifest:
        """The manifest with the `factory` and `recall` that it has after an update with these options."""
        factory = None if self.factory == "auto" else self.factory or manifest.factory
        return replace(manifest, factory=factory, recall=self.recall or manifest.recall)
