"""How the time of `group_by` grows with the number of results, for small groups and for large ones.

Usage: python benchmarks/grouping.py

The vectors are SYNTHETIC: those of a group lie close together, as the photos of one product do.
"""

import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from measure import print_table, race
from updates import save_model

import tern
from tern.data.collection import Collection
from tern.index.items import Entries, Item
from tern.index.listing import Listing
from tern.index.manifest import ModelRecord
from tern.index.options import IndexOptions
from tern.index.sources.base import IndexSource
from tern.index.updating import update_from_source
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.models.saving import load_model, model_identity

IMAGES, WIDTH, SPREAD = 120_000, 32, 0.01
GROUP_SIZES = (4, 400)
COUNTS = (20, 200)


class GroupedVectors(IndexSource):
    def __init__(self, model: DualEncoder, group_size: int) -> None:
        super().__init__(Collection(images=()), model)
        self.field_kinds = {"sku": "text"}
        self.image_items = [Item(str(row), fields={"sku": f"sku-{row // group_size}"}) for row in range(IMAGES)]
        centres = torch.randn(IMAGES // group_size, WIDTH).repeat_interleave(group_size, 0)
        self._vectors = F.normalize(centres + SPREAD * torch.randn(IMAGES, WIDTH))

    def images(self, positions: Sequence[int] | None = None) -> Iterator[Entries]:
        yield Entries(self.image_items, Encoding(self._vectors))


def search_thrice(index: tern.Index, count: int) -> None:
    for query in torch.randn(3, WIDTH):
        assert len(index.search(query, count, group_by="sku")) == count


def main() -> None:
    torch.manual_seed(0)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        save_model(run := Path(scratch, "model"))
        model = load_model(run, torch.device("cpu"), dimensions=WIDTH)
        for size in GROUP_SIZES:
            out = Path(scratch, f"index-{size}")
            identity = ModelRecord(**model_identity(run, model))
            listing = Listing("embeddings", out, IndexOptions(factory="IVF256,Flat"))
            update_from_source(GroupedVectors(model, size), listing, out, identity)
            index = tern.Index.open(out)
            costs = race({str(count): partial(search_thrice, index, count) for count in COUNTS}, 3)
            few, many = (1000 * cost.core_seconds / 3 for cost in costs.values())
            rows.append([f"{size}", f"{few:.1f}", f"{many:.1f}", f"{many / few:.1f}"])
    print_table(["photos a group", *(f"{count} results, core-ms" for count in COUNTS), "ratio"], rows)


if __name__ == "__main__":
    main()
