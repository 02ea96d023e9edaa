"""The recall of tern's search in Qdrant, on Qdrant's own engine with its graph built, beside exact search.

Usage, from the repository's root: python -m benchmarks.qdrant_recall STORE

The gallery is every region of a store made by the `siglip2` extractor, with made-up fields. The queries are its
images' first captions, through SigLIP 2's text tower. The engine lies behind the tests' stand-in for a server.
"""

import argparse
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.measure import print_table
from tern.data.store import Store
from tern.index.candidates import CandidateQuery
from tern.index.databases.connecting import open_collection, open_writer
from tern.index.databases.qdrant.filters import qdrant_filter
from tern.index.databases.record import CollectionRecord
from tern.index.filters import parse_where
from tern.index.items import Entries, Item
from tern.index.manifest import ModelRecord
from tern.models.encoding import Encoding
from tern.models.inference import encode_captions
from tern.models.saving import load_model
from tests.qdrant_server import QdrantServer

QUERIES, DEPTH = 100, 10
KINDS = {"price": "number", "brand": "text", "sale": "boolean"}
FILTERS = [[], ["brand!=b0"], ["price<50", "sale=true"], ["price<20"], ["price<1"]]


def made_up_items(count: int) -> list[Item]:
    """The fields are random, and so unrelated to the vectors."""
    random = np.random.default_rng(0)
    return [
        Item(
            str(row),
            fields={"price": random.uniform(0, 100), "brand": f"b{random.integers(2)}", "sale": random.random() < 0.5},
        )
        for row in range(count)
    ]


def upload(server: QdrantServer, items: list[Item], gallery: torch.Tensor) -> None:
    model = ModelRecord(path="", sha256="")
    record = CollectionRecord(source="", model=model, pooling="cls", width=gallery.shape[1], fields=KINDS)
    with closing(open_writer(server.url, "regions")) as writer:
        writer.prepare(record)
        writer.write(Entries(items, Encoding(gallery)), [b""] * len(items), [])
    shard = server.collections["regions"].shard
    shard.optimize()  # as a server does by itself
    info = shard.info()
    print(f"{len(items):,} x {gallery.shape[1]}; {info.indexed_vectors_count:,} in the graph\n")


def recalls(
    server: QdrantServer, items: list[Item], gallery: np.ndarray, queries: np.ndarray, where: list[str]
) -> list[str]:
    conditions = [replace(condition, ignore_case=condition.kind == "text") for condition in parse_where(where, KINDS)]
    passing = np.array([all(condition.accepts(item) for condition in conditions) for item in items])
    truth = np.argsort(np.where(passing, -queries @ gallery.T, np.inf), axis=1)[:, :DEPTH].astype(str)

    def recall(found: list[Sequence[str]]) -> str:
        return f"{np.mean([np.isin(best, ids).mean() for best, ids in zip(truth, found, strict=True)]):.3f}"

    def with_defaults(query: np.ndarray) -> list[str]:
        answer = server.client.query_points(
            "regions", query.tolist(), using="vector", query_filter=qdrant_filter(conditions), limit=DEPTH
        )
        return [point.payload["id"] for point in answer.points]

    with closing(open_collection(server.url, "regions")) as collection:
        by_tern = [collection.best_ids(CandidateQuery(query, None), DEPTH, conditions) for query in queries]
    name = ", ".join(f"`{condition}`" for condition in where) or "none"
    return [name, f"{passing.mean():.0%}", recall(list(map(with_defaults, queries))), recall(by_tern)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    store = Store(parser.parse_args().store)
    model = load_model(Path(store.spec.extractor), torch.device("cpu"))
    captions = store.collection.head(QUERIES).first_captions(1).captions
    queries = torch.cat([part.vectors for part in encode_captions(model, captions)]).numpy()
    gallery = F.normalize(torch.from_numpy(store.features.astype(np.float32)), dim=1)
    items = made_up_items(len(gallery))
    with tempfile.TemporaryDirectory() as scratch, closing(QdrantServer(Path(scratch))) as server:
        upload(server, items, gallery)
        rows = [recalls(server, items, gallery.numpy(), queries, where) for where in FILTERS]
    print_table(["filter", "keeps", f"recall@{DEPTH} with Qdrant's defaults", "with tern's settings"], rows)


if __name__ == "__main__":
    main()
