"""Migrates the Lightning checkpoint of a run of format version 1 or 2, so that its training can be resumed."""

from typing import Any

from torch import nn

from tern.models import version_1, version_2

DATA_STATE = "RetrievalData"  # the data module's entry, which those versions lack


def upgrade_weights(checkpoint: dict[str, Any], module: Any) -> None:
    """Rename the weights of the `RetrievalModule` in place. Call it before `upgrade_progress`."""
    if DATA_STATE in checkpoint:
        return
    if "next_step" not in checkpoint:  # version 1
        checkpoint["state_dict"] = version_1.upgrade_weights(checkpoint["state_dict"], "model.")
        _reorder_optimizer_state(checkpoint, module)
    checkpoint["state_dict"] = version_2.upgrade_weights(checkpoint["state_dict"], module.model.description)
    weights = checkpoint["state_dict"]
    for name in [name for name in weights if name.startswith("loss.own.")]:
        weights[name.replace("loss.own.", "loss.custom.", 1)] = weights.pop(name)


def upgrade_progress(checkpoint: dict[str, Any], steps_per_epoch: int) -> None:
    """Rewrite the training progress in place: the loader's step, the state of `BestWeights` and the loop counters."""
    if DATA_STATE in checkpoint:
        return
    next_step = checkpoint.get("next_step", checkpoint["global_step"])
    checkpoint[DATA_STATE] = {"next_step": next_step}
    checkpoint.setdefault("stopped_under", None)
    validation = checkpoint["callbacks"]["Validation"]
    validation.setdefault("start", {})
    validation["alpha"] = validation.pop("share", 1.0)
    epoch, batch = divmod(next_step, steps_per_epoch)
    _set_loop_counters(checkpoint, epoch, batch)


def _reorder_optimizer_state(checkpoint: dict[str, Any], module: nn.Module) -> None:
    """The optimiser's state identifies parameters by position, and their order has changed since version 1.

    The second parameter group holds the backbones' parameters.
    """
    trained = [name for name, weight in module.named_parameters() if weight.requires_grad]
    for group, is_backbone in zip(checkpoint["optimizer_states"][0]["param_groups"], (False, True), strict=False):
        new_order = [name for name in trained if (".backbone." in name) == is_backbone]
        old_order = [name for name in checkpoint["state_dict"] if name in new_order]
        numbers = dict(zip(old_order, group["params"], strict=True))
        group["params"] = [numbers[name] for name in new_order]


def _set_loop_counters(checkpoint: dict[str, Any], epoch: int, batch: int) -> None:
    """Set Lightning's counters to just before a `batch` of an `epoch`, both counted from 0.

    These checkpoints were saved at points from which Lightning cannot resume exactly.
    """

    def counters(begun: int, ended: int) -> dict[str, int]:
        return {"ready": begun, "started": begun, "processed": ended, "completed": ended}

    loop = checkpoint["loops"]["fit_loop"]
    epochs = counters(epoch + 1 if batch else epoch, epoch)
    loop["epoch_progress"] = {"total": epochs, "current": epochs}
    total = loop["epoch_loop.batch_progress"]["total"]["processed"]
    loop["epoch_loop.batch_progress"] = {
        "total": counters(total, total),
        "current": counters(batch, batch),
        "is_last_batch": False,
    }
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = checkpoint["global_step"]
    del loop["epoch_loop.val_loop.batch_progress"]
