"""An index as one request may see it. Whatever a route tells of the index, it takes from here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastapi import HTTPException

from tern.errors import abridge
from tern.index import queries
from tern.index.aliases import public_id, resolve_alias
from tern.index.conditions import FieldCondition
from tern.index.fields import UnknownField, as_list, check_field
from tern.index.filters import parse_where
from tern.index.postings import IMAGE_OF_CAPTION
from tern.index.search import Searcher
from tern.index.snapshot_base import Snapshot
from tern.web import schema
from tern.web.access import Access


@dataclass(frozen=True)
class IndexView:
    """Without the full key, a private field is exactly like one that does not exist."""

    searcher: Searcher
    access: Access

    @property
    def snapshot(self) -> Snapshot:
        return self.searcher.snapshot

    @property
    def text_fields(self) -> list[str]:
        """Those that it may search by words. A hit for a private field's words would betray them."""
        return [name for name in self.snapshot.manifest.text_fields if self.access.sees(name)]

    @property
    def sees_captions(self) -> bool:
        """Captions are as private as the fields whose columns they came from, whatever those fields hold now."""
        return all(map(self.access.sees, self.snapshot.manifest.caption_fields))

    def resolve(self, given_id: str) -> str:
        """The id that a request means, which may give its alias."""
        return resolve_alias(given_id, self.snapshot.images)

    def info(self, *, is_writable: bool) -> schema.Info:
        snapshot = self.snapshot
        return schema.Info(
            images=len(snapshot.images),
            captions=len(snapshot.captions) if self.sees_captions else 0,
            has_photos=snapshot.has_photos,
            reads_photos=snapshot.model.reads_photos,
            matches_words=snapshot.matches_words,
            words_point=snapshot.matches_words and snapshot.model.scores_by_regions,
            has_regions=snapshot.has_regions,
            has_graphs="graph" in snapshot.manifest.reranker_origins,
            has_originals=snapshot.has_photos and self.access.originals,
            has_full_key=self.access.is_full,
            writable=is_writable and self.access.is_full,
            fields=[
                schema.FieldSummary.model_validate(field) for field in snapshot.fields if self.access.sees(field.name)
            ],
            text_fields=self.text_fields,
        )

    def image(self, image_id: str) -> schema.ImageDetails:
        item = self.snapshot.image(self.resolve(image_id))
        segments = self.snapshot.captions.segments
        rows = segments.rows_meeting([FieldCondition(IMAGE_OF_CAPTION, "text", "=", (item.id,))])
        captions = [self._caption(caption.text, dict(item.fields)) for caption in segments.items(rows)]
        return schema.ImageDetails(
            id=self._id(item.id),
            file=self._file(item.id, self.snapshot.path(item)),
            fields=self.access.visible(item.fields),
            captions=[caption for caption in captions if caption is not None] or None,
        )

    def hit(self, hit: queries.Hit) -> schema.Hit:
        image_id = hit.image or hit.id
        values = {
            "id": hit.id.replace(image_id, self._id(image_id)),  # by default, a caption's id begins with its image's
            "file": self._file(image_id, hit.path),
            "fields": self.access.visible(hit.fields),
            "score": hit.score,
            "matched": hit.matched,
            "image": self._id(hit.image) if hit.image else None,
            "caption": self._caption(hit.caption, hit.fields),
            "words": hit.words,
            **hit.reasons_as_json(),
        }
        return schema.Hit.model_validate(values)

    def check_fields(self, where: list[str], group_by: str | None) -> None:
        """Refuse to filter or group by a field that the request may not see."""
        if self.access.is_full:
            return
        kinds = self.access.visible(self.snapshot.manifest.fields)
        try:
            parse_where(where, kinds)
            if group_by is not None:
                check_field(group_by, kinds)
        except UnknownField:
            public = f"The public fields are {abridge(sorted(kinds), 20)}" if kinds else "No field is public"
            raise HTTPException(400, f"{public}. To filter or group by another, send the full key.") from None

    def _id(self, image_id: str) -> str:
        return image_id if self.access.is_full else public_id(image_id)

    def _file(self, image_id: str, path: Path | None) -> str | None:
        """A file's name is a column like any other, so the public gets it only where it is also the id."""
        file = relative_file(self.snapshot, path)
        return file if self.access.is_full or file == image_id else None

    def _caption(self, text: str | None, fields: dict[str, Any]) -> str | None:
        """None also for a caption that repeats a private field, as where a table has one text in two columns."""
        if text is None or not self.sees_captions:
            return None
        hidden = [str(value).split() for values in self.access.hidden(fields) for value in as_list(values)]
        return None if text.split() in hidden else text


def relative_file(snapshot: Snapshot, path: Path | None) -> str | None:
    """A photo's path within the photo folder. None if it lies elsewhere, so as not to reveal server paths."""
    folder = snapshot.photo_folder
    if path is None or folder is None or not path.is_relative_to(folder):
        return None
    relative = path.relative_to(folder)
    return None if ".." in relative.parts else relative.as_posix()
