"""What one change costs in a small index and in a large one, and an update that finds none beside a plain walk.

Usage: python benchmarks/updates.py FOLDER [--photos 1000 100000]

The photos are tiny, and so is the model, but its vectors have SigLIP's width. Its encoding is timed and taken off.
Photos and indexes stay in FOLDER for the next run.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import transformers
from made_up import save_tokenizer
from measure import print_table, race, run_tern
from PIL import Image

import tern

PHOTOS_A_FOLDER, ROUNDS = 200, 60


def save_model(folder: Path) -> None:
    save_tokenizer(folder)
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    text = sizes | {"vocab_size": 200, "bos_token_id": 2, "eos_token_id": 3}
    vision = sizes | {"image_size": 8, "patch_size": 4}
    transformers.CLIPModel(
        transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=768)
    ).save_pretrained(folder)
    transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8).save_pretrained(folder)


def save_photos(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    for number in range(count):
        album = folder / f"album{number // PHOTOS_A_FOLDER}"
        album.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(album / f"IMG_{number:06}.jpg")


def plain_walk(folder: Path) -> None:
    for parent, _, names in os.walk(folder):
        for name in names:
            os.stat(f"{parent}/{name}")  # noqa: PTH116


def milliseconds(work: Callable[[], object]) -> np.ndarray:
    """On the clock, and on the processor."""
    start = time.perf_counter(), time.process_time()
    work()
    return 1000 * (np.array([time.perf_counter(), time.process_time()]) - start)


def change_costs(index: tern.Index, number: int) -> dict[str, np.ndarray]:
    """Each round replaces and deletes photos of the first build, and adds one."""
    photo = np.random.default_rng(number).integers(256, size=(8, 8, 3), dtype=np.uint8)
    encoding = milliseconds(lambda: index.encode([photo]))
    return {
        "add": milliseconds(lambda: index.add([photo], [f"new{number}"], [{"price": number}])) - encoding,
        "replace": milliseconds(lambda: index.add([photo], [f"album0/IMG_{2 * number:06}.jpg"])) - encoding,
        "delete": milliseconds(lambda: index.delete([f"album0/IMG_{2 * number + 1:06}.jpg"])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--photos", type=int, nargs=2, default=[1000, 100_000])
    arguments = parser.parse_args()
    folder, counts, indexes = arguments.folder.resolve(), arguments.photos, []
    model = folder / "model"
    if not model.exists():
        save_model(model)
    for count in counts:
        photos, out = folder / f"photos-{count}", folder / f"index-{count}"
        if not photos.exists():
            save_photos(photos, count)
        indexes.append(tern.Index.build(photos, out, model=model, replace=True, allow_removal=True))

    command = partial(run_tern, "index", photos, "--out", out)
    inside = race(
        {"a plain walk": partial(plain_walk, photos), "`Index.build`": partial(tern.Index.build, photos, out)}, 5
    )
    costs = {name: np.array([cost.seconds, cost.core_seconds]) for name, cost in inside.items()}
    whole = [(cost.seconds, cost.core_seconds) for cost in (command() for _ in range(5))]
    costs["`tern index`, from the start of Python"] = np.median(whole, axis=0)
    rows = [
        [name, *(f"{a:.2f}, {b:.2f}" for a, b in (cost, cost / costs["a plain walk"]))] for name, cost in costs.items()
    ]
    print_table([f"no change in {counts[1]:,} photos", "seconds: clock, processor", "ratio"], rows)

    rounds, rows = [[change_costs(index, number) for index in indexes] for number in range(ROUNDS)], []
    for name in rounds[0][0]:
        small, large = np.mean([[changes[name] for changes in each] for each in rounds], axis=0)
        rows.append([name, *("{:.1f}, {:.1f}".format(*cost) for cost in (small, large, large / small))])
    print_table(["mean ms: clock, processor", *(f"{count:,} photos" for count in counts), "ratio"], rows)


if __name__ == "__main__":
    main()
