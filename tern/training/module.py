"""The Lightning module: a model with its loss, its optimiser and its validation."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from tern.data.relation import Relation
from tern.data.scores import Matrix
from tern.evaluation.metrics import mean_metrics, rank_folds
from tern.evaluation.relevance import Relevance, relevance
from tern.models.dual_encoder import DualEncoder
from tern.models.layers import EncoderLayer
from tern.runtime.distributed import from_leader
from tern.runtime.tf32 import with_tf32
from tern.training.batch import Batch
from tern.training.data import RetrievalData
from tern.training.loggers import log_retrievals
from tern.training.losses.base import Loss
from tern.training.migration import upgrade_progress, upgrade_weights
from tern.training.optimizers import make_optimizer, make_scheduler
from tern.training.settings import TrainSettings
from tern.training.step import batch_loss


class RetrievalModule(pl.LightningModule):
    """A batch, its augmentation and its dropout depend only on the seed and the step, so a run resumes exactly.

    Validation encodes all val images first, and then fills in the [captions, images] scores batch by batch.
    """

    def __init__(self, model: DualEncoder, loss: Loss, data: RetrievalData, settings: TrainSettings) -> None:
        super().__init__()
        self.model = model.train()
        self.loss = loss
        self.data = data
        self.settings = settings
        self.plan = data.plan
        self.metrics: dict[str, float] = {}  # of the latest validation
        self.val_steps: list[list[np.ndarray]] = []  # the loader's items in that validation, for `validate_again`
        self.training_status = ""  # the loss and the speed of the latest logged steps, for progress lines
        self.relevances: dict[str, np.ndarray] = {}  # for nDCG: [val captions, val images], on the first rank
        if settings.trainer.compile:
            # Only the encoder layers are compiled: they do the arithmetic, while the rest is indexing on the host.
            for layer in self.model.modules():
                if isinstance(layer, EncoderLayer):
                    layer.compile(dynamic=True)

    def load_relevances(self) -> None:
        names = self.settings.validation.needed_relevances
        self.relevances = {name: relevance(name, self.data.source.val).matrix for name in names}

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        self._seed_dropout(batch.step)
        settings, loader = self.settings, self.data.loader
        epoch = batch.step / len(loader)
        with self._step_precision():
            loss, figures = batch_loss(
                self.model, batch, self.loss, settings.trainer.chunk_size, settings.matryoshka.dimensions, epoch
            )
        loader.mark_done(batch.step, ends_epoch=batch_idx + 1 == self.trainer.num_training_batches)
        # The ranks' losses add up to the batch's, but DDP averages their gradients.
        return {"loss": loss * batch.pairs.ranks, "figures": figures}

    def backward(self, loss: torch.Tensor, *arguments: Any, **keywords: Any) -> None:
        with self._step_precision():
            super().backward(loss, *arguments, **keywords)

    def calibrate(self) -> None:
        """Update the model's statistics of the training data for its weights as they are now."""
        self.model.calibrate(self.data.source.train, self.data.source.encode_images)

    def on_validation_epoch_start(self) -> None:
        if self.global_step:
            self.calibrate()
        source = self.data.source
        captions, images = self.data.val_scores.with_images(source.encode_images(source.val)).shape
        self.val_matrix = np.empty((captions, images), np.float32)
        self.is_scored = np.zeros(captions, bool)
        self.val_steps = []

    def validation_step(self, batches: list[np.ndarray]) -> None:
        """`batches` holds one batch of caption indices per rank. Every rank gets the scores of all batches."""
        self.val_steps.append(batches)
        scores = self.data.val_scores
        with torch.autocast(self.device.type, enabled=False):  # as in `tern evaluate`, so that both report the same
            for batch, block in zip(batches, scores.map(scores.cells, batches), strict=True):
                rows, places = scores.copies(batch)  # captions with the same tokens are scored once
                self.val_matrix[rows] = block[places]
                self.is_scored[rows] = True

    def on_validation_epoch_end(self) -> None:
        self.metrics = self._end_validation(logs_samples=True)
        figures = {f"val/{name}": value for name, value in self.metrics.items()}
        self.log_dict(figures, logger=False, sync_dist=True)  # for callbacks and schedulers to monitor
        self.write_to_loggers(figures)

    def validate_again(self) -> dict[str, float]:
        """The metrics of the weights as they are now, on the captions of the latest validation. Nothing is logged."""
        steps = self.val_steps
        self.model.eval()
        self.on_validation_epoch_start()
        for batches in steps:
            self.validation_step(batches)
        self.model.train()
        return self._end_validation(logs_samples=False)

    def write_to_loggers(self, figures: dict[str, float]) -> None:
        """Write the figures immediately, at `global_step`. `self.log` would write only every n steps, and nothing for
        the validation of the starting weights."""
        for logger in self.loggers:
            logger.log_metrics(figures, self.global_step)
            logger.save()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        upgrade_weights(checkpoint, self)
        upgrade_progress(checkpoint, len(self.data.loader))

    def configure_optimizers(self) -> Any:
        optimizer = make_optimizer(self.model, self.loss, self.settings.optim)
        return [optimizer], [make_scheduler(optimizer, self.settings.optim, self.plan)]

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning's clipping refuses fused optimisers under mixed precision."""
        limit = self.settings.optim.clip if gradient_clip_val is None else gradient_clip_val
        if limit:
            clip = clip_grad_value_ if gradient_clip_algorithm == "value" else clip_grad_norm_
            clip(self.parameters(), limit, foreach=True)

    def _step_precision(self) -> AbstractContextManager[None]:
        """TF32 for the steps of a mixed-precision run. Parts of `torch.compile` read its older switch, and raise."""
        allows_tf32 = self.on_gpu and self.trainer.precision != "32-true" and not self.settings.trainer.compile
        return with_tf32() if allows_tf32 else nullcontext()

    def _seed_dropout(self, step: int) -> None:
        seed = np.random.SeedSequence([self.settings.seed, self.global_rank, step]).generate_state(1)
        generator = torch.cuda.default_generators[self.device.index] if self.on_gpu else torch.default_generator
        generator.manual_seed(int(seed[0]))

    def _end_validation(self, *, logs_samples: bool) -> dict[str, float]:
        del self.data.val_scores.images  # frees the encoded val images' device memory for training
        return from_leader(lambda: self._measure(logs_samples))

    def _measure(self, logs_samples: bool) -> dict[str, float]:
        """The metrics of the captions that were scored: all, unless the trainer limits validation."""
        relation = self.data.val_relation
        cells: tuple[Any, ...] = (slice(None), slice(None))
        if not self.is_scored.all():
            # The gallery shrinks to the images that are right for at least one scored caption.
            rows = np.flatnonzero(self.is_scored & relation.is_first[: len(self.is_scored)])
            places, images = relation.right_pairs(rows)
            gallery, columns = np.unique(images, return_inverse=True)
            relation = Relation((len(rows), len(gallery)), places, columns, np.ones(len(places)))
            cells = np.ix_(rows, gallery)
        elif logs_samples:
            for logger in self.loggers:
                log_retrievals(logger, self.val_matrix, self.data.source.val, relation, self.global_step)
        relevances = {name: Relevance.of(name, matrix[cells]) for name, matrix in self.relevances.items()}
        return mean_metrics(rank_folds(Matrix(self.val_matrix[cells]), relation, relevances))
