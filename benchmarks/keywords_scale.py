"""The time of a blended query among a million SYNTHETIC products, beside that of one by photos alone.

Usage: python benchmarks/keywords_scale.py FASHION FOLDER [--products 1000000]

FASHION and FOLDER are those of keywords.py. A product's vector blends three photos of the val split. Its title is that
of the first, with a made-up series and a model number of its own. Times are the processor's, on one thread, and leave
out the query's encoding. The index stays in FOLDER for the next run.
"""

import string
import time
from collections.abc import Iterator, Sequence

import faiss
import numpy as np
import torch
import torch.nn.functional as F
from fashion_queries import query_sets
from keywords import answer, fashion_parser, open_index, read_split, text_vectors
from measure import print_table

from tern.data.collection import Collection
from tern.index.items import Entries, Item
from tern.index.listing import Listing
from tern.index.options import IndexOptions
from tern.index.queries import SearchOptions
from tern.index.search import Searcher
from tern.index.sources.base import IndexSource
from tern.index.updating import update_from_source
from tern.models.encoding import Encoding
from tern.runtime.batching import batches_of

BLEND, SERIES, BLOCK, QUERIES, ROUNDS = (0.6, 0.25, 0.15), 20_000, 10_000, 100, 3


class Products(IndexSource):
    """Synthetic products, with the vectors of real queries as captions to tune the shortlist by."""

    def __init__(self, real: Searcher, count: int, tuning_vectors: np.ndarray) -> None:
        super().__init__(Collection(images=()), real.model)
        originals = list(real.snapshot.images)
        self.real_vectors = real.snapshot.images.encoding([item.id for item in originals]).vectors
        self.tuning_vectors = torch.from_numpy(tuning_vectors)
        random = np.random.default_rng(0)
        self.parents = random.integers(len(originals), size=(count, len(BLEND)))
        names = ["".join(letters) for letters in random.choice(list(string.ascii_lowercase), (SERIES, 7))]
        series = (SERIES ** random.random(count)).astype(int)  # about Zipf's law
        prices = random.permutation(count) * 100 / count
        self.field_kinds = {"title": "text", "price": "number"}
        self.image_items = []
        for row in range(count):
            title = f"{originals[self.parents[row, 0]].fields['title']} {names[series[row]]} MX{row:07}"
            self.image_items.append(Item(str(row), fields={"title": title, "price": float(prices[row])}))
        self.caption_items = [Item(str(row)) for row in range(len(tuning_vectors))]

    def images(self, positions: Sequence[int]) -> Iterator[Entries]:
        for rows in batches_of(positions, BLOCK):
            parents = torch.from_numpy(self.parents[rows])
            weights = torch.tensor(BLEND).expand_as(parents)
            vectors = F.embedding_bag(parents, self.real_vectors, mode="sum", per_sample_weights=weights)
            yield Entries([self.image_items[row] for row in rows], Encoding(F.normalize(vectors)))

    def captions(self, positions: Sequence[int]) -> Iterator[Entries]:
        yield Entries([self.caption_items[row] for row in positions], Encoding(self.tuning_vectors[positions]))


def with_typo(text: str) -> str:
    """Swap two letters of the longest word."""
    word = max(text.split(), key=len)
    return text.replace(word, word[0] + word[2] + word[1] + word[3:])


def milliseconds(searcher: Searcher, queries: Sequence[tuple[str, np.ndarray]], where: Sequence[str]) -> list[float]:
    """The median by photos and by both. They take turns, a round of all queries each."""
    took: dict[str, list[float]] = {"photos": [], "both": []}
    for _ in range(ROUNDS):
        for match, times in took.items():
            options = SearchOptions(match=match, where=where)
            for text, vector in queries:
                start = time.process_time()
                answer(searcher, text, vector, options)
                times.append(1000 * (time.process_time() - start))
    return [float(np.median(times)) for times in took.values()]


def main() -> None:
    parser = fashion_parser(__doc__)
    parser.add_argument("--products", type=int, default=1_000_000)
    arguments = parser.parse_args()
    real = open_index(arguments.fashion, arguments.folder, "val")
    sets = query_sets(read_split(arguments.fashion, "val"))
    texts = [text for queries in sets.values() for text in queries]
    vectors = text_vectors(real, texts, arguments.folder)
    out = arguments.folder / f"synthetic-{arguments.products}"
    if not (out / "index.spare.json").exists():
        source = Products(real, arguments.products, np.stack([vectors[text] for text in texts]))
        listing = Listing("embeddings", arguments.folder / "queries.npz", IndexOptions(text_fields=["title"]))
        update_from_source(source, listing, out, real.snapshot.manifest.model)
        del source
    searcher = Searcher(out, earlier=real.snapshot)
    torch.set_num_threads(1)
    faiss.omp_set_num_threads(1)

    # A synthetic title, or its model number, is searched with the vector of the real title that it was made from.
    sampled = searcher.snapshot.images.items([str(row) for row in range(QUERIES)])
    titles = [(item.fields["title"], vectors[item.fields["title"].rsplit(" ", 2)[0]]) for item in sampled]
    attributes = [(text, vectors[text]) for text in sets["attributes"]]
    cases = {
        "attributes": (attributes, []),
        "attributes, with a typo": ([(with_typo(text), vector) for text, vector in attributes], []),
        "German": ([(text, vectors[text]) for text in sets["German"]], []),
        "model numbers": ([(title.split()[-1], vector) for title, vector in titles], []),
        "whole titles": (titles, []),
        "attributes, in 50% of the products": (attributes, ["price<50"]),
        "attributes, in 1% of the products": (attributes, ["price<1"]),
    }
    images = searcher.snapshot.manifest.images
    start = time.process_time()
    answer(searcher, *attributes[0], SearchOptions(match="words"))
    first_seconds = time.process_time() - start
    rows = []
    for name, (queries, where) in cases.items():
        photos, both = milliseconds(searcher, queries, where)
        rows.append([name, f"{photos:.1f}", f"{both:.1f}", f"{both / photos:.2f}"])
    print_table(["queries", "photos, ms", "both, ms", "ratio"], rows)

    firsts = [answer(searcher, title, vector, SearchOptions())[0].fields["title"] == title for title, vector in titles]
    print(f"{images.factory} {images.parameters}, recall@10 {images.recall or 1:.3f}.")
    print(f"{sum(firsts)} of {len(firsts)} titles find their product first.")
    megabytes = images.segments[0].sizes["keywords.zip"] / 2**20
    print(f"The keywords take {megabytes:.0f} MB, and the first search of them {first_seconds:.2f} s.")


if __name__ == "__main__":
    main()
