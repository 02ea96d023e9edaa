"""Reads .npy data piece by piece: nothing is unpickled, mapped, or allocated on a header's word alone."""

import math
import tokenize
from dataclasses import dataclass
from typing import IO

import numpy as np

from tern.data.features.ready import MAX_IMAGE_BYTES


@dataclass(frozen=True)
class ArrayHeader:
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    data_offset: int


def read_header(stream: IO[bytes]) -> ArrayHeader:
    """Raises ValueError unless the stream opens with an array of numbers."""
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    try:
        header = ArrayHeader(*read(stream), data_offset=stream.tell())
    except (tokenize.TokenError, SyntaxError, TypeError) as error:
        raise ValueError("its header is damaged") from error
    if header.dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded")
    if header.dtype.kind not in "fiu" or any(length < 0 for length in header.shape):
        raise ValueError(f"it holds {header.dtype} of shape {header.shape}, not numbers")
    return header


def read_values(stream: IO[bytes], dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """[shape]: the next values in the stream."""
    size = math.prod(shape) * dtype.itemsize
    if size > MAX_IMAGE_BYTES:
        raise ValueError(f"one image takes {size:,} bytes, and the limit is {MAX_IMAGE_BYTES:,}")
    data = stream.read(size)
    if len(data) < size:
        raise ValueError("it is cut short")
    return np.frombuffer(data, dtype).reshape(shape)


def read_array(stream: IO[bytes]) -> np.ndarray:
    """The whole of one image's array."""
    header = read_header(stream)
    if header.fortran_order:
        return read_values(stream, header.dtype, header.shape[::-1]).T
    return read_values(stream, header.dtype, header.shape)
