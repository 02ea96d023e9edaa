"""Filtered search of a million SYNTHETIC images, beside the last release's unfiltered search and LanceDB.

Usage: python benchmarks/filters.py STORE FOLDER [--images 1000000]

An image blends three regions of a store made by the `siglip2` extractor, and the queries are its captions. All three
indexes hold the same vectors, and stay in FOLDER for the next run. Times are the processor's, and leave out
the query's encoding.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import faiss
import lancedb
import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from against_release import importing_from, unpack
from lancedb.index import BTree, IvfPq
from measure import print_table, run_tern

import tern
from tern.data.collection import Collection
from tern.data.store import Store
from tern.index.build import write_source
from tern.index.gallery import Entries, Item
from tern.index.listing import IndexOptions, Listing
from tern.index.queries import Request
from tern.index.ranking import Part
from tern.index.search import Searcher
from tern.index.sources import Source
from tern.index.tuning import exact_neighbours, recalls
from tern.models.encoding import Encoding
from tern.models.saving import load_model, model_identity
from tern.runtime.batching import batches_of

BLEND, TUNING_QUERIES, QUERIES, BLOCK = (0.6, 0.25, 0.15), 1000, 200, 10_000
SHARES = (0.5, 0.01, 0.0001)
LANCE_SETTINGS = [(20, 2), (40, 4), (80, 8), (160, 16), (320, 32)]  # nprobes and refine_factor
RELEASE_SEARCH = """
import sys, time, pathlib, numpy, torch
from tern.index.search import Encoding, Searcher
searcher, queries = Searcher(pathlib.Path(sys.argv[1])), torch.from_numpy(numpy.load(sys.argv[2]))
for line in sys.stdin:
    start = time.process_time()
    (hits,) = searcher.nearest(Encoding(queries[int(line)][None]), 10, by_text=True)
    print(time.process_time() - start, *(hit.id for hit in hits), flush=True)
"""

Search = Callable[[int], tuple[float, list[int]]]  # from a query's number to the seconds and the rows


class Vectors(Source):
    kinds = {"price": "number"}  # noqa: RUF012

    def __init__(self, images: np.ndarray, captions: np.ndarray, prices: np.ndarray) -> None:
        self.model, self.collection = load_model(Path("siglip2"), torch.device("cpu")), Collection(images=())
        self.image_items = [Item(str(row), fields={"price": price}) for row, price in enumerate(prices.tolist())]
        self.caption_items = [Item(str(row)) for row in range(len(captions))]
        self.images = partial(self._entries, self.image_items, images)
        self.captions = partial(self._entries, self.caption_items, captions)

    def _entries(self, items: list[Item], vectors: np.ndarray, places: Sequence[int]) -> Iterator[Entries]:
        for rows in batches_of(places, BLOCK):
            yield Entries([items[row] for row in rows], Encoding(torch.from_numpy(vectors[rows]).float()))


def make_vectors(store: Store, folder: Path, count: int) -> None:
    texts = np.random.default_rng(0).permutation(store.collection.captions)[: TUNING_QUERIES + QUERIES].tolist()
    vectors = tern.load("siglip2").encode_texts(texts).vectors.numpy()
    regions, generator = F.normalize(torch.from_numpy(store.features.astype(np.float32))), torch.manual_seed(0)
    images = np.empty((count, regions.shape[1]), np.float16)
    for rows in batches_of(np.arange(count), BLOCK):
        parents = torch.randint(len(regions), (len(rows), len(BLEND)), generator=generator)
        weights = torch.tensor(BLEND).expand_as(parents)
        images[rows] = F.normalize(F.embedding_bag(parents, regions, mode="sum", per_sample_weights=weights)).half()
    np.savez(folder / "vectors.npz", images=images, captions=vectors[QUERIES:], image_ids=np.arange(count).astype(str))
    np.save(folder / "queries.npy", vectors[:QUERIES])


def open_lance(folder: Path, images: np.ndarray, prices: np.ndarray) -> "lancedb.table.Table":
    database = lancedb.connect(folder / "lance")
    if not (folder / "lance.done").exists():
        vectors = pa.FixedSizeListArray.from_arrays(images.ravel().astype(np.float32), images.shape[1])
        rows = pa.table({"row": np.arange(len(images)), "price": prices, "vector": vectors})
        table = database.create_table("images", rows, mode="overwrite")
        table.create_index("vector", config=IvfPq(distance_type="cosine"))
        table.create_index("price", config=BTree())
        (folder / "lance.done").touch()
    return database.open_table("images")


def timed(search: Callable[[int], list[int]]) -> Search:
    def run(number: int) -> tuple[float, list[int]]:
        start, rows = time.process_time(), search(number)
        return time.process_time() - start, rows

    return run


def in_turn(searches: dict[str, Search], truths: dict[str, np.ndarray], count: int) -> dict[str, tuple[float, float]]:
    """Each one's recall@10 and median milliseconds. They take turns, ten queries at a time."""
    results: dict[str, list[tuple[float, list[int]]]] = {name: [] for name in searches}
    for numbers in batches_of(range(count), 10):
        for name, search in searches.items():
            search(QUERIES - 1 - numbers[0])
            results[name] += map(search, numbers)
    figures = {}
    for name, own in results.items():
        found = np.array([[*rows, *[-1] * 10][:10] for _, rows in own])
        figures[name] = recalls(found, truths[name][:count]).mean(), 1000 * np.median([took for took, _ in own])
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=1_000_000)
    parser.add_argument("--release", default="ab59281")
    arguments = parser.parse_args()
    (folder := arguments.folder.resolve()).mkdir(exist_ok=True)
    if not (folder / "queries.npy").exists():
        make_vectors(Store(arguments.store), folder, arguments.images)
    file, queries = np.load(folder / "vectors.npz"), np.load(folder / "queries.npy")
    images, release = file["images"], importing_from(unpack(arguments.release, folder / "release"))
    prices = np.random.default_rng(0).permutation(len(images))
    if not (folder / "index" / "index.spare.json").exists():
        source = Vectors(images, file["captions"], prices)
        listing = Listing("embeddings", folder / "vectors.npz", IndexOptions())
        write_source(source, listing, folder / "index", model_identity(Path("siglip2"), source.model))
    if not (folder / "released").exists():
        run_tern("index", folder / "vectors.npz", "--model", "siglip2", "--out", folder / "released", **release)
    searcher, table = Searcher(folder / "index"), open_lance(folder, images, prices)
    torch.set_num_threads(1)
    faiss.omp_set_num_threads(1)

    def ours(limit: int | None, is_new: bool, number: int) -> list[int]:
        """A condition that is new has other bounds each time, and keeps the same rows."""
        where = () if limit is None else [("price", "<", limit - is_new * np.random.default_rng().random())]
        query = Encoding(torch.from_numpy(queries[number][None]))
        return [int(hit.id) for hit in searcher.answer([Part("text", query)], Request(where=where))]

    def lance(limit: int | None, probes: int, refinement: int, number: int) -> list[int]:
        query = table.search(queries[number]).distance_type("cosine").nprobes(probes).refine_factor(refinement)
        query = query if limit is None else query.where(f"price < {limit}", prefilter=True).maximum_nprobes(0)
        return query.select(["row", "_distance"]).limit(10).to_arrow()["row"].to_pylist()

    command = [sys.executable, "-c", RELEASE_SEARCH, folder / "released", folder / "queries.npy"]
    environment = os.environ | release | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as old:

        def released(number: int) -> tuple[float, list[int]]:
            print(number, file=old.stdin, flush=True)
            seconds, *rows = old.stdout.readline().split()
            return float(seconds), list(map(int, rows))

        searches, truths = {}, {}
        for limit in (None, *(round(share * len(images)) for share in SHARES)):
            kept = np.flatnonzero(prices < (limit or len(images)))
            truth, label = kept[exact_neighbours(images[kept], queries, 10)], f"{100 * len(kept) / len(images):g}%"
            for setting in LANCE_SETTINGS:  # the cheapest that reaches 0.95, or else the most thorough
                rival = timed(partial(lance, limit, *setting))
                if in_turn({"": rival}, {"": truth}, 50)[""][0] >= 0.95:
                    break
            own = {"tern": timed(partial(ours, limit, False))}
            own |= {"tern, a new filter": timed(partial(ours, limit, True))} if limit else {arguments.release: released}
            own["LanceDB, {} probes, refining {}".format(*setting)] = rival
            searches |= {f"{label} | {name}": search for name, search in own.items()}
            truths |= {f"{label} | {name}": truth for name in own}
        figures = in_turn(searches, truths, QUERIES)
    plain = figures["100% | tern"][1]
    rows = [[name, f"{recall:.3f}", f"{took:.2f}", f"{took / plain:.2f}"] for name, (recall, took) in figures.items()]
    print_table(["kept", "search", "recall@10", "median ms", "of tern's unfiltered"], rows)


if __name__ == "__main__":
    main()
