"""Writes contrast items from a split of a source, and prints how well they are solved without looking at a photo.

Usage: python benchmarks/contrast_items.py SOURCE OUT.csv [--split val] [--per-kind 400] [--seed 0]

The wrong captions are those of `data.hard_captions`, and the train split helps to judge which are plausible. Evaluate
on them with `tern evaluate protocol=contrast data.path=OUT.csv data.images=PHOTOS`.

Each baseline is a logistic regression for each kind, trained on the train split's right and wrong captions. It is
scored on all the items of the split, before `--per-kind` samples them. A tie counts as half, so chance is 50%.
"""

import argparse
import csv
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations, pairwise
from pathlib import Path
from random import Random

import numpy as np
from measure import print_table
from scipy.sparse import csr_matrix, vstack
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression

from tern.data.sources import open_source
from tern.errors import TernError
from tern.language.hard_captions.generator import KINDS, Corpus, HardCaption, make_hard_captions
from tern.training.sources.hard_captions import corpus_of


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+|[^\w\s]", text.lower())


def neighbouring_words(text: str) -> list[str]:
    """Word 1-grams and 2-grams."""
    words = words_of(text)
    return words + [f"{first} {second}" for first, second in pairwise(["<start>", *words, "<end>"])]


def any_two_words(text: str) -> list[str]:
    """Also every ordered pair of words, however far apart. The generator does not balance these."""
    return neighbouring_words(text) + [f"{first} .. {second}" for first, second in combinations(words_of(text), 2)]


BASELINES = {"1- and 2-grams": neighbouring_words, "and any two words": any_two_words}


def items_by_kind(corpus: Corpus, photos: range, seed: int) -> dict[str, list[HardCaption]]:
    """At most one item of each kind for a caption."""
    return {kind: make_hard_captions(corpus, 1, seed, [kind], photos) for kind in KINDS}


def text_only_accuracy(train: list[HardCaption], items: list[HardCaption], features: Callable[[str], list[str]]) -> str:
    """The percentage of items whose right caption the classifier prefers, with its 95% margin."""
    if not (train and items):
        return "too few"
    vectorizer = CountVectorizer(analyzer=features)
    vectorizer.fit([text for item in train for text in (item.right, item.wrong)])

    def differences(pairs: list[HardCaption]) -> csr_matrix:
        right = vectorizer.transform([item.right for item in pairs])
        return right - vectorizer.transform([item.wrong for item in pairs])

    examples = differences(train)
    classifier = LogisticRegression(fit_intercept=False, max_iter=1000)
    classifier.fit(vstack([examples, -examples]), np.repeat([1, 0], len(train)))
    margins = classifier.decision_function(differences(items)).round(6)
    credit = (np.sign(margins) + 1) / 2
    return f"{100 * credit.mean():.1f} ± {196 * credit.std() / len(items) ** 0.5:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path, help="a CSV file")
    parser.add_argument("--split", default="val", choices=["val", "test"])
    parser.add_argument("--per-kind", type=int, default=400, help="the most items of a kind to write")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    collection, _ = open_source(arguments.source)
    split, train = collection.split(arguments.split), collection.split("train")
    corpus = corpus_of(replace(collection, images=split.images + train.images))
    items = items_by_kind(corpus, range(len(split)), arguments.seed)

    random = Random(arguments.seed)
    written = {kind: random.sample(found, min(len(found), arguments.per_kind)) for kind, found in items.items()}
    with arguments.out.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["image", "caption", "negative_caption", "kind"])
        for item in sorted(item for found in written.values() for item in found):
            image = split.images[item.photo]
            table.writerow([image.file or image.id, item.right, item.wrong, item.kind])

    train_items = items_by_kind(corpus, range(len(split), len(corpus.photos)), arguments.seed)
    rows = []
    for kind in KINDS:
        counts = [f"{len(found[kind]):,}" for found in (train_items, items, written)]
        accuracies = [text_only_accuracy(train_items[kind], items[kind], features) for features in BASELINES.values()]
        rows.append([kind, *counts, *accuracies])
    print_table(["kind", "train items", f"{arguments.split} items", "written", *BASELINES], rows)


if __name__ == "__main__":
    try:
        main()
    except TernError as error:
        raise SystemExit(str(error)) from None
