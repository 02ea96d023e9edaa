"""Turns what a caller gives to `Index.search`, be it a text, a photo or a vector, into queries."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tern.errors import TernError
from tern.index.queries import Query
from tern.io.photos import open_photo
from tern.runtime.batching import batches_of

_TEXTS_PER_BATCH = 256
_PHOTOS_PER_BATCH = 8  # few, since decoded photos are large


def query_batches(method: str, queries: Any) -> list[Any]:
    is_list = isinstance(queries, Sequence) and not isinstance(queries, str | bytes)
    is_stack = isinstance(queries, np.ndarray | torch.Tensor) and queries.ndim in (2, 4)  # of vectors, or of photos
    if not (is_list or is_stack) or len(queries) == 0:
        raise TernError(f"{method} takes a list of one or more queries.")
    are_texts = all(isinstance(query, str) for query in queries)
    return batches_of(queries, _TEXTS_PER_BATCH if are_texts else _PHOTOS_PER_BATCH)


def as_tuple(texts: Any) -> tuple[Any, ...]:
    if texts is None:
        return ()
    return tuple(texts) if isinstance(texts, list | tuple) else (texts,)


def make_query(given: Any, text: str | None = None, like: str | None = None, without: tuple[Any, ...] = ()) -> Query:
    """The type of `given` decides whether it is a text, a vector or a photo."""
    if given is None:
        return Query(text=text, like=like, without=without)
    if isinstance(given, str):
        if text is not None:
            raise TernError("The query is a text already. Give `text` only with a photo or a vector.")
        return Query(text=given, like=like, without=without)

    given = _to_numpy(given)
    # A photo's pixels are integers, so a matrix of floats is meant as a vector.
    if isinstance(given, np.ndarray) and (given.ndim == 1 or (given.ndim == 2 and given.dtype.kind == "f")):
        vector = given[0] if given.ndim == 2 and len(given) == 1 else given
        return Query(vector=vector, text=text, like=like, without=without)
    return Query(photo=open_photo(given), text=text, like=like, without=without)


def _to_numpy(given: Any) -> Any:
    """A tensor or a list of numbers as an array, and anything else as it is."""
    if isinstance(given, torch.Tensor):
        tensor = given.detach().cpu()
        return tensor.double().numpy() if tensor.is_floating_point() else tensor.numpy()
    if isinstance(given, list | tuple) and all(isinstance(value, int | float | np.number) for value in given):
        return np.array(given, np.float64)
    return given
