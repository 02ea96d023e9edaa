"""The Lightning data module: a batch source as a resumable train loader, and its val captions as a val loader."""

import logging
from collections.abc import Iterator
from typing import Any

import pytorch_lightning as pl
from torch.utils.data import DataLoader

from tern.data.relation import Relation
from tern.errors import TernError, counted
from tern.evaluation.outcomes import RECALL_DEPTHS
from tern.models.dual_encoder import DualEncoder
from tern.models.inference import CaptionScores
from tern.runtime.batching import batches_of
from tern.runtime.distributed import world_size
from tern.training.batch import Batch
from tern.training.plan import RunPlan
from tern.training.settings import TrainSettings
from tern.training.sources.base import BatchSource

log = logging.getLogger(__name__)

_FEW_PAIRS_FOR_A_GPU = 8


class ResumableLoader:
    """A stateful train loader. Its only state is the next batch's step, since a source can start from any step."""

    def __init__(self, source: BatchSource) -> None:
        self.source = source
        self.next_step = 0

    def __len__(self) -> int:
        return self.source.steps_per_epoch

    def __iter__(self) -> Iterator[Batch]:
        """The rest of the current epoch."""
        batches = iter(self.source.batches(self.next_step))
        next_epoch = self.next_step // len(self) + 1
        for step in range(self.next_step, next_epoch * len(self)):
            batch = next(batches, None)
            if batch is None or batch.step != step:
                raise TernError(
                    f"{type(self.source).__name__}.batches must give a batch for each step to the end of the epoch, "
                    f"in order. It left out step {step}."
                )
            yield batch

    @property
    def epochs_done(self) -> float:
        return self.next_step / len(self)

    def mark_done(self, step: int, *, ends_epoch: bool) -> None:
        """Move on past a batch that has been trained on. The trainer may end an epoch before the source does."""
        if ends_epoch:
            self.next_step = (step // len(self) + 1) * len(self)
        else:
            self.next_step = step + 1

    def state_dict(self) -> dict[str, Any]:
        return {"next_step": self.next_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.next_step = state_dict["next_step"]


class RetrievalData(pl.LightningDataModule):
    """Provides the train and val loaders. Checkpoints store its state under this class's name, so do not rename it."""

    def __init__(self, source: BatchSource, model: DualEncoder, settings: TrainSettings) -> None:
        super().__init__()
        self.source = source
        self.settings = settings
        self.on_gpu = model.device.type == "cuda"
        self.plan = RunPlan.of(settings, source.steps_per_epoch)
        self.loader = ResumableLoader(source)
        self.val_relation = Relation.of(source.val, paired=settings.data.val_positives == "paired")
        self.val_scores = CaptionScores(model, source.val)

    def setup(self, stage: str) -> None:
        """Log the size of the data, and warn of too few steps, too small a batch per GPU, or too few val images."""
        source, settings, plan = self.source, self.settings, self.plan
        steps = counted(source.steps_per_epoch, "step")
        validates = settings.trainer.validates
        validation = f"validating on {len(source.val)} images" if validates else "without validation"
        log.info("Training on %s, in %s an epoch; %s.", source.summary(), steps, validation)
        if settings.trainer.steps:
            epochs = plan.steps / plan.steps_per_epoch
            log.info("The run takes %s, and ends at epoch %.3g.", counted(plan.steps, "step"), epochs)
        if plan.steps < 2 * plan.warmup_steps:
            log.warning(
                "A run of %d steps will learn little, as its learning rate warms up over %d. "
                "For so little data, lower data.batch_size or raise %s.",
                plan.steps,
                plan.warmup_steps,
                settings.trainer.length_key,
            )
        if self.on_gpu and world_size() > 1 and settings.data.batch_size < _FEW_PAIRS_FOR_A_GPU * world_size():
            log.warning(
                "data.batch_size=%d is shared by %d GPUs, which will mostly wait for each other. Use fewer, or a "
                "larger batch and learning rate, as experiment=teran_coco_8gpu does.",
                settings.data.batch_size,
                world_size(),
            )
        if validates and len(source.val) <= max(RECALL_DEPTHS):
            log.warning(
                "Among %d validation images even a random model scores high, so rsum may hide what training gains. "
                "Validate on more: a larger val split, or a higher data.val_share where there is none.",
                len(source.val),
            )

    def train_dataloader(self) -> ResumableLoader:
        self.source.fill_caches()
        return self.loader

    def val_dataloader(self) -> DataLoader:
        """Each item holds a batch of caption indices for each rank, so all ranks take the same number of steps."""
        turns = batches_of(self.val_scores.batches, world_size())
        return DataLoader(turns, batch_size=None, collate_fn=list)  # type: ignore[arg-type]

    def transfer_batch_to_device(self, batch: Any, *_: Any, **__: Any) -> Any:
        """The model moves its inputs itself."""
        return batch

    def state_dict(self) -> dict[str, Any]:
        """The loader's state is saved here, since Lightning itself restores it only in the middle of an epoch."""
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loader.load_state_dict(state_dict)
