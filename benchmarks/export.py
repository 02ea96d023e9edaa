"""How `tern export --out DIR/` scales: its speed on two ranks against one, and its memory for ten times the photos.

Usage: python benchmarks/export.py {ranks,memory} [--photos 100000] [--keep DIR]

The model costs next to nothing: a CLIP of one narrow layer, which reads one patch and gives vectors of 768 dimensions.
So the time is tern's own, for listing, decoding and writing. Each rank is held to one core, which needs Linux, and is
timed from the start of Python.
"""

import argparse
import csv
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from measure import Cost, in_fresh_process, print_table
from PIL import Image

SIDE = 256  # pixels, as img2dataset saves photos
PICTURES = 100  # each is used many times
SHARD_SIZE = 1000
SOURCES = {"shards": "shards", "photos": "photos", "table": "table.csv"}
BUSY_LOOP = "for _ in range(60_000_000): pass"


def save_model(folder: Path) -> None:
    import transformers

    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"]
    transformers.BertTokenizer({piece: number for number, piece in enumerate(pieces)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = sizes | {"vocab_size": len(pieces), "bos_token_id": 2, "eos_token_id": 3}
    vision = sizes | {"image_size": 32, "patch_size": 32}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=768)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32).save_pretrained(folder)


def draw_jpeg(seed: int) -> bytes:
    patches = np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)
    Image.fromarray(patches).resize((SIDE, SIDE)).save(encoded := io.BytesIO(), "JPEG")
    return encoded.getvalue()


def fields_of(number: int) -> dict[str, object]:
    return {"brand": f"brand {number % 50}", "price": number % 9973 / 10, "added": f"2024-05-{number % 28 + 1:02}"}


def write_sources(folder: Path, count: int) -> None:
    """The same catalogue as tar shards, as a folder of photos, and as a table of those."""
    pictures = [draw_jpeg(seed) for seed in range(PICTURES)]
    draft = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    for name in ("shards", "photos"):
        (draft / name).mkdir(parents=True)
    for start in range(0, count, SHARD_SIZE):
        with tarfile.open(draft / "shards" / f"{start // SHARD_SIZE:05}.tar", "w") as archive:
            for number in range(start, min(start + SHARD_SIZE, count)):
                sidecar = json.dumps(fields_of(number)).encode()
                for suffix, content in (("jpg", pictures[number % PICTURES]), ("json", sidecar)):
                    member = tarfile.TarInfo(f"{number:09}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    with (draft / "table.csv").open("w", newline="", encoding="utf-8") as stream:
        table = csv.writer(stream)
        table.writerow(["image", *fields_of(0)])
        for number in range(count):
            photo = draft / "photos" / f"{number:09}.jpg"
            if number < PICTURES:
                photo.write_bytes(pictures[number])
            else:
                photo.hardlink_to(photo.with_name(f"{number % PICTURES:09}.jpg"))
            table.writerow([f"photos/{photo.name}", *fields_of(number).values()])
    draft.rename(folder)


def run_ranks(ranks: int, *arguments: object) -> Cost:
    """Start Python on each of so many cores, with torchrun's variables. The peak memory is the largest process's."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    common = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    common |= {"OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""}
    start = time.perf_counter()
    processes = []
    for rank, core in zip(range(ranks), sorted(os.sched_getaffinity(0))[:ranks], strict=True):
        variables = {name: str(value) for name, value in (common | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        command = [sys.executable, *map(str, arguments)]
        pin = partial(os.sched_setaffinity, 0, {core})
        processes.append(subprocess.Popen(command, env=os.environ | variables, stdout=sys.stderr, preexec_fn=pin))
    usages = []
    for process in processes:
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            sys.exit("A rank failed.")
        usages.append(usage)
    core_seconds = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    return Cost(time.perf_counter() - start, core_seconds, max(usage.ru_maxrss for usage in usages) / 1024)


def export(folder: Path, source: str, count: int, ranks: int) -> Cost:
    data = folder / str(count)
    if not data.exists():
        in_fresh_process(write_sources, data, count)
    with tempfile.TemporaryDirectory(dir=folder) as out:
        cost = run_ranks(
            ranks, "-m", "tern", "export", data / SOURCES[source], "--model", folder / "model", "--out", out
        )
        written = json.loads(Path(out, "_embeddings.json").read_text())["images"]
    if written != count:
        sys.exit(f"{written} of {count} photos were written.")
    return cost


def compare_ranks(folder: Path, count: int) -> None:
    start_up = export(folder, "shards", PICTURES, 1).seconds
    one, two = (export(folder, "shards", count, ranks) for ranks in (1, 2))
    rows = [
        [str(ranks), f"{cost.seconds:.1f}", f"{cost.core_seconds:.1f}", f"{count / cost.seconds:.0f}"]
        for ranks, cost in ((1, one), (2, two))
    ]
    print_table(["ranks", "seconds", "core-seconds", "photos a second"], rows)
    net_gain = (one.seconds - start_up) / (two.seconds - start_up)
    alone, together = (run_ranks(ranks, "-c", BUSY_LOOP).seconds for ranks in (1, 2))
    print(f"Two ranks are {one.seconds / two.seconds:.2f} times as fast as one.")
    print(f"Without the {start_up:.1f} s that {PICTURES} photos take, {net_gain:.2f} times.")
    print(f"Two empty loops on these cores do {2 * alone / together:.2f} times the work of one.")


def compare_memory(folder: Path, count: int, sources: list[str]) -> None:
    rows = []
    for source in sources:
        small, large = (export(folder, source, size, 1).peak_megabytes for size in (count // 10, count))
        rows.append([source, f"{small:,.0f}", f"{large:,.0f}", f"{large / small:.2f}"])
    print_table(["source", f"MB for {count // 10:,} photos", f"MB for {count:,}", "ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["ranks", "memory"])
    parser.add_argument("--photos", type=int, default=100_000)
    parser.add_argument("--sources", nargs="+", choices=list(SOURCES), default=list(SOURCES), help="for memory")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the photos and the model there, for reuse")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        os.environ["TERN_CACHE"] = str(folder / "cache")
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / "model" / "preprocessor_config.json").exists():
            in_fresh_process(save_model, folder / "model")
            export(folder, "shards", PICTURES, 1)  # fills tern's cache of the model
        if arguments.measure == "ranks":
            compare_ranks(folder, arguments.photos)
        else:
            compare_memory(folder, arguments.photos, arguments.sources)


if __name__ == "__main__":
    main()
