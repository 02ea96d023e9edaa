"""The Lightning module: a model with its loss, its optimiser and its validation."""

from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from tern.data.relation import Relation
from tern.data.scores import Matrix
from tern.evaluation.metrics import mean_metrics, rank_folds
from tern.evaluation.relevance import Relevance, relevance
from tern.models.layers import EncoderLayer
from tern.runtime.devices import allow_tf32
from tern.runtime.distributed import from_leader
from tern.training.batches import Batch
from tern.training.data import RetrievalData
from tern.training.loggers import log_retrievals
from tern.training.losses.contract import Loss
from tern.training.optimizers import make_optimizer, make_scheduler
from tern.training.position import place_loops, upgrade_checkpoint
from tern.training.step import batch_loss


class RetrievalModule(pl.LightningModule):
    """A batch, its augmentation and its dropout follow from the seed and the step, so a run resumes exactly."""

    def __init__(self, data: RetrievalData, loss: Loss) -> None:
        super().__init__()
        self.model, self.loss, self.data, self.settings = data.batches.model.train(), loss, data, data.settings
        self.metrics: dict[str, float] = {}  # of the latest validation
        self.validated: list[list[np.ndarray]] = []  # its steps
        self.pairs_a_second = 0.0  # of the latest logged steps, on all ranks together
        self.relevances: dict[str, np.ndarray] = {}  # of the validation captions, on the first rank
        if self.settings.trainer.compile:
            # Only the layers: they hold the arithmetic, while the rest is index work on the host.
            for layer in self.model.modules():
                if isinstance(layer, EncoderLayer):
                    layer.compile(dynamic=True)

    def load_relevances(self) -> None:
        names = self.settings.validation.needed_relevances
        self.relevances = {name: relevance(name, self.data.val).matrix for name in names}

    def on_train_batch_start(self, *_: Any) -> None:
        """TF32 is for the steps of a mixed-precision run alone: validation and the text cache stay exact."""
        allow_tf32(self.trainer.precision != "32-true")

    def on_train_batch_end(self, *_: Any) -> None:
        allow_tf32(False)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        seed = np.random.SeedSequence([self.settings.seed, self.global_rank, batch.step]).generate_state(1)
        generator = torch.cuda.default_generators[self.device.index] if self.on_gpu else torch.default_generator
        generator.manual_seed(int(seed[0]))
        loss, figures = batch_loss(
            self.data.batches, batch, self.loss, self.settings.trainer.chunk_size, self.settings.matryoshka.dimensions
        )
        is_last, steps = batch_idx + 1 == self.trainer.num_training_batches, self.data.batches.steps_an_epoch
        self.data.next_step = (self.current_epoch + 1) * steps if is_last else batch.step + 1
        return {"loss": loss * batch.pairs.ranks, "figures": figures}  # the ranks' shares add up, and DDP averages

    def on_validation_epoch_start(self) -> None:
        if self.global_step:
            self.model.architecture.calibrate(self.model, self.data.store, self.data.train)
        shape = self.data.val_scores.start(self.data.store).shape
        self.val_matrix, self.is_scored = np.empty(shape, np.float32), np.zeros(shape[0], bool)
        self.validated = []

    def validation_step(self, batches: list[np.ndarray]) -> None:
        self.validated.append(batches)
        with torch.autocast(self.device.type, enabled=False):  # as in `tern evaluate`, so that both report the same
            scores = self.data.val_scores
            for batch, block in zip(batches, scores.share(scores.cells, batches), strict=True):
                rows, places = scores.copies(batch)
                self.val_matrix[rows], self.is_scored[rows] = block[places], True

    def on_validation_epoch_end(self) -> None:
        self.metrics = self._end_validation()
        figures = {f"val/{name}": value for name, value in self.metrics.items()}
        self.log_dict(figures, logger=False, sync_dist=True)
        self.write_to_loggers(figures)

    def validate_again(self) -> dict[str, float]:
        """The metrics of the weights as they are now, on the captions of the latest validation. Nothing is logged."""
        steps = self.validated
        self.model.eval()
        self.on_validation_epoch_start()
        for batches in steps:
            self.validation_step(batches)
        self.model.train()
        return self._end_validation(logs=False)

    def write_to_loggers(self, figures: dict[str, float]) -> None:
        """At once and under the number of steps taken. `self.log` would write only every so many steps, and nothing
        for the validation of the starting weights."""
        for logger in self.loggers:
            logger.log_metrics(figures, self.global_step)
            logger.save()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        upgrade_checkpoint(checkpoint, self)
        self.data.next_step = checkpoint["next_step"]
        place_loops(checkpoint, *divmod(self.data.next_step, self.data.batches.steps_an_epoch))

    def configure_optimizers(self) -> Any:
        optimizer = make_optimizer(self.model, self.loss, self.settings.optim)
        epochs = self.trainer.max_epochs or 1
        steps_an_epoch = int(self.trainer.estimated_stepping_batches) // epochs
        return [optimizer], [make_scheduler(optimizer, self.settings.optim, steps_an_epoch, epochs)]

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning's own clipping refuses fused optimisers under mixed precision."""
        if limit := self.settings.optim.clip if gradient_clip_val is None else gradient_clip_val:
            clip = clip_grad_value_ if gradient_clip_algorithm == "value" else clip_grad_norm_
            clip(self.parameters(), limit, foreach=True)

    def _end_validation(self, *, logs: bool = True) -> dict[str, float]:
        del self.data.val_scores.images  # or they would take up the device while it trains
        return from_leader(lambda: self._measure(logs))

    def _measure(self, logs: bool) -> dict[str, float]:
        """The metrics of the captions that were scored: all, unless the trainer limits validation."""
        relation, cells = self.data.val_relation, (slice(None), slice(None))
        if not self.is_scored.all():
            rows = np.flatnonzero(self.is_scored & relation.is_first[: len(self.is_scored)])
            places, images = relation.right_pairs(rows)
            gallery, columns = np.unique(images, return_inverse=True)
            relation = Relation((len(rows), len(gallery)), places, columns, np.ones(len(places)))
            cells = np.ix_(rows, gallery)  # type: ignore[assignment]
        elif logs:
            for logger in self.loggers:
                log_retrievals(logger, self.val_matrix, self.data.val, relation, self.global_step)
        relevances = {name: Relevance.of(name, matrix[cells]) for name, matrix in self.relevances.items()}
        return mean_metrics(rank_folds(Matrix(self.val_matrix[cells]), relation, relevances))
