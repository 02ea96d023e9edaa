"""Building and searching an index of very many SYNTHETIC images.

Usage: python benchmarks/scale.py STORE RUN [--images 100000 1000000]

A synthetic image blends the encoded regions of three real ones; the queries are real test captions.
No image is encoded during the build, so its time is that of making, writing and indexing the vectors.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from measure import in_fresh_process, latencies, print_table, resident_megabytes

from tern.data.ragged import Ragged
from tern.data.store import Store
from tern.index.items import Entries, Item
from tern.index.listing import Listing
from tern.index.manifest import ModelRecord
from tern.index.options import IndexOptions
from tern.index.queries import Query, SearchOptions
from tern.index.query_encoding import EncodedQuery, QueryPart
from tern.index.search import Searcher
from tern.index.sources.store import StoreIndexSource
from tern.index.tuning import recalls
from tern.index.updating import update_from_source
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.models.inference import encode_collection
from tern.models.saving import load_model, model_identity
from tern.runtime.batching import batches_of

QUERIES, CHECKED_QUERIES, EXHAUSTIVE_QUERIES, MOST_EXHAUSTIVE_IMAGES = 500, 20, 10, 100_000
BLEND, REAL_IMAGES = (0.6, 0.25, 0.15), 2000


class Blends(StoreIndexSource):
    """Synthetic images, with the validation captions to tune by."""

    def __init__(self, store: Store, model: DualEncoder, count: int) -> None:
        super().__init__(store, store.collection.split("val").first_captions(1), model)
        self.reranker_origins = {}  # blends have no graphs, even if the store has
        self.real = Encoding.cat(list(encode_collection(model, store, store.collection.head(REAL_IMAGES))))
        self.image_items = [Item(str(number)) for number in range(count)]

    def images(self, places: Sequence[int]) -> Iterator[Entries]:
        generator, regions = torch.Generator().manual_seed(0), self.real.tokens.padded()
        for numbers in batches_of(places, 100):
            parents = torch.randint(len(self.real), (len(numbers), len(BLEND)), generator=generator)
            weights = torch.tensor(BLEND).expand_as(parents)
            vectors, blended = (
                F.embedding_bag(parents, real.flatten(1), mode="sum", per_sample_weights=weights)
                for real in (self.real.vectors, regions)
            )
            tokens = Ragged(F.normalize(blended.view(-1, regions.shape[2])), np.full(len(numbers), regions.shape[1]))
            yield Entries(
                [self.image_items[number] for number in numbers],
                self.model.for_search(Encoding(F.normalize(vectors), tokens)),
            )


def build(store: Path, run: Path, out: Path, count: int) -> dict[str, str]:
    model = load_model(run, torch.device("cpu"))
    source, start = Blends(Store(store), model, count), time.perf_counter()
    manifest = update_from_source(
        source, Listing("store", store, IndexOptions()), out, ModelRecord(**model_identity(run, model))
    )
    return {
        "structure": f"{manifest.images.factory} {manifest.images.parameters or ''}",
        "build, seconds": f"{time.perf_counter() - start:.0f}",
        "build, peak MB": f"{resident_megabytes('VmHWM'):,.0f}",
        "disk, MB": f"{sum(file.stat().st_size for file in out.rglob('*')) / 2**20:,.0f}",
        "shortlist's recall@100": f"{manifest.images.recall or 1:.3f}",
    }


@torch.no_grad()
def search(store: Path, index: Path) -> dict[str, str]:
    texts = Store(store).collection.split("test").first_captions(1).captions[:QUERIES]
    before, start = resident_megabytes("VmRSS"), time.perf_counter()
    searcher = Searcher(index)
    figures = {
        "open, seconds": f"{time.perf_counter() - start:.2f}",
        "open, MB with the model": f"{resident_megabytes('VmRSS') - before:,.0f}",
    }
    queries, encoding = latencies(lambda text: searcher.encode([Query(text=text)]), texts)

    def answer(encoding: Encoding) -> list:
        return searcher.answer(Query(text="encoded"), SearchOptions(), EncodedQuery([QueryPart("text", encoding)]))

    results, searching = latencies(answer, queries)
    for name, took in (("query encoding", encoding), ("search", searching)):
        figures[f"{name}, p50 and p99 ms"] = "{:.1f}, {:.1f}".format(*np.percentile(took, [50, 99]))

    gallery = searcher.snapshot.images.segments.segments[0].files
    checked = Encoding.cat(queries[:CHECKED_QUERIES])
    scores = []
    for rows in batches_of(np.arange(len(gallery)), 500):
        scores.append(searcher.model.scorer.score(checked, gallery.encoding(rows)))
        gallery.release_pages()
    best = torch.cat(scores, dim=1).topk(10).indices.numpy()
    found = np.array([[int(hit.id) for hit in hits] for hits in results[:CHECKED_QUERIES]])
    figures["recall of the exhaustive top 10"] = f"{recalls(found, best).mean():.3f}"
    if len(gallery) <= MOST_EXHAUSTIVE_IMAGES:
        whole = gallery.encoding(np.arange(len(gallery)))  # the rival gets fp32 vectors in memory
        _, slow = latencies(
            lambda query: searcher.model.scorer.score(query, whole).topk(10), queries[:EXHAUSTIVE_QUERIES]
        )
        figures["exhaustive scoring, p50 ms"] = f"{np.median(slow):.0f} ({np.median(slow) / np.median(searching):.0f}x)"
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--images", type=int, nargs="+", default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    columns = []
    for count in arguments.images:
        with tempfile.TemporaryDirectory() as scratch:
            built = in_fresh_process(build, arguments.store, arguments.run, Path(scratch), count)
            columns.append(built | in_fresh_process(search, arguments.store, Path(scratch)))
    rows = [[name, *(column.get(name, "") for column in columns)] for name in columns[0]]
    print_table(["synthetic images", *(f"{count:,}" for count in arguments.images)], rows)


if __name__ == "__main__":
    main()
