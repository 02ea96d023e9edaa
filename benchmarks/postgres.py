"""Recall and upload speed in PostgreSQL, with 200,000 SYNTHETIC vectors of width 768 and default settings.

Usage: python benchmarks/postgres.py STORE FOLDER recall|upload [--images 200000]

An image blends three regions of a store made by the `siglip2` extractor, and the queries are that store's captions.
`initdb` and `postgres` must be on the PATH, with pgvector. The server has its default settings and listens on the
loopback. The exported vectors, the queries and the server's data stay in FOLDER for the next run.
"""

import argparse
import logging
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
import psycopg
import torch
import torch.nn.functional as F
from measure import latencies, print_table
from synthetic import random_blends

import tern
from tern.data.export_record import ExportRecord
from tern.data.field_columns import choose_columns
from tern.data.store import Store
from tern.export.folder.job import write_folder
from tern.export.sources import open_encoded
from tern.index.items import Entries, Item
from tern.index.location import locate_index
from tern.index.queries import Query, SearchOptions
from tern.index.query_encoding import EncodedQuery, QueryPart
from tern.index.search import Searcher
from tern.index.tuning import exact_neighbours, recalls
from tern.models.encoding import Encoding
from tern.models.saving import load_model, model_identity
from tern.runtime.batching import batches_of

sys.path.append(str(Path(__file__).parents[1]))
from tests.postgres_server import PostgresServer

MODEL, QUERIES, BLOCK, ROUNDS = Path("siglip2"), 300, 4096, 9
KINDS = {"price": "number", "side": "number", "brand": "text", "added": "date"}
# `price` says nothing of a vector. `side` is its percentile along the direction in which the vectors differ most.
FILTERS = {
    "no filter": ("price", 100),
    "a random 50%": ("price", 50),
    "a random 20%": ("price", 20),
    "a random 1%": ("price", 1),
    "20% that lie together": ("side", 20),
    "1% that lie together": ("side", 1),
}


def export_blends(store: Path, out: Path, count: int) -> None:
    regions = F.normalize(torch.tensor(Store(store).features).float())
    vectors = random_blends(regions, count, torch.manual_seed(0))
    direction = torch.pca_lowrank(regions)[2][:, 0]
    sides = ((vectors @ direction).argsort().argsort() * 100 // count).tolist()
    items = []
    for row, side in enumerate(sides):
        fields = {"price": row % 100, "side": side, "brand": f"Brand {row % 37}", "added": f"2024-05-{row % 31 + 1:02}"}
        items.append(Item(f"{row:09}.jpg", f"{row:09}.jpg", fields=fields, sha256=f"{row:032x}"))
    batches = zip(batches_of(items, BLOCK), vectors.split(BLOCK), strict=True)
    identity = model_identity(MODEL, load_model(MODEL, torch.device("cpu")))
    record = ExportRecord(
        model=identity["path"],
        model_sha256=identity["sha256"],
        widths=[vectors.shape[1]],
        columns=choose_columns((item.fields for item in items), KINDS),
    )
    write_folder(out, record, (Entries(batch, Encoding(block)) for batch, block in batches))


def measure_recall(store: Path, folder: Path, url: str) -> None:
    """Against an exact search of the exported vectors. Times are from a query's vector to its hits."""
    if not (folder / "queries.npy").exists():
        captions = np.random.default_rng(0).permutation(Store(store).collection.captions)[:QUERIES]
        np.save(folder / "queries.npy", tern.load(MODEL).encode_texts(captions.tolist()).vectors.numpy())
    queries = np.load(folder / "queries.npy")
    tern.upload(folder / "export", url, "blends")
    batches = list(open_encoded(folder / "export").images)
    items = [item for batch in batches for item in batch.items]
    vectors = np.concatenate([batch.encoding.vectors.numpy() for batch in batches])
    row_of_id = {item.id: row for row, item in enumerate(items)}
    searcher = Searcher(locate_index(url, "blends"))

    table = []
    for name, (field, limit) in FILTERS.items():
        passing = np.flatnonzero([item.fields[field] < limit for item in items])
        options = SearchOptions(where=[(field, "<", limit)] if limit < 100 else ())

        def rows_found(vector: torch.Tensor, options: SearchOptions = options) -> list[int]:
            encoded = EncodedQuery([QueryPart("text", Encoding(vector))])
            return [row_of_id[hit.id] for hit in searcher.answer(Query(text="-"), options, encoded)]

        found, took = latencies(rows_found, torch.from_numpy(queries).split(1))
        exact = passing[exact_neighbours(vectors[passing], queries, 10)]
        table.append([name, f"{recalls(np.array(found), exact).mean():.3f}", f"{np.median(took):.0f}"])
    print_table(["the filter keeps", "recall@10", "median ms"], table)


def measure_upload(folder: Path, url: str) -> None:
    """Each loads the same rows into the same empty table, with its primary key. None builds another index."""

    def upload() -> None:
        with patch("tern.index.databases.postgres.writer.build_indexes"):
            tern.upload(folder / "export", url, "timed")

    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("DROP TABLE IF EXISTS timed")
        upload()
        with connection.cursor().copy("COPY timed TO STDOUT (FORMAT binary)") as copy:
            encoded_rows = memoryview(b"".join(bytes(block) for block in copy))
        ((count,),) = connection.execute("SELECT count(*) FROM timed")

        def plain_copy() -> None:
            with connection.cursor().copy("COPY timed FROM STDIN (FORMAT binary)") as copy:
                for block in batches_of(encoded_rows, 1 << 17):
                    copy.write(block)

        def seconds_of(load: Callable[[], None]) -> float:
            connection.execute("TRUNCATE timed; CHECKPOINT")
            start = time.perf_counter()
            load()
            took = time.perf_counter() - start
            assert connection.execute("SELECT count(*) FROM timed").fetchone() == (count,)
            return took

        loads = {"a plain binary COPY of ready bytes": plain_copy, "tern, from Parquet files": upload}
        rounds = [[seconds_of(load) for load in loads.values()] for _ in range(ROUNDS)]
        connection.execute("DROP TABLE timed, timed_tern")
    seconds = [median(column) for column in zip(*rounds, strict=True)]
    rows = [
        [name, f"{took:.1f}", f"{count / took:,.0f}", f"{seconds[0] / took:.0%}"]
        for name, took in zip(loads, seconds, strict=True)
    ]
    print_table([f"{count:,} rows", "seconds", "rows a second", "speed"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("measure", choices=["recall", "upload"])
    parser.add_argument("--images", type=int, default=200_000)
    arguments = parser.parse_args()
    store, folder = arguments.store.resolve(), arguments.folder.resolve()
    folder.mkdir(exist_ok=True)
    if not (folder / "export").exists():
        export_blends(store, folder / "export", arguments.images)
    with PostgresServer(folder / "server") as server:
        if arguments.measure == "recall":
            logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
            measure_recall(store, folder, server.url)
        else:
            measure_upload(folder, server.url)


if __name__ == "__main__":
    main()
