"""An index, as Python programs use it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tern.errors import TernError
from tern.index import editing
from tern.index.build import build_index
from tern.index.fields import FieldSummary
from tern.index.filters import Where
from tern.index.listing import IndexOptions, list_source, unchanged_manifest
from tern.index.queries import Hit, Query, Request
from tern.index.search import Searcher
from tern.io.photos import open_photo
from tern.models.encoding import Encoding
from tern.runtime.devices import default_device

PathLike = str | os.PathLike[str]


class Index:
    """Images to search, from `Index.build` or `Index.open`.

    A query is a text (`str`), a photo (`pathlib.Path`, encoded `bytes`, a Pillow image or a uint8 array of pixels), or
    a vector (an array with one axis). A hit has `id`, `score`, `path`, `fields`, `caption`, `image` and `graph`.
    An open index sees its own changes, and those of others once it is told to `refresh`.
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
        id_field: str | None = None,
        image_field: str | None = None,
        caption_field: str | None = None,
        factory: str | None = None,
        recall: float | None = None,
        graphs: bool = False,
        precision: str | None = None,
        dimensions: int | None = None,
        replace: bool = False,
        trust_code: bool = False,
    ) -> "Index":
        """Index a folder of photos, a table, a store or an exported file into `out`, or update the index there.

        An update remembers all of these but `replace` and `trust_code`.

        Args:
            model: a run, or a CLIP or SigLIP model's name. By default `siglip2`.
            images: the folder of a table's photos, if they are not beside it.
            id_field, image_field, caption_field: the table's columns, where their names do not tell.
            factory: a FAISS factory string, or "auto" for the structure chosen by size.
            recall: the share of the exact shortlist that an approximate one is tuned to find. By default 0.95.
            graphs: also keep each photo's Attribute-Graph.
            precision: for encoding photos: auto (bf16 on a GPU, else fp32), fp32, bf16, fp16 or int8.
            dimensions: keep only the first so many of each vector.
            replace: drop all that the index holds, as is needed to give it another source.
            trust_code: let a run that names classes outside tern import them.
        """
        run, photos = (None if own is None else Path(own) for own in (model, images))
        reading: dict[str, Any] = {"id_field": id_field, "image_field": image_field, "caption_field": caption_field}
        options = IndexOptions(
            factory=factory,
            recall=recall,
            images=photos,
            graphs=graphs,
            precision=precision,
            dimensions=dimensions,
            replace=replace,
            trust_code=trust_code,
            **reading,
        )
        listing = list_source(Path(source), Path(out), options)
        if not unchanged_manifest(listing, Path(out), run):
            build_index(listing, Path(out), run, default_device())
        return cls.open(out, trust_code=trust_code)

    @classmethod
    def open(cls, folder: PathLike, *, trust_code: bool = False) -> "Index":
        return cls(Searcher(Path(folder), trust_code=trust_code))

    def refresh(self) -> None:
        self._searcher = self._searcher.refreshed()

    def __len__(self) -> int:
        return len(self._searcher)

    @property
    def fields(self) -> list[FieldSummary]:
        """Each has `name`, `kind`, its `values` if there are at most 50, and for numbers and dates `low` and `high`."""
        return self._searcher.fields()

    def get(self, image_id: str) -> Hit:
        """An image's `path` and `fields`."""
        return self._searcher.image(image_id)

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
            offset: leave out so many of the best.
            min_score: leave out those that score less.
            captions: find a photo's best captions instead.
            rerank: "graph" blends in the Attribute-Graph score; "graph-only" ranks all images by it alone.
            graph: its settings: `alpha`, `beta`, `without` and `weight`.
        """
        limits: dict[str, Any] = {"where": where or (), "group_by": group_by, "offset": offset, "min_score": min_score}
        request = Request(k=k, captions=captions, rerank=rerank, graph=graph, **limits)
        avoided = tuple(without) if isinstance(without, list | tuple) else (without,) * (without is not None)
        results = []
        for batch in _batches("search_batch", queries):
            results += self._searcher.search([_query(own, text, like, avoided) for own in batch], request)
        return results

    def encode(self, queries: Sequence[Any]) -> Encoding:
        """Texts or photos, as the index compares them: `vectors`, [queries, width], and for TERAN `tokens`."""
        batches = _batches("encode", queries)
        return Encoding.cat([self._searcher.encode([_query(own) for own in batch]) for batch in batches])

    def duplicates(self, min_score: float = 0.95) -> list[list[Hit]]:
        """Groups of photos that each score at least `min_score` with another of their group."""
        from tern.index.duplicates import duplicates

        return duplicates(self._searcher, min_score)

    def add(
        self,
        photos: Sequence[Any],
        ids: Sequence[str] | None = None,
        fields: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[str]:
        """Add photos, or replace those that have these ids, all or none. Returns their ids.

        A photo is a path, or else bytes, a Pillow image or an array, of which the index keeps a copy. By default its
        id is its path, or a random one. `fields` has a dict for each photo.
        """
        added = editing.add(self._searcher, photos, ids, fields)
        self.refresh()
        return added

    def delete(self, ids: Sequence[str]) -> None:
        """Delete these images and their captions, all or none."""
        editing.delete(self._searcher, ids)
        self.refresh()


def _batches(method: str, queries: Any) -> list[list[Any]]:
    """Few photos at a time, since decoded ones are large."""
    is_matrix = isinstance(queries, np.ndarray | torch.Tensor) and queries.ndim in (2, 4)
    if not (is_matrix or (isinstance(queries, Sequence) and not isinstance(queries, str | bytes))) or not len(queries):
        raise TernError(f"{method} takes a list of one or more queries.")
    size = 256 if all(isinstance(query, str) for query in queries) else 8
    return [list(queries[start : start + size]) for start in range(0, len(queries), size)]


def _query(given: Any, text: str | None = None, like: str | None = None, without: tuple[Any, ...] = ()) -> Query:
    if isinstance(given, torch.Tensor):
        given = given.detach().cpu().double().numpy() if given.is_floating_point() else given.cpu().numpy()
    if isinstance(given, list | tuple) and all(isinstance(own, int | float | np.number) for own in given):
        given = np.array(given, np.float64)
    if isinstance(given, str) and text is not None:
        raise TernError("The query is a text already. Give `text` only with a photo or a vector.")
    is_vector = isinstance(given, np.ndarray) and (
        given.ndim == 1 or (given.dtype.kind == "f" and len(given.shape) == 2)
    )
    return Query(
        text=given if isinstance(given, str) else text,
        photo=None if given is None or is_vector or isinstance(given, str) else open_photo(given),
        vector=(given[0] if given.shape[:-1] == (1,) else given) if is_vector else None,
        like=like,
        without=without,
    )
