"""An index, as Python programs use it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tern.errors import TernError
from tern.index.build import IndexOptions, build_index
from tern.index.search import Hit, Query, Request, Searcher
from tern.runtime.devices import default_device

PathLike = str | os.PathLike[str]


class Index:
    """Images to search, from `Index.build` or `Index.open`.

    A query is a text (`str`) or a photo (`pathlib.Path` or a Pillow image). A hit has `id`, `score`, `path`,
    `caption` and `graph`. An open index keeps answering as it was when opened, even while its folder is updated.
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
        factory: str | None = None,
        recall: float = 0.95,
        graphs: bool = False,
        trust_code: bool = False,
    ) -> "Index":
        """Index a folder of photos, a store or an exported `.npz` file into `out`, or update the index there.

        Args:
            model: a run, or a CLIP or SigLIP model's name. By default `siglip2`, or the index's own in an update.
            factory: a FAISS factory string, in place of the structure chosen by size.
            recall: the share of the exact shortlist that an approximate one is tuned to find.
            graphs: also keep each photo's Attribute-Graph. An update keeps them anyway.
            trust_code: let a run that names classes outside tern import them.
        """
        run = None if model is None else Path(model)
        options = IndexOptions(factory=factory, recall=recall, graphs=graphs, trust_code=trust_code)
        build_index(Path(source), Path(out), run, options, default_device())
        return cls.open(out, trust_code=trust_code)

    @classmethod
    def open(cls, folder: PathLike, *, trust_code: bool = False) -> "Index":
        return cls(Searcher(Path(folder), trust_code=trust_code))

    def __len__(self) -> int:
        return len(self._searcher)

    def search(
        self,
        query: Query,
        k: int = 10,
        *,
        captions: bool = False,
        rerank: str | None = None,
        graph: Mapping[str, Any] | None = None,
    ) -> list[Hit]:
        """The `k` images that best match a text or a photo, best first.

        Args:
            captions: find a photo's best captions instead.
            rerank: "graph" blends in the Attribute-Graph score; "graph-only" ranks all images by it alone.
            graph: its settings: `alpha`, `beta`, `without` and `weight`.
        """
        return self.search_batch([query], k, captions=captions, rerank=rerank, graph=graph)[0]

    def search_batch(
        self,
        queries: Sequence[Query],
        k: int = 10,
        *,
        captions: bool = False,
        rerank: str | None = None,
        graph: Mapping[str, Any] | None = None,
    ) -> list[list[Hit]]:
        """`search` for each of a list of texts, or of photos, which are encoded together."""
        if isinstance(queries, Query) or not queries:
            raise TernError("search_batch takes a list of one or more queries.")
        return self._searcher.search(queries, Request(k=k, captions=captions, rerank=rerank, graph=graph))
