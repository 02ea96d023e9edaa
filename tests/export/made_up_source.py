"""An `ExportSource` of given items with random vectors, which needs no model."""

import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from tern.data.field_columns import choose_columns
from tern.data.ragged import Ragged
from tern.export.sources import ExportSource
from tern.export.upload import upload_source
from tern.index.databases.connecting import open_writer
from tern.index.fields import checked_fields
from tern.index.items import Entries, Item
from tern.models.encoding import Encoding
from tern.runtime.batching import batches_of


def shop_items(count):
    brands = ["Acme", "apex", "Zenith"]
    return [Item(f"{n:05}", f"{n}.jpg", fields={"brand": brands[n % 3], "price": n / 2}) for n in range(count)]


def encoding_of(ids, width=8, has_regions=False):
    """An id always gets the same vectors."""
    randoms = [np.random.default_rng(zlib.crc32(image_id.encode(errors="surrogatepass"))) for image_id in ids]
    arrays = [
        F.normalize(torch.from_numpy(random.normal(size=(random.integers(2, 6), width))).float()) for random in randoms
    ]
    vectors = torch.stack([array[0] for array in arrays])
    if not has_regions:
        return Encoding(vectors)
    regions = Ragged.of([array[1:] for array in arrays])
    return Encoding(vectors, regions, regions.with_values(regions.values[:, :4].abs().half()))


def source_of(items, kinds=None, *, width=8, has_regions=False, batch_size=20, before_batch=None, **changes):
    """The kinds of fields that `kinds` lacks follow from their values. `before_batch` is called with its number."""
    kinds = dict(kinds or {})
    for item in items:
        checked_fields({name: value for name, value in item.fields.items() if name not in kinds}, kinds)

    def images():
        for number, batch in enumerate(batches_of(items, batch_size)):
            if before_batch:
                before_batch(number)
            yield Entries(batch, encoding_of([item.id for item in batch], width, has_regions))

    attributes = {
        "name": "a made-up source",
        "location": Path("/made/up"),
        "identity": {"path": "no-model", "sha256": "0" * 64},
        "model": None,
        "pooling": "MrSw" if has_regions else "cls",
        "floor_regions": False,
        "widths": [width, width] if has_regions else [width],
        "images": images(),
        "captions": iter(()),
        "image_ids": lambda: iter(batches_of([item.id for item in items], batch_size)),
        "image_count": len(items),
        "caption_count": 0,
        "photo_folder": None,
        "path": lambda item: None,
        "columns": choose_columns((item.fields for item in items), kinds),
    }
    return ExportSource(**attributes | changes)


def upload(source, url, name="shop", **options):
    """Returns how many images were uploaded, unchanged and removed."""
    with closing(open_writer(url, name)) as writer:
        counts = upload_source(source, writer, **options)
    return counts.uploaded, counts.unchanged, counts.removed
