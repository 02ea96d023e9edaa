"""Makes a new segment searchable: writes the inverted indexes of its fields, and a tuned FAISS index of its vectors."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from tern.errors import TernError
from tern.index.candidates import candidates_for_top_ten
from tern.index.id_lookup import write_hash_order
from tern.index.keywords.inverted_index import write_keywords
from tern.index.manifest import GalleryRecord
from tern.index.postings import IMAGE_OF_CAPTION, write_postings
from tern.index.segment_files import SegmentFiles
from tern.index.sentences import stock_sentences
from tern.index.shortlist import SHORTLIST_FILE
from tern.index.shortlist_building import default_factory, filled_index, write_index
from tern.index.tuning import tune
from tern.io.files import flush_to_disk
from tern.models.dual_encoder import DualEncoder
from tern.models.inputs import TextInputs, encode_texts
from tern.runtime.batching import batches_of
from tern.runtime.progress import working

log = logging.getLogger(__name__)

DEFAULT_RECALL = 0.95
_ROWS_PER_BATCH = 1024
_SENTENCES_PER_BATCH = 100


class SampleQueries(NamedTuple):
    """Queries like those that a segment will get, to tune it with."""

    name: str  # "captions", "images" or "stock sentences"
    vectors: np.ndarray  # [queries, width]


def index_segment(
    folder: Path,
    gallery: str,
    model: DualEncoder,
    *,
    text_fields: Sequence[str],
    factory: str | None,
    factory_is_required: bool,
    recall: float | None,
    sample_queries: Callable[[], SampleQueries],
) -> GalleryRecord:
    """Index the rows in `folder`, flush all its files, and return the description of its FAISS structure.

    Args:
        gallery: "images" or "captions", for messages.
        text_fields: the fields to make searchable by keywords.
        factory: a FAISS factory string, or None to choose one by size.
        factory_is_required: raise an error if FAISS cannot train that structure, instead of choosing another.
        recall: the target to which an approximate structure is tuned.
    """
    files = SegmentFiles(folder, has_tokens=model.scorer.uses_tokens)
    with working(f"Indexing the {gallery}' fields"):
        write_hash_order(folder, files.hashes)
        write_postings(folder, _fields_of_rows(files))
        write_keywords(folder, text_fields, _fields_of_rows(files))

    factory, index = _build(factory, factory_is_required, files.vectors)
    record = GalleryRecord(factory=factory)
    if factory != "Flat":
        target = recall or DEFAULT_RECALL
        depth = candidates_for_top_ten(model)
        with working(f"Tuning the {gallery}' shortlist"):
            queries = sample_queries()
            tuned = tune(index, files.vectors, queries.vectors, depth, target)
        if tuned.recall < target:
            log.warning("The %s' shortlist reaches a recall of %.3f, short of %g.", gallery, tuned.recall, target)
        record = GalleryRecord(
            factory=factory, parameters=tuned.parameters, recall=tuned.recall, depth=depth, queries=queries.name
        )
    write_index(index, folder / SHORTLIST_FILE)
    for file in folder.iterdir():
        flush_to_disk(file)
    return record


@torch.no_grad()
def stock_queries(model: DualEncoder, count: int) -> SampleQueries:
    """Encode made-up sentences, as tuning queries for images that have no captions."""
    texts = TextInputs(model, stock_sentences(count))
    vectors = []
    for rows in batches_of(np.arange(count), _SENTENCES_PER_BATCH):
        vectors.append(model.for_search(encode_texts(model, texts.read(rows))).vectors)
    return SampleQueries("stock sentences", torch.cat(vectors).numpy())


def _fields_of_rows(files: SegmentFiles) -> Iterator[dict[str, Any]]:
    for rows in batches_of(np.arange(len(files)), _ROWS_PER_BATCH):
        for item in files.items(rows):
            yield {**item.fields, IMAGE_OF_CAPTION: item.image}
        files.release_pages()


def _build(factory: str | None, factory_is_required: bool, vectors: np.ndarray) -> tuple[str, Any]:
    """The factory string that was used, and the filled FAISS index."""
    if factory:
        try:
            return factory, filled_index(factory, vectors)
        except TernError as error:
            if factory_is_required:
                raise
            # Deleting must not fail because too few vectors are left to train on.
            log.warning("%s The structure is chosen by size until there are more.", error)
    factory = default_factory(*vectors.shape)
    return factory, filled_index(factory, vectors)
