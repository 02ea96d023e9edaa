"""Prints what a run of `experiment=finetune` gains on its pretrained model.

Usage: python benchmarks/finetune.py RUN STORE [OTHER_STORE] [--split test] [--precision fastest]

RUN was trained on STORE. Both models are measured on a split of STORE and on all of OTHER_STORE. They share their
frozen blocks, which read each photo and caption once, into the cache.
"""

import argparse
from pathlib import Path

import torch
from measure import print_table

from tern.data.collection import Collection
from tern.data.relation import Relation
from tern.data.scores import Matrix
from tern.data.store import Store
from tern.evaluation.metrics import bootstrap, intervals, mean_metrics, rank_folds
from tern.models.architecture import build_model
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.models.inference import encode_captions, encode_store
from tern.models.run import SavedRun
from tern.models.saving import read_weights
from tern.runtime.devices import autocast_dtype, default_device


def before_training(run: SavedRun, precision: str, **changes: str) -> DualEncoder:
    model, device = build_model(run.model | changes, run.features), default_device()
    for tower in (model.image, model.text):
        tower.backbone.start_training(dtype=autocast_dtype(precision, device))
    return model.to(device).eval()


@torch.no_grad()
def rsums(model: DualEncoder, store: Store, collection: Collection) -> dict[str, str]:
    """By what the score is made of."""
    parts = encode_captions(model, collection.captions), encode_store(model, store, collection)
    texts, images = (Encoding.cat(list(batches)) for batches in parts)
    scores = {"cosine": texts.vectors @ images.vectors.T}
    if model.scorer.uses_tokens:
        scores["and words"] = model.scorer.score(texts, images)
    return {name: summary(matrix, collection) for name, matrix in scores.items()}


def summary(scores: torch.Tensor, collection: Collection) -> str:
    folds = rank_folds(Matrix(scores.numpy()), Relation.of(collection, paired=True))
    return "{:.1f} ({:.1f} to {:.1f})".format(mean_metrics(folds)["rsum"], *intervals(bootstrap(folds))["rsum"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("store", type=Path)
    parser.add_argument("other_store", type=Path, nargs="?")
    parser.add_argument("--split", default="test")
    parser.add_argument("--precision", default="fastest", choices=("fastest", "32-true"))
    arguments = parser.parse_args()
    run, store = SavedRun.open(arguments.run), Store(arguments.store)
    sets = {f"{store.folder.name}, {arguments.split}": (store, store.collection.split(arguments.split))}
    if arguments.other_store:
        other = Store(arguments.other_store)
        sets[other.folder.name] = other, other.collection

    rows = []
    for name in ("zero-shot", "fine-tuned"):
        if name == "zero-shot":
            model = before_training(run, arguments.precision, pooling="cls")
        else:
            model = before_training(run, arguments.precision)
            model.load_state_dict(read_weights(run))
        found = [rsums(model, *evaluated) for evaluated in sets.values()]
        rows += [[name, score, *(on_set[score] for on_set in found)] for score in found[0]]
    print_table(["model", "score", *(f"rsum on {name}" for name in sets)], rows)


if __name__ == "__main__":
    main()
