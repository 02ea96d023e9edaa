"""Readies a checkpoint for Lightning to continue from exactly the batch that is next."""

from typing import Any

from torch import nn

from tern.models.version_1 import renamed


def place_loops(checkpoint: dict[str, Any], epoch: int, batch: int) -> None:
    """Set the counters of Lightning's loops to just before a `batch` of an `epoch`, both from 0.

    As saved, they depend on the hook that saved them, and a stop within an epoch counts as that epoch's end.
    """

    def counts(begun: int, ended: int) -> dict[str, int]:
        return {"ready": begun, "started": begun, "processed": ended, "completed": ended}

    loop = checkpoint["loops"]["fit_loop"]
    total, epochs = loop["epoch_loop.batch_progress"]["total"]["processed"], counts(epoch + (batch > 0), epoch)
    batches = {"total": counts(total, total), "current": counts(batch, batch), "is_last_batch": False}
    loop |= {"epoch_progress": {"total": epochs, "current": epochs}, "epoch_loop.batch_progress": batches}
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = checkpoint["global_step"]
    del loop["epoch_loop.val_loop.batch_progress"]


def upgrade_checkpoint(checkpoint: dict[str, Any], module: nn.Module) -> None:
    """Bring a checkpoint of run format 1 up to date. The optimiser knows weights by their order, which has changed."""
    if "next_step" in checkpoint:
        return
    checkpoint["next_step"] = checkpoint["global_step"]
    checkpoint["state_dict"] = renamed(checkpoint["state_dict"], "model.")
    learning = [name for name, weight in module.named_parameters() if weight.requires_grad]
    for group, is_backbone in zip(checkpoint["optimizer_states"][0]["param_groups"], (False, True), strict=False):
        names = [name for name in learning if (".backbone." in name) == is_backbone]
        numbers = dict(zip((name for name in checkpoint["state_dict"] if name in names), group["params"], strict=True))
        group["params"] = [numbers[name] for name in names]
