"""Opens a file of embeddings: any model's vectors for a collection's images and captions. See docs/formats.md."""

from pathlib import Path

from tern.data.embeddings_file import ROWS_AT_ONCE, TOKEN_OF, EmbeddingsFile
from tern.data.embeddings_npz import NpzEmbeddings
from tern.data.embeddings_parquet import open_export_folder, open_parquet_pair

__all__ = ["ROWS_AT_ONCE", "TOKEN_OF", "EmbeddingsFile", "open_embeddings"]


def open_embeddings(path: Path) -> EmbeddingsFile:
    """Open a folder or a .parquet file that `tern export` wrote. A file with any other suffix is read as an .npz."""
    if path.is_dir():
        return open_export_folder(path)
    return open_parquet_pair(path) if path.suffix == ".parquet" else NpzEmbeddings(path)
