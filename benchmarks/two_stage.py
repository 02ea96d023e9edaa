"""Recalls of two-stage search through a real index, beside exhaustive TERAN.

Usage: python benchmarks/two_stage.py STORE RUN [--split val]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from measure import print_table

from tern.data.store import Store
from tern.index.listing import Listing
from tern.index.manifest import ModelRecord
from tern.index.options import IndexOptions
from tern.index.queries import Query, SearchOptions
from tern.index.query_encoding import EncodedQuery, QueryPart
from tern.index.search import Searcher
from tern.index.sources.store import StoreIndexSource
from tern.index.updating import update_from_source
from tern.models.encoding import Encoding
from tern.models.inference import encode_captions, encode_collection
from tern.models.saving import load_model, model_identity

DEPTHS = (1, 5, 10)


def recall_cells(found: np.ndarray, right: np.ndarray) -> list[str]:
    """`found`, [queries, 10], holds the image of each result, and `right`, [queries], that of each query."""
    return [f"{100 * (found[:, :k] == right[:, None]).any(1).mean():.2f}" for k in DEPTHS]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--split", default="test")
    arguments = parser.parse_args()
    store, model = Store(arguments.store), load_model(arguments.run, torch.device("cpu"))
    split = store.collection.split(arguments.split)
    images = Encoding.cat(list(encode_collection(model, store, split)))
    captions = Encoding.cat(list(encode_captions(model, split.captions)))
    scores, owners, each_image = model.scorer.score(captions, images), split.caption_images, np.arange(len(split))

    with tempfile.TemporaryDirectory() as scratch:
        listing = Listing("store", arguments.store, IndexOptions())
        update_from_source(
            StoreIndexSource(store, split, model),
            listing,
            Path(scratch),
            ModelRecord(**model_identity(arguments.run, model)),
        )
        searcher = Searcher(Path(scratch))
        places = dict(zip(split.image_ids + split.caption_ids, [*each_image, *owners], strict=True))

        def found(kind: str, queries: Encoding) -> np.ndarray:
            queries, options = model.for_search(queries), SearchOptions(captions=kind == "image")
            encoded = (EncodedQuery([QueryPart(kind, queries[n : n + 1])]) for n in range(len(queries)))
            results = (searcher.answer(Query(text="encoded"), options, query) for query in encoded)
            return np.array([[places[hit.id] for hit in hits] for hits in results])

        t2i, i2t = found("text", captions), found("image", images)
    rows = {
        "exhaustive": recall_cells(scores.topk(10).indices.numpy(), owners)
        + recall_cells(owners[scores.T.topk(10).indices], each_image),
        "tern's index": recall_cells(t2i, owners) + recall_cells(i2t, each_image),
    }
    headings = [f"{direction} R@{k}" for direction in ("t2i", "i2t") for k in DEPTHS]
    print_table([arguments.run.name, *headings], [[name, *cells] for name, cells in rows.items()])


if __name__ == "__main__":
    main()
