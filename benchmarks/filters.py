"""Filtered search of a million SYNTHETIC images, beside LanceDB.

Usage: python benchmarks/filters.py STORE FOLDER [--images 1000000]

An image blends three regions of a store made by the `siglip2` extractor, and the queries are its captions. Both
indexes hold the same vectors, and stay in FOLDER for the next run. Times are the processor's, and leave out
the query's encoding.
"""

import argparse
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
from lancedb.index import BTree, IvfPq
from measure import print_table
from synthetic import random_blends

import tern
from tern.data.collection import Collection
from tern.data.store import Store
from tern.index.items import Entries, Item
from tern.index.listing import Listing
from tern.index.manifest import ModelRecord
from tern.index.options import IndexOptions
from tern.index.queries import Query, SearchOptions
from tern.index.query_encoding import EncodedQuery, QueryPart
from tern.index.search import Searcher
from tern.index.sources.base import IndexSource
from tern.index.tuning import exact_neighbours, recalls
from tern.index.updating import update_from_source
from tern.models.encoding import Encoding
from tern.models.saving import load_model, model_identity
from tern.runtime.batching import batches_of

TUNING_QUERIES, QUERIES, BLOCK = 1000, 200, 10_000
FRACTIONS_MATCHED = (0.5, 0.01, 0.0001)
LANCE_SETTINGS = [(20, 2), (40, 4), (80, 8), (160, 16), (320, 32)]  # nprobes and refine_factor

Search = Callable[[int], tuple[float, list[int]]]  # from a query's number to the seconds and the rows


class Vectors(IndexSource):
    def __init__(self, images: np.ndarray, captions: np.ndarray, prices: np.ndarray) -> None:
        super().__init__(Collection(images=()), load_model(Path("siglip2"), torch.device("cpu")))
        self.field_kinds = {"price": "number"}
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
        images[rows] = random_blends(regions, len(rows), generator).half()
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
    for name, answers in results.items():
        found = np.array([[*rows, *[-1] * 10][:10] for _, rows in answers])
        figures[name] = recalls(found, truths[name][:count]).mean(), 1000 * np.median([took for took, _ in answers])
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=1_000_000)
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    folder.mkdir(exist_ok=True)
    if not (folder / "queries.npy").exists():
        make_vectors(Store(arguments.store), folder, arguments.images)
    file, queries = np.load(folder / "vectors.npz"), np.load(folder / "queries.npy")
    images = file["images"]
    prices = np.random.default_rng(0).permutation(len(images))
    if not (folder / "index" / "index.spare.json").exists():
        source = Vectors(images, file["captions"], prices)
        listing = Listing("embeddings", folder / "vectors.npz", IndexOptions())
        update_from_source(
            source, listing, folder / "index", ModelRecord(**model_identity(Path("siglip2"), source.model))
        )
    searcher, table = Searcher(folder / "index"), open_lance(folder, images, prices)
    torch.set_num_threads(1)
    faiss.omp_set_num_threads(1)

    def ours(limit: int | None, is_new: bool, number: int) -> list[int]:
        """A condition that is new has other bounds each time, and keeps the same rows."""
        offset = np.random.default_rng().random() if is_new else 0
        where = () if limit is None else [("price", "<", limit - offset)]
        query = Encoding(torch.from_numpy(queries[number][None]))
        hits = searcher.answer(
            Query(text="encoded"), SearchOptions(where=where), EncodedQuery([QueryPart("text", query)])
        )
        return [int(hit.id) for hit in hits]

    def lance(limit: int | None, probes: int, refinement: int, number: int) -> list[int]:
        query = table.search(queries[number]).distance_type("cosine").nprobes(probes).refine_factor(refinement)
        query = query if limit is None else query.where(f"price < {limit}", prefilter=True).maximum_nprobes(0)
        return query.select(["row", "_distance"]).limit(10).to_arrow()["row"].to_pylist()

    searches, truths = {}, {}
    for limit in (None, *(round(fraction * len(images)) for fraction in FRACTIONS_MATCHED)):
        matching = np.flatnonzero(prices < (limit or len(images)))
        truth = matching[exact_neighbours(images[matching], queries, 10)]
        for setting in LANCE_SETTINGS:  # the cheapest that reaches 0.95, or else the most thorough
            rival = timed(partial(lance, limit, *setting))
            recall, _ = in_turn({"": rival}, {"": truth}, 50)[""]
            if recall >= 0.95:
                break
        entrants = {"tern": timed(partial(ours, limit, False))}
        if limit:
            entrants["tern, a new filter"] = timed(partial(ours, limit, True))
        entrants["LanceDB, {} probes, refining {}".format(*setting)] = rival
        for name, search in entrants.items():
            label = f"{100 * len(matching) / len(images):g}% | {name}"
            searches[label] = search
            truths[label] = truth
    figures = in_turn(searches, truths, QUERIES)
    plain = figures["100% | tern"][1]
    rows = [[name, f"{recall:.3f}", f"{took:.2f}", f"{took / plain:.2f}"] for name, (recall, took) in figures.items()]
    print_table(["kept", "search", "recall@10", "median ms", "of tern's unfiltered"], rows)


if __name__ == "__main__":
    main()
