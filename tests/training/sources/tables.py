"""A tiny table with photos, and the settings that fine-tune a tiny model on it."""

import csv
import os

import numpy as np
from PIL import Image

from tests.support import WORDS

TINY = ["experiment=finetune", "model.unfrozen_layers=1", "model.lora_rank=2", "data.batch_size=8"]
TINY += ["data.captions_per_image=2", "data.similar_images=null", "trainer.precision=32-true", "trainer.steps=2"]
TINY += ["optim.lr=3e-3", "optim.warmup_steps=0", "validation.shares=null", "validation.times=1"]


def write_source(folder, splits=("train",) * 12 + ("val",) * 4 + ("test",) * 4, seed=0):
    """A table and photos of noise. Each photo has a caption of its own, and one that it shares with every third."""
    random = np.random.default_rng(seed)
    (folder / "pictures").mkdir(parents=True)
    with (folder / "table.csv").open("w", newline="") as stream:
        rows = csv.writer(stream)
        rows.writerow(["image", "caption", *(["split"] if splits[0] else [])])
        for number, split in enumerate(splits):
            Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8)).save(
                folder / f"pictures/{number}.png"
            )
            for caption in (f"{WORDS[number % 5]} {WORDS[5 + number // 5 % 7]}", WORDS[number % 3]):
                rows.writerow([f"{number}.png", caption, *([split] if split else [])])
    return folder / "table.csv"


def replace_photo(photo):
    """Only the bytes tell: the time of modification stays."""
    status = photo.stat()
    Image.new("RGB", (4, 4), "red").save(photo)
    os.utime(photo, ns=(status.st_atime_ns, status.st_mtime_ns))
