"""A search that reranks 100 candidates by phrases, beside a plain one. Both include parsing and encoding the text.

Usage: python benchmarks/phrases_speed.py INDEX CAPTIONS [--queries 50]

INDEX is made by `tern index --regions`, from at least 100 photos. The queries are those of the file CAPTIONS that have
as many phrases as are ever matched. No text or phrase comes twice, so no cache hides a cost.
"""

import argparse
import sys
from pathlib import Path

from measure import print_table, race

from tern import Index
from tern.data.captions import read_captions
from tern.language.phrases import parse_texts
from tern.language.spacy_model import load_parser
from tern.rerank.base import RERANK_DEPTH
from tern.rerank.text.phrase_matching import MOST_PHRASES, choose_phrases

CAPTIONS_PER_QUERY = 5  # so many are parsed, to find enough with new phrases


def costliest_captions(captions: list[str]) -> list[str]:
    """Those with the most phrases that are matched, none of which an earlier one has."""
    chosen = []
    seen: set[str] = set()
    for caption, parsed in zip(captions, parse_texts(captions, load_parser()), strict=True):
        phrases = {phrase.text for phrase in choose_phrases(parsed.phrases)}
        if len(phrases) == MOST_PHRASES and not phrases & seen:
            chosen.append(caption)
            seen |= phrases
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("index", type=Path)
    parser.add_argument("captions", type=Path)
    parser.add_argument("--queries", type=int, default=50)
    arguments = parser.parse_args()
    needed = 2 * (arguments.queries + 1)  # each kind of search has its own, and the first is not timed
    captions = costliest_captions(read_captions(arguments.captions).captions[: CAPTIONS_PER_QUERY * needed])
    index = Index.open(arguments.index)
    if len(index) < RERANK_DEPTH or len(captions) < needed:
        sys.exit(f"This needs {RERANK_DEPTH} photos, and {needed} captions with distinct phrases")

    unused = iter(captions)
    searches = {
        "plain": lambda: index.search(next(unused)),
        "reranked by phrases": lambda: index.search(next(unused), rerank="phrases"),
    }
    costs = race(searches, arguments.queries)
    plain = costs["plain"]
    rows = [
        [name, f"{1000 * cost.seconds:.0f}", f"{cost.seconds / plain.seconds:.2f}", f"{1000 * cost.core_seconds:.0f}"]
        for name, cost in costs.items()
    ]
    print_table(["search", "median ms", "ratio", "core-ms"], rows)


if __name__ == "__main__":
    main()
