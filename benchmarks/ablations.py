"""What each of the later gains that `teran_plus` chooses from does to small TERAN, on the val split.

Usage: python benchmarks/ablations.py STORE [--only CHANGE ...] [--images 2000]

Each run trains on the first so many training images, and its last weights are measured.
"""

import argparse
import tempfile
from pathlib import Path
from unittest.mock import patch

from accuracy import RESCORED, SINGLE, figures
from measure import print_table

from tern.cli.app import app
from tern.data.store import Store
from tern.models.run import LAST_CHECKPOINT

COMMON = ["experiment=small", "model=teran", "trainer.max_epochs=8", "validation.images=20", "trainer.accelerator=cpu"]
CHANGES = {
    "none": [],
    "seed": ["seed=1"],
    "no-summed-epoch": ["loss.warmup_epochs=0"],
    "no-dropping": ["data.region_dropout=0", "data.word_masking=0"],
    "more-masking": ["data.word_masking=0.2"],
    "optimiser": ["optim.lr=5e-4", "data.batch_size=128"],
    "mean": ["model.pooling=MrAVGw", "loss.margin=0.05"],
    "distil": ["model.distill=true"],
}


def rsums(store: Store, images: int, overrides: list[str]) -> list[str]:
    splits = store.collection.split("train").head(images), store.collection.split("val")
    with tempfile.TemporaryDirectory() as scratch, patch("tern.training.fit.training_splits", return_value=splits):
        run = Path(scratch) / "run"
        app(["train", f"data.path={store.folder}", f"out={run}", *COMMON, *overrides], standalone_mode=False)
        found = figures(run / LAST_CHECKPOINT, store, "val")
    return [f"{found[scoring]['rsum']:.1f}" for scoring in (RESCORED, SINGLE)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("--only", nargs="+", choices=CHANGES, default=list(CHANGES))
    parser.add_argument("--images", type=int, default=2000)
    arguments = parser.parse_args()
    store = Store(arguments.store)
    rows = [[name, " ".join(CHANGES[name]), *rsums(store, arguments.images, CHANGES[name])] for name in arguments.only]
    print_table(["change", "overrides", f"rsum, {RESCORED}", SINGLE], rows)


if __name__ == "__main__":
    main()
