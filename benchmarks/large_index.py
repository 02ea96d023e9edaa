"""Building and searching a local index of ten million SYNTHETIC vectors of width 256, with default settings.

Usage: python benchmarks/large_index.py STORE FOLDER [--images 10000000]

An image blends three regions of a store made by the `siglip2` extractor, and has a price. The queries are the store's
captions: 1,000 are indexed, so that the index tunes itself by them, and 1,000 others are searched. All are cut to their
first 256 dimensions. The queries, the index and the exact answers stay in FOLDER, so a second run only searches.
"""

import argparse
import json
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from measure import in_fresh_process, latencies, print_table, resident_megabytes
from synthetic import random_blends

import tern
from tern.data.collection import Collection
from tern.data.store import Store
from tern.index.format import file_sizes, segment_folder
from tern.index.items import Entries, Item, PackedItems
from tern.index.listing import Listing
from tern.index.manifest import ModelRecord, read_manifest
from tern.index.options import IndexOptions
from tern.index.queries import Query, SearchOptions
from tern.index.query_encoding import EncodedQuery, QueryPart
from tern.index.search import Searcher
from tern.index.sources.base import IndexSource
from tern.index.tuning import exact_neighbours, recalls
from tern.index.updating import update_from_source
from tern.io.arrays import map_array
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.models.saving import load_model, model_identity
from tern.runtime.batching import batches_of

MODEL, WIDTH = Path("siglip2"), 256
TUNING_QUERIES, QUERIES, BLOCK, EXACT_PART = 1000, 1000, 4096, 500_000
PRICES = 100  # an image's price is its row modulo this, which says nothing of its vector
PRICE_LIMITS = {"no filter": PRICES, "a filter that keeps 50%": 50, "a filter that keeps 1%": 1}


class Blends(IndexSource):
    """Makes its vectors as they are read, so that they take no memory."""

    def __init__(self, model: DualEncoder, regions: np.ndarray, captions_file: Path, count: int) -> None:
        super().__init__(Collection(images=()), model)
        self._regions = shortened(regions)
        self._captions_file = captions_file
        self.field_kinds = {"price": "number"}
        self.image_items = PackedItems(
            Item(f"photo-{row}", stamp=f"{row:016x}", fields={"price": row % PRICES}) for row in range(count)
        )
        self.caption_items = [Item(f"caption-{row}") for row in range(TUNING_QUERIES)]

    def images(self, positions: Sequence[int]) -> Iterator[Entries]:
        for rows in batches_of(positions, BLOCK):
            vectors = random_blends(self._regions, len(rows), torch.Generator().manual_seed(rows[0]))
            yield Entries([self.image_items[row] for row in rows], Encoding(vectors))

    def captions(self, positions: Sequence[int]) -> Iterator[Entries]:
        vectors = shortened(np.load(self._captions_file)[QUERIES:])
        for rows in batches_of(list(positions), BLOCK):
            yield Entries([self.caption_items[row] for row in rows], Encoding(vectors[rows]))


def shortened(vectors: np.ndarray) -> torch.Tensor:
    """[vectors, WIDTH], as `--dimensions` cuts them."""
    return F.normalize(torch.tensor(vectors[:, :WIDTH]).float())


def encode_captions(store: Path, folder: Path) -> None:
    captions = np.random.default_rng(0).permutation(Store(store).collection.captions)[: QUERIES + TUNING_QUERIES]
    np.save(folder / "captions.npy", tern.load(MODEL).encode_texts(captions.tolist()).vectors.numpy())


def build(store: Path, folder: Path, count: int) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    model = load_model(MODEL, torch.device("cpu"), dimensions=WIDTH)
    start = time.process_time()
    source = Blends(model, Store(store).features, folder / "captions.npy", count)
    listing = Listing("store", store, IndexOptions())
    manifest = update_from_source(source, listing, folder / "index", ModelRecord(**model_identity(MODEL, model)))
    figures = {
        "structure": f"{manifest.images.factory} {manifest.images.parameters}",
        "the recall@10 that the build reports": f"{manifest.images.recall:.3f}",
        "build, core-minutes": f"{(time.process_time() - start) / 60:.1f}",
        "build, peak MB": f"{resident_megabytes('VmHWM'):,.0f}",
        "disk, MB": f"{sum(file_sizes(images_folder(folder)).values()) / 2**20:,.0f}",
    }
    (folder / "build.json").write_text(json.dumps(figures))


def images_folder(folder: Path) -> Path:
    (segment,) = read_manifest(folder / "index").images.segments
    return segment_folder(folder / "index", "images", segment.generation)


def find_exact_answers(folder: Path) -> None:
    """Saves the rows of each query's true top ten, [filters, queries, 10]."""
    vectors = map_array(images_folder(folder) / "vectors.npy")
    queries = shortened(np.load(folder / "captions.npy")[:QUERIES]).numpy()
    answers = []
    for limit in PRICE_LIMITS.values():
        passing = np.flatnonzero(np.arange(len(vectors)) % PRICES < limit)
        # The best of each part, so that the passing vectors are never all in memory.
        parts = batches_of(passing, EXACT_PART)
        rows = np.hstack([part[exact_neighbours(vectors[part], queries, min(10, len(part)))] for part in parts])
        scores = np.einsum("qrw,qw->qr", vectors[rows].astype(np.float32), queries)
        answers.append(np.take_along_axis(rows, np.argsort(-scores, axis=1)[:, :10], axis=1))
    np.save(folder / "exact.npy", answers)


@torch.no_grad()
def search(folder: Path) -> dict[str, str]:
    """Times are those of whole searches on one thread, from a query's vector to its hits with their fields."""
    torch.set_num_threads(1)
    queries = shortened(np.load(folder / "captions.npy")[:QUERIES]).split(1)
    before, start = resident_megabytes("RssAnon"), time.perf_counter()
    searcher = Searcher(folder / "index")
    figures = {"open, seconds": f"{time.perf_counter() - start:.2f}"}
    for file in images_folder(folder).iterdir():
        read_into_page_cache(file)

    for (name, limit), exact in zip(PRICE_LIMITS.items(), np.load(folder / "exact.npy"), strict=True):
        options = SearchOptions(where=[("price", "<", limit)] if limit < PRICES else ())

        def rows_found(vector: torch.Tensor, options: SearchOptions = options) -> list[int]:
            encoded = EncodedQuery([QueryPart("text", Encoding(vector))])
            return [int(hit.id.removeprefix("photo-")) for hit in searcher.answer(Query(text="-"), options, encoded)]

        start = time.process_time()
        found, took = latencies(rows_found, queries)
        figures[f"{name}: recall@10"] = f"{recalls(np.array(found), exact).mean():.3f}"
        figures[f"{name}: p50, p99 ms"] = "{:.1f}, {:.1f}".format(*np.percentile(took, [50, 99]))
        figures[f"{name}: mean core-ms"] = f"{1000 * (time.process_time() - start) / (len(queries) + 1):.1f}"
    figures["searching, MB apart from mapped files"] = f"{resident_megabytes('RssAnon') - before:,.0f}"

    vectors = map_array(images_folder(folder) / "vectors.npy")
    start = time.process_time()
    for block in batches_of(vectors, BLOCK):
        (torch.tensor(block).float() @ queries[0][0]).max()
    figures["an exact scan, core-ms"] = f"{1000 * (time.process_time() - start):,.0f}"
    return figures


def read_into_page_cache(file: Path) -> None:
    """As in a server that has been running for a while."""
    with file.open("rb") as stream:
        while stream.read(1 << 22):
            pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=10_000_000)
    arguments = parser.parse_args()
    store, folder = arguments.store.resolve(), arguments.folder.resolve()
    folder.mkdir(exist_ok=True)
    if not (folder / "captions.npy").exists():
        in_fresh_process(encode_captions, store, folder)
    if not (folder / "build.json").exists():
        in_fresh_process(build, store, folder, arguments.images)
    if not (folder / "exact.npy").exists():
        find_exact_answers(folder)
    figures = json.loads((folder / "build.json").read_text()) | search(folder)
    count = read_manifest(folder / "index").images.count
    print_table(["synthetic vectors", f"{count:,}"], [list(row) for row in figures.items()])


if __name__ == "__main__":
    main()
