"""An index, as Python programs use it."""

import os
from collections.abc import Sequence
from pathlib import Path

from tern.devices import default_device
from tern.errors import TernError
from tern.index.build import IndexOptions, build_index
from tern.index.search import Hit, Query, Searcher

PathLike = str | os.PathLike[str]


class Index:
    """Images to search, from `Index.build` or `Index.open`.

    A query is a text (`str`) or a photo (`pathlib.Path` or a Pillow image). A hit has `id`, `score`, `path` and
    `caption`. An open index keeps answering as it was when opened, even while its folder is updated.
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
    ) -> "Index":
        """Index a folder of photos, a store or an exported `.npz` file into `out`, or update the index there.

        Args:
            model: a run, or a CLIP or SigLIP model's name. By default `siglip2`, or the index's own in an update.
            factory: a FAISS factory string, in place of the structure chosen by size.
            recall: the share of the exact shortlist that an approximate one is tuned to find.
        """
        run = None if model is None else Path(model)
        build_index(Path(source), Path(out), run, IndexOptions(factory=factory, recall=recall), default_device())
        return cls.open(out)

    @classmethod
    def open(cls, folder: PathLike) -> "Index":
        return cls(Searcher(Path(folder)))

    def __len__(self) -> int:
        return len(self._searcher)

    def search(self, query: Query, k: int = 10, *, captions: bool = False) -> list[Hit]:
        """The `k` images that best match a text or a photo, best first; or with `captions`, a photo's best captions."""
        return self.search_batch([query], k, captions=captions)[0]

    def search_batch(self, queries: Sequence[Query], k: int = 10, *, captions: bool = False) -> list[list[Hit]]:
        """`search` for each of a list of texts, or of photos, which are encoded together."""
        if isinstance(queries, Query) or not queries:
            raise TernError("search_batch takes a list of one or more queries.")
        return self._searcher.search(queries, k, captions=captions)
