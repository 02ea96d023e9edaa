"""Small photos, and shards that hold them."""

import io
import json
import tarfile

import numpy as np
import pyarrow.parquet as pq
from PIL import Image


def png(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def write_shard(file, samples):
    """`samples` gives each key's photo, as a seed or as bytes, its caption or None, and its fields."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w") as archive:
        for key, (photo, caption, fields) in samples.items():
            contents = {"png": photo if isinstance(photo, bytes) else png(photo)}
            if caption:
                contents["txt"] = caption.encode()
            if fields:
                contents["json"] = json.dumps(fields).encode()
            for suffix, content in contents.items():
                member = tarfile.TarInfo(f"{key}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def write_shards(folder, numbers, photos_each):
    for shard in numbers:
        seeds = range(shard * photos_each, (shard + 1) * photos_each)
        write_shard(folder / f"{shard:03}.tar", {f"{n:05}": (n, f"a red dog {n}", {"price": n}) for n in seeds})


def rows_of(folder):
    """The images of an export, as Arrow reads the whole folder, in the order of their ids."""
    return sorted(pq.read_table(folder).to_pylist(), key=lambda row: row["id"])


def captions_of(folder):
    return [row for file in sorted(folder.glob("_captions/*.pq")) for row in pq.read_table(file).to_pylist()]
