"""TERAN's loss, step and loading at the published sizes, beside the plain implementation in plain.py.

Usage: python benchmarks/training.py ../shared/data/coco-5k-captions [--profile]

The captions are real and the features synthetic. Before it is timed, each rival must give tern's result.
On a GPU, in gpu.py, tern runs as `tern train` does there, in bf16 and TF32, and the plain implementation in fp32.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from measure import Cost, print_table, race
from plain import PaddedBatch, PlainTeran, plain_loss
from synthetic import published_teran, random_store

from tern.data.captions import read_captions
from tern.data.ragged import Ragged
from tern.data.store import Store
from tern.models.architecture import build_model
from tern.models.encoding import Encoding
from tern.runtime.tf32 import with_tf32, without_tf32
from tern.training.batch import Batch
from tern.training.losses.base import EncodedBatch
from tern.training.losses.hinge import HingeLoss
from tern.training.optimizers import make_optimizer
from tern.training.settings import DataSettings, OptimSettings
from tern.training.sources.collection_batches import CollectionBatches
from tern.training.step import batch_loss

IMAGES, LOSS_BATCH, SHARED_CAPTIONS = 1000, 128, 5
HEADINGS = ["", "plain: seconds (core-seconds)", "tern", "ratio"]


class Bench:
    def __init__(self, config: dict[str, Any], store: Store, device: torch.device) -> None:
        self.config, self.store, self.device, self.on_gpu = config, store, device, device.type == "cuda"
        self.model = build_model(self.config["model"], self.store.spec).to(device)
        self.loss = HingeLoss(self.config["loss"]["margin"])

    def batches(self, **changes: int) -> CollectionBatches:
        data = DataSettings.of(self.config["data"] | changes | {"positives": "paired"}, "data")
        return CollectionBatches(self.model, self.store, self.store.collection, data, seed=0)

    def typical_batch(self, **changes: int) -> Batch:
        """The median batch of an epoch, by how much of its text is padding. It is already on the device."""
        batches = self.batches(**changes)
        epoch = [batches[step] for step in range(batches.steps_per_epoch)]
        batch = sorted(epoch, key=lambda batch: batch.texts.padding.mask.float().mean())[len(epoch) // 2]
        return replace(
            batch, images=batch.images.map(lambda tensor: tensor.to(self.device)), texts=batch.texts.to(self.device)
        )

    def finished(self, work: Callable[[], object]) -> Callable[[], object]:
        return (lambda: (work(), torch.cuda.synchronize())) if self.on_gpu else work

    def losses(self) -> dict[str, Callable[[], object]]:
        """Forward and backward, from random unit vectors."""
        batch = self.typical_batch(batch_size=LOSS_BATCH)
        lengths = (batch.texts.lengths - 2, batch.images.features.lengths)
        leaves = [
            F.normalize(torch.randn(counts.sum(), self.config["model"]["width"], device=self.device)).requires_grad_()
            for counts in lengths
        ]
        image_ids = torch.from_numpy(np.unique(batch.pairs.image_ids, return_inverse=True)[1]).to(self.device)

        def ours() -> tuple[torch.Tensor, ...]:
            captions, images = (Encoding(tokens.first(), tokens) for tokens in map(Ragged, leaves, lengths))
            loss, _ = self.loss(EncodedBatch(captions, images, batch.pairs, self.model.scorer))
            return loss, *torch.autograd.grad(loss, leaves)

        def plain() -> tuple[torch.Tensor, ...]:
            words, regions = map(Ragged, leaves, lengths)
            loss = plain_loss(regions.padded(), words.padded(), words.padding.mask, image_ids, self.loss.margin)
            return loss, *torch.autograd.grad(loss, leaves)

        torch.testing.assert_close(ours(), plain(), atol=1e-4, rtol=1e-4)
        return {"plain": self.finished(plain), "tern": self.finished(ours)}

    def steps(self) -> dict[str, Callable[[], object]]:
        """Forward, backward, clipping and the update."""
        model, optim = self.model, OptimSettings.of(self.config["optim"], "optim")
        batch, shared = self.typical_batch(), self.typical_batch(captions_per_image=SHARED_CAPTIONS)
        padded = PaddedBatch.of(batch)
        rival = PlainTeran(model).to(self.device)
        optimizer, adam = make_optimizer(model, self.loss, optim), torch.optim.Adam(rival.parameters(), optim.lr)

        def loss(batch: Batch) -> torch.Tensor:
            return batch_loss(model, batch, self.loss)[0]

        def ours(batch: Batch) -> None:
            optimizer.zero_grad()
            with with_tf32() if self.on_gpu else without_tf32():
                with torch.autocast(self.device.type, torch.bfloat16, enabled=self.on_gpu):
                    total = loss(batch)
                total.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), optim.clip, foreach=True)
            optimizer.step()

        @without_tf32()
        def plain() -> None:
            adam.zero_grad()
            rival(padded, self.loss.margin).backward()
            torch.nn.utils.clip_grad_norm_(rival.parameters(), optim.clip)
            adam.step()

        with torch.no_grad():
            model.eval()
            torch.testing.assert_close(loss(batch), rival.eval()(padded, self.loss.margin), atol=0, rtol=1e-3)
        model.train()
        rival.train()
        entrants = {"plain": plain, "tern": lambda: ours(batch), "shared": lambda: ours(shared)}
        return {name: self.finished(work) for name, work in entrants.items()}

    def loaders(self, scratch: Path) -> dict[str, Callable[[], object]]:
        """Ten batches, each read in one thread from files in the page cache, and ending as fp32 tensors."""
        store, batches = self.store, self.batches()
        steps = range(10)
        for row in np.unique([batches.step_rows(step) for step in steps]):
            regions = store.region_rows(row[None])
            np.savez_compressed(scratch / f"{row}.npz", feat=store.features[regions].astype(np.float32))
            np.save(scratch / f"{row}.npy", store.boxes[regions])

        def plain(step: int) -> tuple[torch.Tensor, torch.Tensor]:
            files = [scratch / str(row) for row in batches.step_rows(step)]
            features = torch.stack([torch.from_numpy(np.load(f"{file}.npz")["feat"]) for file in files])
            return features, torch.stack([torch.from_numpy(np.load(f"{file}.npy")) for file in files])

        def ours(step: int) -> tuple[torch.Tensor, torch.Tensor]:
            images = batches[step].images
            return images.features.padded().float(), images.boxes.padded()

        torch.testing.assert_close(ours(0), plain(0))
        return {"plain": lambda: all(map(plain, steps)), "tern": lambda: all(map(ours, steps))}


def compared(label: str, plain: Cost, ours: Cost) -> list[str]:
    costs = (f"{cost.seconds:.3g} ({cost.core_seconds:.3g})" for cost in (plain, ours))
    return [label, *costs, f"{plain.seconds / ours.seconds:.2f}x"]


def profile(step: Callable[[], object], on_gpu: bool) -> list[list[str]]:
    with torch.profiler.profile() as profiler:
        step()
    times = {e.key: e.self_device_time_total if on_gpu else e.self_cpu_time_total for e in profiler.key_averages()}
    ranked = sorted((key for key in times if key.startswith("aten::")), key=times.get, reverse=True)
    return [[key, f"{times[key] / sum(map(times.get, ranked)):.1%}"] for key in ranked[:10]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="any captions, five an image")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--loss-only", action="store_true", help="skip the steps, which take minutes on a CPU")
    parser.add_argument("--profile", action="store_true", help="also show where tern's steps spend their time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        store = random_store(read_captions(arguments.source).head(IMAGES), Path(scratch, "store"))
        bench = Bench(published_teran(), store, torch.device("cpu"))
        loss = race(bench.losses(), arguments.rounds)
        rows = [compared(f"loss, batch {LOSS_BATCH}", loss["plain"], loss["tern"])]
        if arguments.loss_only:
            print_table(HEADINGS, rows)
            return
        loading = race(bench.loaders(Path(scratch)), arguments.rounds)
        steps = bench.steps()
        step, size = race(steps, arguments.rounds), bench.config["data"]["batch_size"]
        print(f"On {torch.get_num_threads()} threads\n")
        rows += [
            compared(f"step, the same batch of {size}", step["plain"], step["tern"]),
            compared(f"step, {size} pairs with {SHARED_CAPTIONS} captions an image", step["plain"], step["shared"]),
            compared(f"loading {10 * size} images", loading["plain"], loading["tern"]),
        ]
        print_table(HEADINGS, rows)
        for name in ("tern", "shared") if arguments.profile else ():
            print_table([f"operator in the {name} step", "of its time"], profile(steps[name], bench.on_gpu))


if __name__ == "__main__":
    main()
