"""`tern.Index`: the Python API for building, searching and editing an index."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tern.data.kinds.choices import checked_kinds
from tern.errors import TernError
from tern.index.build import build_index
from tern.index.candidates import DEFAULT_CANDIDATES
from tern.index.duplicates import find_duplicates
from tern.index.editing import delete_images, edit_images, update_fields
from tern.index.fields import FieldSummary
from tern.index.filters import Where
from tern.index.given_queries import as_tuple, make_query, query_batches
from tern.index.listing import list_source
from tern.index.location import EDITING, locate_index
from tern.index.opening import require_local
from tern.index.options import IndexOptions
from tern.index.queries import Hit, Match, SearchOptions
from tern.index.search import Searcher
from tern.index.snapshot import IndexSnapshot
from tern.index.summary import warn_of_doubts
from tern.index.up_to_date import manifest_if_up_to_date
from tern.models.encoding import Encoding
from tern.runtime.devices import default_device
from tern.runtime.tf32 import without_tf32

PathLike = str | os.PathLike[str]


class Index:
    """Images to search, from `Index.build` or `Index.open`.

    A query is a text (`str`), a photo (`pathlib.Path`, encoded `bytes`, a Pillow image or a uint8 array of pixels), or
    a vector (an array with one axis). A hit has `id`, `score`, `path`, `fields`, `caption`, `image`, `matched`, and
    after reranking `reasons`. An open index sees its own changes at once, and other writers' changes after `refresh`.
    A collection in a database is always searched as it is now.
    """

    def __init__(self, searcher: Searcher) -> None:
        self._searcher = searcher

    @classmethod
    def build(
        cls,
        source: PathLike,
        out: PathLike,
        *,
        model: PathLike | None = None,
        images: PathLike | None = None,
        encoding: str | None = None,
        id_field: str | None = None,
        image_field: str | None = None,
        caption_field: str | None = None,
        fields: Mapping[str, str] | None = None,
        text_fields: Sequence[str] | None = None,
        factory: str | None = None,
        recall: float | None = None,
        rerankers: Sequence[str] = (),
        graphs: bool = False,
        regions: bool = False,
        precision: str | None = None,
        dimensions: int | None = None,
        replace: bool = False,
        allow_removal: bool = False,
        trust_code: bool = False,
    ) -> "Index":
        """Index a folder of photos, a table, a store or an exported file into `out`, or update the index there.

        If `source` is an index, it is copied to a new `out`, or with a `model` encoded again there.

        The index remembers these options for later updates, except the last three.

        Args:
            model: a run, or a CLIP or SigLIP model's name. By default `siglip2`.
            images: the folder of a table's photos, if they are not beside it.
            encoding: the code page of a table that is not Unicode, such as "cp1250".
            id_field, image_field, caption_field: the table's columns, if they cannot be recognised by their names.
            fields: the kinds of other columns, such as {"price": "number", "added": "date:%d/%m/%Y", "cost": "skip"}.
            text_fields: the fields that a query's words are looked up in, the most important first. [] drops them all.
            factory: a FAISS factory string, or "auto" for the structure chosen by size.
            recall: the fraction of the exact shortlist that an approximate one is tuned to find. By default 0.95.
            rerankers: the names of the rerankers whose data is stored for each photo.
            graphs: short for `rerankers=["graph"]`.
            regions: keep the vector of each region, for `rerank="phrases"`.
            precision: for encoding photos: auto (bf16 on a GPU, else fp32), fp32, bf16, fp16 or int8.
            dimensions: truncate each vector to this many dimensions (Matryoshka).
            replace: give the index another source, and drop the photos of the earlier one.
            allow_removal: let an update remove over a fifth of the photos. Together with `replace`, it also undoes
                all that was added, updated and deleted by id.
            trust_code: let a run that names classes outside tern import them.
        """
        options = IndexOptions(
            factory=factory,
            recall=recall,
            images=None if images is None else Path(images),
            encoding=encoding,
            id_field=id_field,
            image_field=image_field,
            caption_field=caption_field,
            fields=checked_kinds(fields),
            text_fields=text_fields,
            rerankers=rerankers,
            graphs=graphs,
            regions=regions,
            precision=precision,
            dimensions=dimensions,
            replace=replace,
            allow_removal=allow_removal,
            trust_code=trust_code,
        )
        run = None if model is None else Path(model)
        listing = list_source(Path(source), Path(out), options)
        warn_of_doubts(listing)
        if manifest_if_up_to_date(listing, Path(out), run) is None:
            with without_tf32():
                build_index(listing, Path(out), run, default_device())
        return cls.open(out, trust_code=trust_code)

    @classmethod
    def open(
        cls,
        folder: PathLike,
        *,
        collection: str | None = None,
        model: PathLike | None = None,
        candidates: str = DEFAULT_CANDIDATES,
        trust_code: bool = False,
    ) -> "Index":
        """Open an index that has been built, or a collection that has been uploaded to a database.

        Args:
            folder: the index, or the URL of a PostgreSQL or Qdrant database as a str.
            collection: the name of the collection in that database.
            model: where the collection's model lies, if it is not where the collection records. Another is refused.
            candidates: the name of a config in conf/candidates/, which chooses the first-stage retriever whose results
                the model rescores. By default, the index's own FAISS files.
            trust_code: let a run that names classes outside tern import them.
        """
        return cls(Searcher(locate_index(folder, collection, model), candidates=candidates, trust_code=trust_code))

    def refresh(self) -> None:
        """Load the changes that other writers have made since the index was opened."""
        self._searcher = self._searcher.refreshed()

    def __len__(self) -> int:
        return len(self._readable())

    @property
    def fields(self) -> list[FieldSummary]:
        """Each field's `name`, `kind`, `values` (if at most 50), and for numbers and dates `low` and `high`."""
        return self._readable().snapshot.fields

    @property
    def text_fields(self) -> list[str]:
        """The names of the fields that are searched by keywords."""
        return list(self._searcher.snapshot.manifest.text_fields)

    def get(self, image_id: str) -> Hit:
        """An image's `path` and `fields`."""
        searcher = self._readable()
        return searcher.hit(searcher.snapshot.image(image_id))

    def search(self, query: Any = None, k: int = 10, **options: Any) -> list[Hit]:
        """The `k` images that best match, best first. See `search_batch` for the options."""
        return self.search_batch([query], k, **options)[0]

    def search_batch(
        self,
        queries: Sequence[Any],
        k: int = 10,
        *,
        text: str | None = None,
        like: str | None = None,
        without: str | Sequence[str] = (),
        where: Where | None = None,
        group_by: str | None = None,
        match: Match = "both",
        offset: int = 0,
        min_score: float | None = None,
        captions: bool = False,
        rerank: str | None = None,
        graph: Mapping[str, Any] | None = None,
    ) -> list[list[Hit]]:
        """`search` for each of a list of queries, which are encoded together.

        Args:
            text: what to look for besides a photo or a vector.
            like: the id of an indexed image to search by, which is left out of the results.
            without: texts to steer away from.
            where: conditions on fields, all of which must hold: texts such as "price<50", tuples such as
                ("price", "<", 50), or a dict of the values that fields must have. A list of values means any of them.
            group_by: a field. Of the images that share its value, only the best is given.
            match: compare a text with the "photos", with the "words" of the text fields, or with "both".
            offset: skip this many of the best results, for paging.
            min_score: leave out results with a lower score.
            captions: find a photo's best captions instead.
            rerank: the name of a reranker's config in conf/rerank/, such as "phrases" or "graph".
            graph: the reranker's settings, in place of those in its config.
        """
        options = SearchOptions(
            k=k,
            offset=offset,
            min_score=min_score,
            where=where or (),
            group_by=group_by,
            match=match,
            captions=captions,
            rerank=rerank,
            rerank_settings=graph,
        )
        results = []
        for batch in query_batches("search_batch", queries):
            batch_queries = [make_query(given, text, like, as_tuple(without)) for given in batch]
            results += self._readable().search(batch_queries, options)
        return results

    def encode(self, queries: Sequence[Any]) -> Encoding:
        """Encode texts or photos as a search does. The result has `vectors`, [queries, width], and TERAN's `tokens`."""
        encodings = []
        for batch in query_batches("encode", queries):
            encodings.append(self._searcher.encode([make_query(given) for given in batch]))
        return Encoding.cat(encodings)

    @without_tf32()
    def duplicates(self, min_score: float = 0.95) -> list[list[Hit]]:
        """Groups of near-duplicates, in which each photo scores at least `min_score` with some other member."""
        return find_duplicates(self._searcher, min_score)

    def add(
        self,
        photos: Sequence[Any],
        ids: Sequence[str] | None = None,
        fields: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[str]:
        """Add photos, or replace those that have these ids, atomically. Returns their ids.

        A photo is a path, bytes, a Pillow image or an array. Unless it is a path, the index keeps a copy of it. By
        default a photo's id is its path, or is random if it has no path. `fields` has a dict for each photo.
        """
        if isinstance(photos, Sequence) and any(photo is None for photo in photos):
            raise TernError("A photo is None. To change only an image's fields, call Index.update.")
        added = edit_images(self._editable(), photos, ids, fields)
        self.refresh()
        return added

    def update(self, ids: Sequence[str], fields: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Change just these fields of these images, atomically. If any id is unknown, nothing is changed.

        `fields` is one dict for all the ids, or a list with one for each. A value of None removes its field. The change
        outlasts updates from the source, until the source has the same value.
        """
        update_fields(self._editable(), ids, fields)
        self.refresh()

    def delete(self, ids: Sequence[str]) -> None:
        """Delete these images and their captions, atomically. If any id is unknown, nothing is deleted.

        They stay deleted through updates from the source, until they are added again.
        """
        delete_images(self._editable(), ids)
        self.refresh()

    def _readable(self) -> Searcher:
        if not self._searcher.snapshot.is_isolated:
            self.refresh()
        return self._searcher

    def _editable(self) -> IndexSnapshot:
        return require_local(self._searcher.snapshot, EDITING)
