"""All that a GPU should be asked, in ten minutes, with no network, no data and no pretrained weights.

Usage: make gpu [KIT="--device cpu --small --json FILE --stages fine_tuning tests"]

It runs the CUDA tests, trains TERAN at the papers' size in bf16 until it has learnt, and times the training step,
scoring and encoding. Each is beside a plain PyTorch version that must first give the same result, and is given as a
fraction of the device's rate for one large matrix product in the same precision. It also fine-tunes a SigLIP from
shards, beside a plain transformers loop: see gpu_finetune.py. It goes on after a stage that fails.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import gpu_finetune
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from gpu_finetune import FineTuning, FineTuningRun, FineTuningSize
from made_up import Things, save_bert, save_siglip
from measure import print_table, race
from PIL import Image
from plain import PlainTeran, plain_scores
from synthetic import REGIONS, WIDTH, published_teran, random_encoding
from torch.utils.flop_counter import FlopCounterMode
from training import SHARED_CAPTIONS, Bench, profile

import tern
from tern.backbones.precision import available_precisions
from tern.data.batches import ImageBatch
from tern.models.inference import encode_collection
from tern.runtime.batching import batches_of
from tern.runtime.tf32 import without_tf32

ROOT = Path(__file__).resolve().parents[1]
LEAST_RSUM = 300  # of 600. Among 100 images, chance is about 32
# To learn from random weights in a few hundred steps.
QUICKLY = ["optim.warmup_steps=50", "loss.warmup_epochs=99", "trainer.precision=bf16-mixed"]
HEADINGS = ["", "plain, a second", "tern", "ratio", "tern, of the product's rate", "goal"]
# The tests come after the report, since compiling takes longest.
STAGES = ["fine_tuning", "learning", "step", "scoring", "encoding_regions", "encoding_photos", "report", "tests"]

Work = Callable[[], object]


@dataclass(frozen=True)
class Size:
    feature_width: int = WIDTH
    overrides: tuple[str, ...] = ()
    networks: dict[str, int] = field(default_factory=dict)
    images: int = 2000
    epochs: int = 3
    batches: tuple[int, ...] = (40, 160)
    scored_images: int = 5000
    photos: int = 128
    product_side: int = 8192
    rounds: int = 10
    learning_rate: float = 1e-4  # the published one is for a pretrained BERT and 400,000 steps
    fine_tuning: FineTuningSize = field(default_factory=FineTuningSize)


SMALL = Size(
    feature_width=64,
    overrides=("model.width=64", "model.feedforward=64", "model.reasoning_layers=1", "model.text_layers=1"),
    networks={"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2},
    images=600,
    epochs=2,
    batches=(40,),
    scored_images=100,
    photos=8,
    product_side=512,
    rounds=1,
    learning_rate=2e-3,
    fine_tuning=FineTuningSize(steps=24, batch_size=16, workers=1, photo_size=(64, 48), image_size=32),
)


@dataclass(frozen=True)
class Comparison:
    """One piece of work, done by plain PyTorch and by tern."""

    label: str
    items: int
    plain_seconds: float
    tern_seconds: float
    tern_flops: int
    product_flops_a_second: float  # of one large matrix product in the same precision
    goal: str

    def cells(self) -> list[str]:
        """Under HEADINGS."""
        rates = [f"{self.items / seconds:,.0f}" for seconds in (self.plain_seconds, self.tern_seconds)]
        utilisation = self.tern_flops / self.tern_seconds / self.product_flops_a_second
        return [self.label, *rates, f"{self.plain_seconds / self.tern_seconds:.2f}x", f"{utilisation:.0%}", self.goal]


class Kit:
    def __init__(self, size: Size, device: torch.device, scratch: Path) -> None:
        self.size, self.device, self.scratch, self.on_gpu = size, device, scratch, device.type == "cuda"
        self.store = Things({"train": size.images, "val": 100}, size.feature_width).store(scratch / "store")
        self.overrides = [f"model.text_model={save_bert(scratch / 'bert', **size.networks)}", *size.overrides]
        self.comparisons: list[Comparison] = []
        self.rsum: float | None = None
        self.fine_tuning_runs: list[FineTuningRun] = []

    def tests(self) -> None:
        command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "tests/cuda/test_real.py"]
        subprocess.run(command, cwd=ROOT, check=True)

    def learning(self) -> None:
        settings = [*QUICKLY, f"optim.lr={self.size.learning_rate}", f"trainer.max_epochs={self.size.epochs}"]
        settings += [f"trainer.accelerator={self.device.type}", "trainer.devices=1", "experiment=teran_coco"]
        rsum = tern.train(self.store.folder, self.scratch / "run", *self.overrides, *settings).metrics["rsum"]
        print(f"TERAN in bf16 reaches a validation rsum of {rsum:.0f}, and must reach {LEAST_RSUM}.")
        self.rsum = rsum
        if rsum < LEAST_RSUM:
            raise AssertionError("it has not learnt")

    def fine_tuning(self) -> None:
        size = self.size.fine_tuning
        if self.on_gpu and torch.cuda.mem_get_info()[0] < 40e9:  # the plain loop holds a whole batch's activations
            size = replace(size, batch_size=min(size.batch_size, 64))
        stage = FineTuning(size, self.size.networks, self.device, self.scratch / "fine-tuning")
        has_bf16 = not self.on_gpu or "bf16" in available_precisions(self.device)
        for precision in ["bf16", "fp16"] if has_bf16 else ["fp16"]:
            plain, *others = stage.runs(precision)
            self.fine_tuning_runs += [plain, *others]
            print_table(gpu_finetune.HEADINGS, [run.cells(plain) for run in (plain, *others)])
        stuck = [run for run in self.fine_tuning_runs if not run.has_learnt(size.batch_size)]
        if stuck:
            raise AssertionError(f"the loss has not fallen below chance for {stuck[0].trainer} in {stuck[0].precision}")

    def step(self) -> None:
        for pairs in self.size.batches:
            steps = self._bench(f"data.batch_size={pairs}").steps()
            for name, label in (("tern", ""), ("shared", f", {SHARED_CAPTIONS} captions an image")):
                dtype = torch.bfloat16 if self.on_gpu else torch.float32
                self._race(f"step of {pairs} pairs{label}", pairs, steps["plain"], steps[name], dtype, "5x")
        print_table([f"operator in a step of {pairs} pairs", "of its time"], profile(steps["tern"], self.on_gpu))

    @torch.no_grad()
    def scoring(self) -> None:
        bench = self._bench()
        lengths = bench.model.text.backbone.tokenizer(self.store.collection.captions[:256]).lengths - 2
        sides = lengths, np.full(self.size.scored_images, REGIONS)
        captions, images = (random_encoding(counts, bench.config["model"]["width"]).to(self.device) for counts in sides)
        padded = captions.tokens.padded(), captions.tokens.padding.mask, images.tokens.padded()
        plain, ours = lambda: plain_scores(*padded), lambda: bench.model.scorer.score(captions, images)
        torch.testing.assert_close(ours(), plain(), atol=1e-4, rtol=0)
        self._race("scoring all pairs", len(captions) * len(images), plain, ours, goal="50%")

    @torch.no_grad()
    def encoding_regions(self) -> None:
        model, store = self._bench().model.eval(), self.store
        rival, collection = PlainTeran(model).to(self.device).eval(), store.collection.head(4 * self.size.photos)

        def plain() -> torch.Tensor:
            batches = (ImageBatch.read(store, rows) for rows in batches_of(np.arange(len(collection)), 64))
            padded = ((batch.features.padded().float(), batch.boxes.padded()) for batch in batches)
            return torch.cat([rival.regions(*(part.to(self.device) for part in tensors)).cpu() for tensors in padded])

        def ours() -> torch.Tensor:
            return torch.cat([part.tokens.padded() for part in encode_collection(model, store, collection)])

        torch.testing.assert_close(ours(), plain(), atol=1e-3, rtol=0)
        self._race("encoding stored images", len(collection), plain, ours)

    @torch.no_grad()
    def encoding_photos(self) -> None:
        folder, random = save_siglip(self.scratch / "siglip", **self.size.networks), np.random.default_rng(0)
        files = [self.scratch / f"{number}.jpg" for number in range(self.size.photos)]
        for file in files:
            Image.fromarray(random.integers(256, size=(30, 40, 3), dtype=np.uint8)).resize((640, 480)).save(file)
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        rival = transformers.SiglipVisionModel.from_pretrained(folder, use_kernels=False).to(self.device)
        files *= 8  # enough for several of a GPU's batches

        def plain() -> torch.Tensor:
            batches = (processor(list(map(Image.open, batch)), return_tensors="pt") for batch in batches_of(files, 32))
            return torch.cat([F.normalize(rival(**batch.to(self.device)).pooler_output) for batch in batches])

        expected = plain()
        for precision, dtype, tolerance in (("fp32", torch.float32, 2e-3), ("bf16", torch.bfloat16, 2e-2)):
            if precision in available_precisions(self.device):
                ours = partial(tern.load(folder, self.device, precision=precision).encode_images, files)
                torch.testing.assert_close(ours().vectors, expected, atol=tolerance, rtol=0)
                self._race(f"encoding photos with SigLIP in {precision}", len(files), plain, ours, dtype)

    def report(self) -> None:
        rates = ", ".join(f"{rate / 1e12:.3g} in {dtype}" for dtype, rate in self.product_rates.items())
        name = torch.cuda.get_device_name() if self.on_gpu else f"{torch.get_num_threads()} CPU threads"
        print(f"On {name}, with torch {torch.__version__}. The bare product's TFLOP/s: {rates}.\n")
        print_table(HEADINGS, [comparison.cells() for comparison in self.comparisons])

    def _bench(self, *overrides: str) -> Bench:
        return Bench(published_teran(*self.overrides, *overrides), self.store, self.device)

    def _race(
        self, label: str, items: int, plain: Work, ours: Work, dtype: torch.dtype = torch.float32, goal: str = ""
    ) -> None:
        with FlopCounterMode(display=False) as counter:
            ours()
        costs = race({"plain": self._finished(plain), "tern": self._finished(ours)}, self.size.rounds)
        seconds = costs["plain"].seconds, costs["tern"].seconds
        flops = counter.get_total_flops()
        self.comparisons.append(Comparison(label, items, *seconds, flops, self.product_rates[dtype], goal))

    @cached_property
    def product_rates(self) -> dict[torch.dtype, float]:
        """In FLOP/s."""
        side, dtypes = self.size.product_side, (torch.float32, torch.bfloat16)
        squares = {str(dtype): torch.randn(side, side, device=self.device, dtype=dtype) for dtype in dtypes}
        costs = race(
            {name: self._finished(lambda square=square: square @ square.T) for name, square in squares.items()}, 5
        )
        return {dtype: 2 * side**3 / costs[str(dtype)].seconds for dtype in dtypes}

    def _finished(self, work: Work) -> Work:
        return (lambda: (work(), torch.cuda.synchronize())) if self.on_gpu else work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny models, to rehearse the kit itself")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, help="run only these")
    arguments = parser.parse_args()
    on_gpu = arguments.device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit('PyTorch finds no GPU. To rehearse without one: make gpu KIT="--device cpu --small"')
    if not importlib.util.find_spec("pytest"):
        sys.exit("The CUDA tests need pytest. Where there is a network, run: pip install pytest")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TERN_CACHE"] = str(Path(scratch, "cache"))
        kit = Kit(SMALL if arguments.small else Size(), arguments.device, Path(scratch))
        stages = [getattr(kit, name) for name in arguments.stages if on_gpu or name != "tests"]
        for stage in stages:
            started = time.perf_counter()
            try:
                with without_tf32():
                    stage()
            except Exception:  # a GPU is too rare to stop at the first fault
                traceback.print_exc()
                failed.append(stage.__name__)
            print(f"{stage.__name__}: {time.perf_counter() - started:.0f} seconds\n", flush=True)
    if arguments.json:
        figures = {"rsum": kit.rsum, "comparisons": [asdict(comparison) for comparison in kit.comparisons]}
        figures["fine_tuning"] = [asdict(run) for run in kit.fine_tuning_runs]
        arguments.json.write_text(json.dumps(figures, indent=2))
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
