"""How well tern's SPICE agrees with the official program, and both with people's ratings of captions.

Usage: python benchmarks/spice_agreement.py ../shared/golden/spice/captions.jsonl

Each line of the file has a `candidate`, its `references`, people's `ratings` and the official `spice`.
"""

import argparse
import json
from itertools import chain
from pathlib import Path

import numpy as np
from scipy.stats import kendalltau, pearsonr

from tern.evaluation.relevance.spice.graph import merge_tuples
from tern.evaluation.relevance.spice.scorer import spice_rows
from tern.language.parser import parse_captions
from tern.language.spacy_model import find_spacy_model


def tau_c(scores: np.ndarray, ratings: list[list[float]]) -> float:
    """Kendall's tau-c with every single rating, as the SPICE paper reports it."""
    repeated = np.repeat(scores, [len(given) for given in ratings])
    return kendalltau(repeated, np.concatenate(ratings), variant="c").statistic


def pearson_interval(ours: np.ndarray, official: np.ndarray, images: np.ndarray) -> np.ndarray:
    """The 95% bootstrap interval. It draws whole images, since their pairs share references."""
    groups = [np.flatnonzero(images == image) for image in np.unique(images)]
    draws = np.random.default_rng(0).integers(len(groups), size=(2000, len(groups)))
    samples = (np.concatenate([groups[group] for group in draw]) for draw in draws)
    return np.percentile([np.corrcoef(ours[rows], official[rows])[0, 1] for rows in samples], [2.5, 97.5])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--spacy-model", help="a folder or an installed package")
    arguments = parser.parse_args()
    pairs = [json.loads(line) for line in arguments.pairs.read_text(encoding="utf-8").splitlines()]
    numbers: dict[tuple[str, ...], int] = {}
    images = np.array([numbers.setdefault(tuple(pair["references"]), len(numbers)) for pair in pairs])

    model = find_spacy_model(arguments.spacy_model)
    captions = [*(pair["candidate"] for pair in pairs), *chain.from_iterable(numbers)]
    tuples = dict(zip(captions, parse_captions(captions, model.load()), strict=True))
    candidates = [merge_tuples(tuples[pair["candidate"]]) for pair in pairs]
    references = [merge_tuples(chain.from_iterable(map(tuples.get, group))) for group in numbers]
    ours = np.concatenate(list(spice_rows(candidates, references)))[np.arange(len(pairs)), images]
    official = np.array([pair["spice"] for pair in pairs])

    print(f"{model.name}\n")
    print("| images | pairs | Pearson with official | tau-c, tern | tau-c, official |")
    print("|---|---|---|---|---|")
    held_out = images % 4 == 3  # no rule was chosen on these images' pairs
    for name, chosen in {"development": ~held_out, "held out": held_out, "all": images >= 0}.items():
        ratings = [pairs[row]["ratings"] for row in np.flatnonzero(chosen)]
        both = ours[chosen], official[chosen]
        low, high = pearson_interval(*both, images[chosen])
        pearson = f"{pearsonr(*both).statistic:.3f} ({low:.3f} to {high:.3f})"
        taus = " | ".join(f"{tau_c(scores, ratings):.3f}" for scores in both)
        print(f"| {name} | {chosen.sum():,} | {pearson} | {taus} |")


if __name__ == "__main__":
    main()
