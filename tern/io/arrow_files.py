"""Opens Arrow's own files: the streams that Hugging Face's `save_to_disk` writes, and Feather."""

from pathlib import Path
from typing import Any

_FILE_SIGNATURE = b"ARROW1"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def open_arrow(file: Path) -> Any:
    """The file as a memory-mapped `Table`. Unless it is compressed, a cell stays on disk until it is used."""
    import pyarrow as pa

    with pa.memory_map(str(file)) as mapped:
        data = mapped.read_buffer()
    if data[: len(_FILE_SIGNATURE)].to_pybytes() == _FILE_SIGNATURE:
        return pa.ipc.open_file(data).read_all()
    # Arrow takes a stream that was cut between two batches for a whole one.
    if data[-len(_END_OF_STREAM) :].to_pybytes() != _END_OF_STREAM:
        raise EOFError("it lacks the end of an Arrow stream")
    return pa.ipc.open_stream(data).read_all()
