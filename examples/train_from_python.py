"""Training from Python with another optimiser and schedule, then searching with the run.

Usage: python train_from_python.py STORE RUN [OVERRIDE ...]
"""

import logging
import sys
from functools import partial

import torch

import tern

if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tern").setLevel(logging.INFO)  # without this, the library shows no progress
    store, out, *overrides = sys.argv[1:]
    run = tern.train(
        store,
        out,
        "experiment=small",
        *overrides,
        optim=partial(torch.optim.NAdam, lr=5e-4, decoupled_weight_decay=True),
        scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.8),
    )
    print(run.metrics["rsum"])
    for hit in tern.Index.build(store, f"{out}-index", model=run).search("a dog on a beach", k=3):
        print(f"{hit.score:.3f} {hit.id}")
