"""Runs a user's loss, which knows only `forward(scores, positives, ...)`. See docs/extending.md."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, is_grad_enabled

from tern.data.ragged import on_device
from tern.errors import TernError
from tern.training.losses.contract import Loss, Step
from tern.training.losses.gather import gather, gather_encoding

_OFFERED = ("captions", "images", "epoch", "weights", "image_ids", "caption_ids", "fields")


class WholeMatrixLoss(Loss):
    """Every rank gives it the whole batch, so it need not know of ranks. `field_names` are those of the data."""

    def __init__(self, loss: Callable[..., Tensor], field_names: Collection[str] = ()) -> None:
        super().__init__()
        self.own = loss  # checkpoints hold its weights under this name
        self.name, self.field_names = getattr(loss, "__name__", type(loss).__name__), list(field_names)
        signature = inspect.signature(getattr(loss, "forward", loss))
        already_given = getattr(loss, "keywords", {})  # by a partial
        self.asks_for = [
            name for name in list(signature.parameters)[2:] if name in _OFFERED and name not in already_given
        ]
        try:
            signature.bind("scores", "positives", **dict.fromkeys(self.asks_for))
        except TypeError as error:
            raise TernError(
                f"The loss {self.name} cannot be called: {error}. It gets scores and positives, and any of "
                f"{', '.join(_OFFERED)} that it names."
            ) from None
        if "fields" in self.asks_for and not field_names:
            raise TernError(
                f"The loss {self.name} asks for fields, and the data has none. Prepare it with their columns."
            )

    def forward(self, step: Step) -> tuple[Tensor, dict[str, Tensor]]:
        pairs = step.pairs
        scores = gather(step.scores(), pairs.captions_per_rank)
        arguments = {name: self._argument(name, step) for name in self.asks_for}
        loss = self.own(scores, on_device(pairs.positives, scores.device), **arguments)
        if not isinstance(loss, Tensor) or loss.ndim or (is_grad_enabled() and not loss.requires_grad):
            raise TernError(f"The loss {self.name} must return one number, as a tensor that has gradients.")
        return loss / pairs.ranks, {"loss": loss / pairs.ranks}

    def _argument(self, name: str, step: Step) -> Any:
        pairs = step.pairs
        match name:
            case "captions":
                return gather_encoding(step.captions, pairs.captions_per_rank)
            case "weights":
                return on_device(pairs.weights, step.images.vectors.device)
            case "fields":
                return {field: [row.get(field) for row in pairs.fields] for field in self.field_names}
            case "image_ids" | "caption_ids":
                return list(getattr(pairs, name))
        return getattr(step, name)
