"""How well a shop's products are found by photos, by words, and by both.

Usage: python benchmarks/keywords.py FASHION FOLDER --split val|test [--sweep]

FASHION holds products.csv and images/. The split's index and the queries' vectors stay in FOLDER for the next run. The
title is the only text field, and the attributes say what is right. --sweep tries other blends, on val alone.
"""

import argparse
import csv
import itertools
import re
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path

import ir_measures
import numpy as np
import torch
from fashion_queries import Product, QuerySet, query_sets
from measure import print_table

import tern
from tern.index import blending
from tern.index.queries import Hit, Query, SearchOptions
from tern.index.query_encoding import EncodedQuery, QueryPart
from tern.index.search import Searcher
from tern.models.encoding import Encoding
from tern.runtime.batching import batches_of

WEIGHTS, EXPONENTS = (4, 8, 16, 32), (1, 2, 3, 4)
MEASURES = {
    "titles": ir_measures.P @ 1,
    "model numbers": ir_measures.P @ 1,
    "attributes": ir_measures.nDCG @ 10,
    "German": ir_measures.nDCG @ 10,
}

Search = Callable[[str], list[str]]  # from a text to the ids of its ten best images


def read_split(fashion: Path, split: str) -> list[Product]:
    with (fashion / "products.csv").open(newline="", encoding="utf-8") as stream:
        return [product for product in csv.DictReader(stream) if product["split"] == split]


def open_index(fashion: Path, folder: Path, split: str) -> Searcher:
    folder.mkdir(exist_ok=True)
    table = folder / f"{split}.csv"
    with table.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, ["image", "title"], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(read_split(fashion, split))
    tern.Index.build(table, folder / split, images=fashion / "images", text_fields=["title"])
    return Searcher(folder / split)


def text_vectors(searcher: Searcher, texts: Sequence[str], folder: Path) -> dict[str, np.ndarray]:
    """Each text is encoded once, and then read from a file."""
    file = folder / "queries.npz"
    vectors = {}
    if file.exists():
        saved = np.load(file)
        vectors = dict(zip(saved["texts"].tolist(), saved["vectors"], strict=True))
    for batch in batches_of(sorted(set(texts) - vectors.keys()), 64):
        vectors.update(zip(batch, searcher.encode([Query(text=text) for text in batch]).vectors.numpy(), strict=True))
        np.savez(file, texts=list(vectors), vectors=list(vectors.values()))
    return vectors


def answer(searcher: Searcher, text: str, vector: np.ndarray, options: SearchOptions) -> list[Hit]:
    """A search without its encoding."""
    encoded = EncodedQuery([QueryPart("text", Encoding(torch.from_numpy(vector[None])))])
    return searcher.answer(Query(text=text), options, encoded)


def bm25_search(products: Sequence[Product]) -> Search:
    """The rival: SQLite's FTS5, with Porter's stemmer."""
    database = sqlite3.connect(":memory:")
    database.execute("CREATE VIRTUAL TABLE products USING fts5(image UNINDEXED, title, tokenize='porter unicode61')")
    database.executemany("INSERT INTO products VALUES (:image, :title)", products)

    def search(text: str) -> list[str]:
        any_word = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", text) if word != "for")
        rows = database.execute("SELECT image FROM products WHERE title MATCH ? ORDER BY rank LIMIT 10", [any_word])
        return [image for (image,) in rows]

    return search


def measure(search: Search, name: str, queries: QuerySet) -> np.ndarray:
    """[queries]: the set's measure for each query. One that finds nothing gets 0."""
    right = {text: dict.fromkeys(images, 1) for text, images in queries.items()}
    found = {text: {image: -float(rank) for rank, image in enumerate(search(text))} for text in queries}
    values = {metric.query_id: metric.value for metric in ir_measures.iter_calc([MEASURES[name]], right, found)}
    return np.array([values.get(text, 0.0) for text in queries])


def difference(ours: np.ndarray, theirs: np.ndarray) -> str:
    """The mean difference, with its 95% interval from a paired bootstrap over the queries."""
    samples = np.random.default_rng(0).choice(ours - theirs, (10_000, len(ours))).mean(1)
    low, high = np.percentile(samples, [2.5, 97.5])
    return f"{np.mean(ours - theirs):+.3f} ({low:+.3f} to {high:+.3f})"


def fashion_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("fashion", type=Path)
    parser.add_argument("folder", type=Path)
    return parser


def main() -> None:
    parser = fashion_parser(__doc__)
    parser.add_argument("--split", choices=["val", "test"], required=True)
    parser.add_argument("--sweep", action="store_true")
    arguments = parser.parse_args()
    if arguments.sweep and arguments.split != "val":
        parser.error("the blend is chosen on val")
    products = read_split(arguments.fashion, arguments.split)
    sets = query_sets(products)
    searcher = open_index(arguments.fashion, arguments.folder, arguments.split)
    vectors = text_vectors(searcher, [text for queries in sets.values() for text in queries], arguments.folder)

    def tern_search(match: str) -> Search:
        return lambda text: [hit.id for hit in answer(searcher, text, vectors[text], SearchOptions(match=match))]

    def measure_all(search: Search) -> list[np.ndarray]:
        return [measure(search, name, queries) for name, queries in sets.items()]

    def means(results: list[np.ndarray]) -> list[str]:
        return [f"{values.mean():.3f}" for values in results]

    headings = [f"{len(queries)} {name}, {MEASURES[name]}" for name, queries in sets.items()]
    results = {match: measure_all(tern_search(match)) for match in ("photos", "words", "both")}
    results["FTS5's BM25"] = measure_all(bm25_search(products))
    rows = [[name, *means(values)] for name, values in results.items()]
    for rival in ("photos", "words"):
        rows.append([f"both less {rival}", *map(difference, results["both"], results[rival])])
    print_table([arguments.split, *headings], rows)

    if arguments.sweep:
        rows = []
        for weight, exponent in itertools.product(WEIGHTS, EXPONENTS):
            blending.WORDS_WEIGHT = weight
            blending.WORDS_EXPONENT = exponent
            rows.append([str(weight), str(exponent), *means(measure_all(tern_search("both")))])
        print_table(["weight", "exponent", *headings], rows)


if __name__ == "__main__":
    main()
