"""Backbones for inference that load their network only when it is first needed.

Loading takes seconds, most of them to import transformers. A search by text never needs the image half, and can often
do without the text half too.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tern.backbones.image import ImageBackbone
from tern.backbones.text import TextBackbone
from tern.backbones.tokenizer import BaseTokenizer
from tern.backbones.tuning import is_tuned
from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.data.store import FeatureSpec
from tern.errors import TernError
from tern.runtime.devices import device_of

_MOST_QUERIES = 64  # a larger batch is bulk encoding rather than a search, and goes through the full network


class _Deferred(nn.Module):
    """A proxy for the network that `load` returns.

    `load_state_dict` and `state_dict` work as they do on that network, but do not load it: the proxy holds the run's
    fine-tuned weights, and applies them when the network is first used.
    """

    def __init__(self, load: Callable[[], nn.Module]) -> None:
        super().__init__()
        self._load = load
        self._tuned_weights: dict[str, Tensor] = {}
        self.register_buffer("device_marker", torch.empty(0), persistent=False)
        self.register_load_state_dict_pre_hook(_take_tuned_weights)
        self.register_state_dict_post_hook(_give_tuned_weights)

    @cached_property
    def _loaded(self) -> nn.Module:
        """Not a submodule, so that the `state_dict` is the same before and after loading."""
        with torch.random.fork_rng(devices=[]):  # loading must not advance the random numbers of a training run
            network = self._load()
        try:
            network.load_state_dict(_persistent_buffers(network) | self._tuned_weights)
        except RuntimeError as error:
            cause = str(error).splitlines()[-1].strip()
            raise TernError(f"The run's weights do not fit the model that its run.json makes: {cause}") from error
        if is_tuned(network):
            network.merge_lora()
        return network

    @property
    def network(self) -> Any:
        """The real backbone, on this one's device."""
        if device_of(self._loaded) != device_of(self):
            self._loaded.to(device_of(self))
        return self._loaded

    def _unload(self) -> None:
        vars(self).pop("_loaded", None)


class DeferredImageBackbone(_Deferred, ImageBackbone):
    """A fine-tuned image half, which is loaded when the first photo is encoded. `features` describe its output."""

    def __init__(self, load: Callable[[], ImageBackbone], features: FeatureSpec) -> None:
        super().__init__(load)
        self.width = features.width
        self.has_boxes = features.has_boxes
        self.has_whole = features.has_whole

    def forward(self, photos: Sequence[dict[str, Tensor]]) -> ImageBatch:
        return self.network(photos)


class DeferredTextBackbone(_Deferred, TextBackbone):
    """A text half that encodes small batches with its family's `query_encoder`, if there is one.

    The full network is loaded only for a larger batch, or if the family has no query encoder for this model.
    """

    def __init__(
        self,
        load: Callable[[], TextBackbone],
        load_query_encoder: Callable[[Mapping[str, Tensor]], TextBackbone | None],
        width: int,
        *,
        frozen: bool,
    ) -> None:
        super().__init__(load)
        self._load_query_encoder = load_query_encoder
        self.width = width
        self.frozen = frozen
        if frozen:  # no fine-tuned weights will follow, so load now and report a damaged model early
            self._encoder_for_queries()

    @property
    def tokenizer(self) -> BaseTokenizer:  # type: ignore[override]
        return self._encoder_for_queries().tokenizer

    def forward(self, ids: Ragged) -> Ragged:
        encoder = self._encoder_for_queries() if len(ids) <= _MOST_QUERIES else self.network
        return encoder(ids)

    @cached_property
    def _query_encoder(self) -> TextBackbone | None:
        return self._load_query_encoder(self._tuned_weights)

    def _encoder_for_queries(self) -> TextBackbone:
        return self.network if self._query_encoder is None else self._query_encoder

    def _unload(self) -> None:
        super()._unload()
        vars(self).pop("_query_encoder", None)


def full_network(backbone: TextBackbone) -> TextBackbone:
    """The backbone itself, or the network behind a deferred one. It bypasses the query encoder, which is for search."""
    return backbone.network if isinstance(backbone, DeferredTextBackbone) else backbone


def copy_tuned_weights(model: nn.Module) -> None:
    """Copy the weights that deferred backbones hold into memory, since they map a file that may be overwritten."""
    for backbone in model.modules():
        if isinstance(backbone, _Deferred) and backbone._tuned_weights:
            backbone._tuned_weights = {name: weight.clone() for name, weight in backbone._tuned_weights.items()}
            backbone._unload()


def _persistent_buffers(network: nn.Module) -> dict[str, Tensor]:
    """`load_state_dict` expects these, and a run of a frozen network holds none."""
    saved = network.state_dict()
    return {name: buffer for name, buffer in network.named_buffers(remove_duplicate=False) if name in saved}


def _take_tuned_weights(backbone: _Deferred, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    buffers = {prefix + name for name, _ in backbone.named_buffers()}
    names = [name for name in state if name.startswith(prefix) and name not in buffers]
    if names:
        backbone._tuned_weights = {name.removeprefix(prefix): state.pop(name) for name in names}
        backbone._unload()


def _give_tuned_weights(backbone: _Deferred, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    state.update({prefix + name: weight for name, weight in backbone._tuned_weights.items()})
