"""The GPU kit's fine-tuning stage: `experiment=finetune_gpu` from WebDataset shards, beside a plain transformers loop.

Both train LoRA adapters on every block of the same SigLIP with random weights, from cropped photos, with the same batch
size, workers and precision. The time includes reading and decoding, and leaves out the first third of the steps.
"""

import gc
import io
import math
import random
import tarfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import transformers
from made_up import save_shards, save_siglip
from peft import LoraConfig, get_peft_model
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchvision import transforms

import tern

PRECISIONS = {"bf16": ("bf16-mixed", torch.bfloat16), "fp16": ("16-mixed", torch.float16)}
HEADINGS = ["fine-tuning", "pairs a second", "of plain", "peak GB", "of plain", "loss", "skipped steps"]

# Both sides get these.
_LORA_RANK = 16
_CROP = 0.6
_LEARNING_RATE = 5e-4
_TEMPERATURE = 0.05
_WARMUP_STEPS = 5
_BATCHES_A_SHARD = 2


@dataclass(frozen=True)
class FineTuningSize:
    steps: int = 60
    batch_size: int = 256
    workers: int = 8
    photo_size: tuple[int, int] = (500, 375)
    image_size: int = 224  # the model's


@dataclass(frozen=True)
class FineTuningRun:
    trainer: str
    precision: str
    pairs_per_second: float
    peak_bytes: int | None  # on a GPU
    losses: list[float]
    skipped_steps: int  # whose gradients overflowed in fp16

    @property
    def last_loss(self) -> float:
        """The mean of the last quarter of the steps."""
        return mean(self.losses[-len(self.losses) // 4 :])

    def has_learnt(self, batch_size: int) -> bool:
        """Merely falling proves little: a model that scores all pairs alike has a loss of log(batch size) each way."""
        return self.last_loss < min(self.losses[0], 2 * math.log(batch_size)) - 1

    def cells(self, plain: "FineTuningRun") -> list[str]:
        """Under HEADINGS."""
        speed = [f"{self.pairs_per_second:,.0f}", f"{self.pairs_per_second / plain.pairs_per_second:.2f}x"]
        memory = ["", ""]
        if self.peak_bytes and plain.peak_bytes:
            memory = [f"{self.peak_bytes / 1e9:.1f}", f"{self.peak_bytes / plain.peak_bytes:.2f}x"]
        loss = f"{self.losses[0]:.2f} to {self.last_loss:.2f}"
        return [f"{self.trainer} in {self.precision}", *speed, *memory, loss, str(self.skipped_steps)]


class FineTuning:
    def __init__(self, size: FineTuningSize, networks: dict[str, int], device: torch.device, folder: Path) -> None:
        self.size, self.device, self.folder = size, device, folder
        text_layers = networks.get("num_hidden_layers", 12)
        self.model = save_siglip(folder / "siglip", text_layers=text_layers, image_size=size.image_size, **networks)
        shard_counts = {"train": math.ceil(size.steps / _BATCHES_A_SHARD) + 1, "val": 1}
        self.shards = save_shards(folder / "shards", shard_counts, _BATCHES_A_SHARD * size.batch_size, size.photo_size)

    def runs(self, precision: str) -> Iterator[FineTuningRun]:
        """The plain loop, tern, and tern with gradient caching."""
        yield self._plain(precision)
        yield self._tern("tern", precision, "null")
        yield self._tern("tern with gradient caching", precision, self.size.batch_size // 4)

    def _tern(self, name: str, precision: str, chunk_size: int | str) -> FineTuningRun:
        size, meter = self.size, _Meter(self.size, self.device)
        settings = {
            "experiment": "finetune_gpu",
            "model.pretrained": self.model,
            "model.lora_rank": _LORA_RANK,
            "data.batch_size": size.batch_size,
            "data.crop": _CROP,
            "data.workers": size.workers,
            "data.shuffle_buffer": 8 * size.batch_size,  # less than the set, so that it streams
            "loss.temperature": _TEMPERATURE / 2,  # a loss sees half of each cosine
            "optim.lr": _LEARNING_RATE,
            "optim.pretrained_lr_scale": 1,
            "optim.warmup_steps": _WARMUP_STEPS,
            "optim.schedule": "constant",
            "validation.times": "null",
            "validation.patience": "null",
            "validation.shares": "null",
            "trainer.accelerator": self.device.type,
            "trainer.devices": 1,
            "trainer.precision": PRECISIONS[precision][0],
            "trainer.chunk_size": chunk_size,
            "trainer.max_steps": size.steps,
        }
        overrides = [f"{key}={value}" for key, value in settings.items()]
        tern.train(self.shards, self.folder / f"{name} {precision}", *overrides, callbacks=[meter])
        return meter.result(name, precision)

    def _plain(self, precision: str) -> FineTuningRun:
        size, device, meter = self.size, self.device, _Meter(self.size, self.device)
        adapters = LoraConfig(r=_LORA_RANK, lora_alpha=_LORA_RANK, target_modules=r".*encoder\..*(_proj|fc\d)")
        model = get_peft_model(transformers.SiglipModel.from_pretrained(self.model), adapters).to(device)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, _LEARNING_RATE, weight_decay=0, fused=True)
        schedule = transformers.get_constant_schedule_with_warmup(optimizer, _WARMUP_STEPS)
        scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
        pairs = _PlainPairs(sorted(self.shards.glob("train*.tar")), self.model, size.image_size)
        loader = DataLoader(pairs, size.batch_size, num_workers=size.workers, pin_memory=device.type == "cuda")
        labels = torch.arange(size.batch_size, device=device)

        meter.start(scaler)
        for _, (pixels, ids) in zip(range(size.steps), loader, strict=False):
            with torch.autocast(device.type, PRECISIONS[precision][1]):
                output = model(ids.to(device, non_blocking=True), pixels.to(device, non_blocking=True))
            scores = output.text_embeds.float() @ output.image_embeds.float().T / _TEMPERATURE
            loss = F.cross_entropy(scores, labels) + F.cross_entropy(scores.T, labels)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            meter.note_step(loss.detach())
        return meter.result("plain", precision)


class _PlainPairs(IterableDataset):
    """Each worker reads its own shards, and shuffles within each."""

    def __init__(self, shards: list[Path], model: Path, image_size: int) -> None:
        self.shards = shards
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        crop = transforms.RandomResizedCrop(image_size, scale=(_CROP, 1))
        self.transform = transforms.Compose([crop, transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        worker = get_worker_info()
        for shard in self.shards[worker.id :: worker.num_workers] if worker else self.shards:
            with tarfile.open(shard) as archive:
                files = [archive.extractfile(member).read() for member in archive]  # type: ignore[union-attr]
            samples = list(zip(files[::2], files[1::2], strict=True))
            random.shuffle(samples)
            for photo, caption in samples:
                ids = self.tokenizer(caption.decode(), padding="max_length", max_length=64)["input_ids"]
                yield self.transform(Image.open(io.BytesIO(photo))), torch.tensor(ids)


class _Meter(pl.Callback):
    """Measures a run. Lightning calls it for tern, and the plain loop calls it itself."""

    def __init__(self, size: FineTuningSize, device: torch.device) -> None:
        self.size, self.on_gpu = size, device.type == "cuda"
        self.untimed_steps = size.steps // 3  # by when the batches that were read ahead are used up
        self.losses: list[Tensor] = []

    def on_train_start(self, trainer: pl.Trainer, *_: Any) -> None:
        self.start(getattr(trainer.precision_plugin, "scaler", None))

    def on_train_batch_end(self, _: pl.Trainer, __: Any, outputs: Any, *___: Any) -> None:
        self.note_step(outputs["figures"]["loss"])

    def start(self, scaler: torch.amp.GradScaler | None) -> None:
        self.scaler = scaler
        self.first_scale = scaler.get_scale() if scaler else 1
        gc.collect()  # of the run before
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()

    def note_step(self, loss: Tensor) -> None:
        self.losses.append(loss)
        if len(self.losses) == self.untimed_steps:
            self.started = self._now()
        if len(self.losses) == self.size.steps:
            self.seconds = self._now() - self.started
            self.peak_bytes = torch.cuda.max_memory_allocated() if self.on_gpu else None

    def result(self, trainer: str, precision: str) -> FineTuningRun:
        pairs = (self.size.steps - self.untimed_steps) * self.size.batch_size
        # Each skipped step halves the scale, and the run is too short for it to grow.
        skipped = round(math.log2(self.first_scale / self.scaler.get_scale())) if self.scaler else 0
        losses = torch.stack(self.losses).tolist()
        return FineTuningRun(trainer, precision, pairs / self.seconds, self.peak_bytes, losses, skipped)

    def _now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()
