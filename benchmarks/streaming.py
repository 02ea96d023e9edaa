"""How fast batches arrive from shards, against `webdataset` with OpenCLIP's training transform; and how memory grows.

Usage: python benchmarks/streaming.py [--photos 4000]

No model runs. Both sides shuffle through a buffer of the same size, decode, crop at random, resize to 224 pixels and
tokenize. tern hands over uint8 pixels, which the model normalises on its device, and also labels each batch. An epoch
is timed from the start of its workers. tern's first pass, which lists the shards once, is reported apart.
"""

import argparse
import io
import os
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from measure import Cost, in_fresh_process, median_cost, print_table, resident_megabytes
from PIL import Image

PHOTO_SIZE = (500, 375)  # as in Flickr8k and ImageNet
PICTURES = 100  # each is packed many times, with other bytes after its end
SHARDS = 8
BATCH_SIZE = 50
WORDS = ["a", "the", "dog", "cat", "man", "woman", "runs", "sits", "on", "in", "red", "blue", "grass", "street"]


def save_model(folder: Path) -> None:
    """A tiny SigLIP with the real one's preprocessing."""
    import transformers

    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer({piece: number for number, piece in enumerate(pieces)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": len(pieces), "bos_token_id": 2, "eos_token_id": 3}
    config = transformers.SiglipConfig(text_config=sizes | text, vision_config=sizes | {"patch_size": 32})
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    transformers.SiglipImageProcessor().save_pretrained(folder)


def draw_jpeg(random: np.random.Generator) -> bytes:
    """Patches of colour under fine noise, which compresses about as a photo does."""
    patches = Image.fromarray(random.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize(PHOTO_SIZE)
    pixels = np.asarray(patches) + random.normal(0, 12, (*PHOTO_SIZE[::-1], 1))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(encoded := io.BytesIO(), "JPEG", quality=90)
    return encoded.getvalue()


def write_shards(folder: Path, kind: str, shards: int, photos_each: int) -> None:
    """Training shards of the kind "tar" or "parquet", and a small one for validation."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    random = np.random.default_rng(0)
    pictures = [draw_jpeg(random) for _ in range(PICTURES)]
    for name, count in ({f"train-{shard:04}": photos_each for shard in range(shards)} | {"val-0000": 10}).items():
        photos = [pictures[number % PICTURES] + random.bytes(8) for number in range(count)]
        captions = [" ".join(random.choice(WORDS, 12)) for _ in range(count)]
        if kind == "parquet":
            cells = [{"bytes": photo, "path": f"{name}-{number}.jpg"} for number, photo in enumerate(photos)]
            table = pa.table({"image": cells, "caption": captions})
            pq.write_table(table, folder / f"{name}.parquet", row_group_size=100)  # as on the Hugging Face hub
            continue
        with tarfile.open(folder / f"{name}.tar", "w") as archive:
            for number, (photo, caption) in enumerate(zip(photos, captions, strict=True)):
                for suffix, content in (("jpg", photo), ("txt", caption.encode())):
                    member = tarfile.TarInfo(f"{name}-{number}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


def open_stream(shards: Path, model: Path, workers: int, buffer: int) -> Any:
    import torch

    from tern.runtime.composition import compose_config
    from tern.training.api import training_settings
    from tern.training.initial_model import initial_model
    from tern.training.sources.built_in import built_in_source

    overrides = [f"data.path={shards}", f"out={shards.parent / 'run'}", f"model.pretrained={model}"]
    overrides += ["experiment=finetune_gpu", "trainer.max_epochs=1", "data.crop=0.9"]  # OpenCLIP's smallest crop
    overrides += [f"data.batch_size={BATCH_SIZE}", f"data.workers={workers}", f"data.shuffle_buffer={buffer}"]
    settings = training_settings(compose_config("train", overrides, None), overrides)
    source = built_in_source(settings)
    source.setup(initial_model(settings, source.features, torch.device("cpu")))
    return source


def tern_epoch(source: Any) -> Iterator[int]:
    """The number of photos in each batch."""
    with closing(source):
        for batch in source.batches(0):
            yield len(batch.images)


def webdataset_epoch(shards: Path, tokenize: Callable[[str], Any], workers: int, buffer: int) -> Iterator[int]:
    """The stages of OpenCLIP's loader."""
    import webdataset as wds
    from open_clip import image_transform

    pipeline = wds.DataPipeline(
        wds.SimpleShardList([str(file) for file in sorted(shards.glob("train-*.tar"))], seed=0),
        wds.split_by_worker,
        wds.tarfile_to_samples(),
        wds.shuffle(buffer, initial=buffer // 5),
        wds.decode("pilrgb"),
        wds.to_tuple("jpg", "txt"),
        wds.map_tuple(image_transform(224, is_train=True), tokenize),
        wds.batched(BATCH_SIZE, partial=False),
    )
    for images, _ in wds.WebLoader(pipeline, batch_size=None, num_workers=workers):
        yield len(images)


def cost_per_photo(work: Callable[[], int]) -> Cost:
    """`work` returns its number of photos. The core-seconds include those of its workers."""
    start, before = time.perf_counter(), os.times()
    photos = work()
    return Cost((time.perf_counter() - start) / photos, (sum(os.times()[:4]) - sum(before[:4])) / photos)


def compare_speed(folder: Path, photos: int, buffer: int, rounds: int) -> None:
    import torch
    import transformers

    torch.set_num_threads(1)  # as in a worker
    model = folder / "model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def tokenize(text: str) -> Any:
        return tokenizer(text, padding="max_length", max_length=64, return_tensors="pt").input_ids[0]

    def list_shards(kind: str) -> int:
        from tern.data.layout import Overrides, detect
        from tern.training.sources.stream_listing import Listing

        return Listing(detect(folder / kind, Overrides(sample_size=1)), 0, torch.device("cpu")).totals.images

    open_stream(folder / "tar", model, 0, buffer)  # so that no import is timed
    listing = {kind: cost_per_photo(partial(list_shards, kind)) for kind in ("tar", "parquet")}
    rows = [[kind, f"{1000 * cost.core_seconds:.2f}"] for kind, cost in listing.items()]
    print_table(["tern's first pass", "core-ms a photo"], rows)

    rows = []
    for workers in (0, 1, 2):
        epochs = {"webdataset, tar": partial(webdataset_epoch, folder / "tar", tokenize, workers, buffer)}
        for kind in ("tar", "parquet"):
            epochs[f"tern, {kind}"] = partial(tern_epoch, open_stream(folder / kind, model, workers, buffer))
        costs: dict[str, list[Cost]] = {name: [] for name in epochs}
        for _ in range(rounds):  # they take turns, so that a slow spell hits all
            for name, epoch in epochs.items():
                costs[name].append(cost_per_photo(lambda epoch=epoch: sum(epoch())))
        rival = median_cost(costs["webdataset, tar"])
        for name, each_round in costs.items():
            cost = median_cost(each_round)
            speed = [f"{1 / cost.seconds:.0f}", f"{rival.seconds / cost.seconds:.2f}x"]
            rows.append([str(workers), name, *speed, f"{1000 * cost.core_seconds:.2f}"])
    print_table(["workers", f"{photos:,} photos", "photos a second", "against webdataset", "core-ms a photo"], rows)


def peak_of_an_epoch(shards: Path, model: Path, buffer: int) -> float:
    """In one process, from an empty cache."""
    os.environ["TERN_CACHE"] = str(shards.with_name(f"cache-{shards.name}"))
    sum(tern_epoch(open_stream(shards, model, 0, buffer)))
    return resident_megabytes("VmHWM")


def compare_memory(folder: Path, photos: int, buffer: int) -> None:
    rows = []
    for kind in ("tar", "parquet"):
        with tempfile.TemporaryDirectory(dir=folder) as larger:
            in_fresh_process(write_shards, Path(larger, kind), kind, 10 * SHARDS, photos // SHARDS)
            few, many = (
                in_fresh_process(peak_of_an_epoch, shards, folder / "model", buffer)
                for shards in (folder / kind, Path(larger, kind))
            )
        rows.append([kind, f"{few:.0f} MB", f"{many:.0f} MB", f"{many / few:.2f}x"])
    print_table(["peak memory", f"{SHARDS} shards", f"{10 * SHARDS} shards", "ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=4000, help="in the smaller set; the buffer holds a quarter")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["speed", "memory"])
    arguments = parser.parse_args()
    photos, buffer = arguments.photos, arguments.photos // 4
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["TERN_CACHE"] = str(folder / "cache")
        in_fresh_process(save_model, folder / "model")
        for kind in ("tar", "parquet"):
            write_shards(folder / kind, kind, SHARDS, photos // SHARDS)
        kilobytes = sum(file.stat().st_size for file in (folder / "parquet").iterdir()) / photos / 1000
        print(f"JPEGs of {PHOTO_SIZE[0]} by {PHOTO_SIZE[1]} pixels and {kilobytes:.0f} kB; a buffer of {buffer:,}\n")
        if arguments.only != "speed":
            compare_memory(folder, photos, buffer)
        if arguments.only != "memory":
            compare_speed(folder, photos, buffer, arguments.rounds)


if __name__ == "__main__":
    main()
