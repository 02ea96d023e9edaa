"""The Lightning module that joins a model, its batches and the loss."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.checkpoint import checkpoint

from tern.batching import batches_of
from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.models.dual_encoder import DualEncoder
from tern.models.layers import EncoderLayer
from tern.models.scoring import Encoding
from tern.training.batches import Batch, TrainingBatches
from tern.training.config import TrainConfig
from tern.training.loss import Hinges, ranking_loss
from tern.training.optim import make_optimizer, rate_factor


def batch_loss(
    model: DualEncoder,
    batch: Batch,
    *,
    margin: float,
    hardest: bool,
    chunk_size: int | None,
    temperature: float | None = None,
) -> Hinges:
    """The forward half of a step.

    A `chunk_size` turns on gradient caching: only the encodings are kept, and once their gradients are known
    each chunk runs again, with the same dropout, for its own backward pass.
    """

    def encode(tower: Callable[[Any], Encoding], inputs: ImageBatch | Ragged) -> Encoding:
        if chunk_size is None:
            return tower(inputs)
        marker = torch.empty(0, device=model.device)  # `checkpoint` keeps the random state of its tensors' devices
        chunks = batches_of(inputs, chunk_size)
        return Encoding.cat([checkpoint(lambda x, _: tower(x), x, marker, use_reentrant=False) for x in chunks])

    images, captions = encode(model.encode_images, batch.images), encode(model.encode_texts, batch.texts)
    settings: dict[str, Any] = {"margin": margin, "hardest": hardest, "temperature": temperature}
    loss = partial(ranking_loss, captions, images, batch.pairs, distill=model.config.distill, **settings)
    if model.config.pooling != "fused":
        return loss(pooling=model.config.pooling)
    # Each part learns to rank alone. Trained on their sum, the words measured worse on validation.
    return Hinges(*map(torch.add, loss(pooling="cls"), loss(pooling="MrSw")))


class RetrievalModule(pl.LightningModule):
    """Lightning sees one stream of steps. Epochs, data order, dropout and the schedule all follow from the step
    number, so a run resumes exactly wherever it stopped."""

    def __init__(self, model: DualEncoder, batches: TrainingBatches, config: TrainConfig) -> None:
        super().__init__()
        self.model, self.batches, self.config = model, batches, config
        self.total_steps = batches.steps_an_epoch * config.trainer.max_epochs
        self.total_steps = min(self.total_steps, config.trainer.max_steps or self.total_steps)
        if config.trainer.compile:
            # Only the layers: they hold the arithmetic, while the rest is index work on the host.
            for layer in model.modules():
                if isinstance(layer, EncoderLayer):
                    layer.compile(dynamic=True)

    @property
    def at_epoch_end(self) -> bool:
        return self.global_step % self.batches.steps_an_epoch == 0 or self.global_step == self.total_steps

    def mines_hardest(self, step: int) -> bool:
        loss = self.config.loss
        return loss.temperature is None and step >= loss.warmup_epochs * self.batches.steps_an_epoch

    def train_dataloader(self) -> Iterator[Batch]:
        return self.batches.stream(range(self.global_step, self.total_steps), pinned=self.device.type == "cuda")

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return batch.to(device)

    def training_step(self, batch: Batch) -> dict[str, Any]:
        seed = np.random.SeedSequence([self.config.seed, self.global_rank, self.global_step]).generate_state(1)
        generator = torch.cuda.default_generators[self.device.index] if self.on_gpu else torch.default_generator
        generator.manual_seed(int(seed[0]))
        hinges = batch_loss(
            self.model,
            batch,
            margin=self.config.loss.margin,
            hardest=self.mines_hardest(self.global_step),
            chunk_size=self.config.trainer.chunk_size,
            temperature=self.config.loss.temperature,
        )
        # The loss is a sum over all ranks' pairs, and DDP averages.
        return {"loss": (hinges.loss + hinges.distillation) * batch.pairs.ranks, "hinges": torch.stack(hinges).detach()}

    def configure_optimizers(self) -> Any:
        optim, epochs = self.config.optim, self.config.trainer.max_epochs
        optimizer = make_optimizer(self.model, optim)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: rate_factor(optim, step, self.batches.steps_an_epoch, epochs)
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
        """Lightning's own clipping refuses fused optimisers under mixed precision."""
        if self.config.optim.clip:
            torch.nn.utils.clip_grad_norm_(self.parameters(), self.config.optim.clip, foreach=True)
