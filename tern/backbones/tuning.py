"""Fine-tuning the last blocks of a pretrained transformer, fully or with LoRA, while the first blocks stay frozen.

LoRA (Hu et al., ICLR 2022) trains a linear layer as W + BA, where W is frozen, A and B have a low rank, and B starts at
zero. peft adds the adapters and merges them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tern.backbones.frozen import fingerprint
from tern.runtime.devices import device_of


@dataclass(frozen=True)
class Tuning:
    """What trains: the last `layers` blocks, through LoRA adapters of rank `lora_rank`, or fully if that is None.

    The layers after the blocks train fully if the blocks do, or with `projections`, for which `layers` may be 0.
    """

    layers: int | Literal["all"]
    lora_rank: int | None = None
    projections: bool = False

    @property
    def trains_final_layers(self) -> bool:
        return self.projections or not self.lora_rank

    def frozen_blocks(self, depth: int) -> int:
        """How many of a network's `depth` blocks stay frozen. A tower with no more than `layers` trains them all."""
        if self.layers == "all":
            return 0
        return max(depth - self.layers, 0)


class Tunable(nn.Module):
    """A backbone that is a stack of blocks, and so can be cut into a frozen part and a trained part.

    This is what `TunableImageBackbone` and `TunableTextBackbone` have in common. A subclass writes `blocks` and any
    `final_layers`. In training it runs as `trained_part(frozen_part(...))`, so that the frozen part can be cached.
    """

    tuning: Tuning | None = None  # set by `unfreeze`
    is_being_trained = False  # set by `start_training`
    gives_tokens = True  # False skips computing regions or words in training, if the scorer does not use them

    def blocks(self) -> Sequence[nn.Module]:
        """The network's blocks, in order."""
        raise NotImplementedError

    def final_layers(self) -> list[nn.Module]:
        """What follows the blocks, such as a norm and a projection."""
        return []

    def final_lora_layers(self) -> list[nn.Module]:
        """The modules after the blocks that get LoRA adapters, unless the final layers train fully."""
        return []

    def run_block(self, block: nn.Module, states: Tensor) -> Tensor:
        """Call one of the blocks: [items, positions, width] -> the same."""
        return block(states)

    def preprocessing_key(self) -> str:
        """The part of the cache key for preprocessing settings that affect the frozen part's output."""
        return ""

    def unfreeze(self, tuning: Tuning) -> None:
        """Make the layers that `tuning` names trainable. The whole network must be frozen beforehand."""
        self.tuning = tuning
        self.frozen_blocks = tuning.frozen_blocks(len(self.blocks()))
        modules = nn.ModuleList(self._trained_blocks())
        if tuning.trains_final_layers:
            nn.ModuleList(self.final_layers()).requires_grad_()
        else:
            modules.extend(self.final_lora_layers())
        if tuning.lora_rank and modules:
            _add_lora(modules, tuning.lora_rank)
        else:
            modules.requires_grad_()

    def weights_beside_adapters(self) -> list[nn.Parameter]:
        """The weights that train fully while the blocks train through LoRA."""
        if self.tuning and self.tuning.lora_rank and self.tuning.projections:
            return list(nn.ModuleList(self.final_layers()).parameters())
        return []

    def merge_lora(self) -> None:
        """Add each adapter's product into its layer's weight, so that inference costs no more than before."""
        if self.tuning and self.tuning.lora_rank:
            for layer in _lora_layers(self):
                layer.merge()

    def start_training(self, *, dtype: torch.dtype = torch.float32, checkpoints: bool = False) -> None:
        """Switch to running as a frozen part and a trained part.

        Their matrix products are in `dtype`. `checkpoints` turns on gradient checkpointing.
        """
        self.is_being_trained = True
        self.autocast_dtype = dtype
        self._checkpoints = checkpoints
        after_the_cut = set(nn.ModuleList([*self._trained_blocks(), *self.final_layers()]).parameters())
        before_the_cut = [weight for weight in self.parameters() if weight not in after_the_cut]
        settings = f"{type(self).__name__} {self.frozen_blocks} {dtype} {self.preprocessing_key()}"
        self.frozen_part_key = fingerprint(before_the_cut, settings).hex()

    @property
    def has_cacheable_part(self) -> bool:
        """Whether it is being trained, with some blocks frozen."""
        return self.is_being_trained and self.frozen_blocks > 0

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode: these models were pretrained without dropout, and cached states cannot have it."""
        return super().train(False)

    def _trained_blocks(self) -> Sequence[nn.Module]:
        return self.blocks()[self.frozen_blocks :]

    def _autocast(self) -> torch.autocast:
        """Use training's precision also for validation and caching: on a CPU, fp32 can take five times as long."""
        dtype = self.autocast_dtype
        return torch.autocast(device_of(self).type, dtype, enabled=dtype != torch.float32)

    def _run_frozen_blocks(self, states: Tensor, *arguments: Tensor) -> Tensor:
        """[items, positions, width] -> the same, rounded to fp16 so that cached and recomputed states are equal."""
        for block in self.blocks()[: self.frozen_blocks]:
            states = self.run_block(block, states, *arguments)
        return states.half() if self.frozen_blocks else states

    def _call_trained(self, run: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Call `run(*arguments)`, with gradient checkpointing if that is on."""
        if self._checkpoints:
            return checkpoint(run, *arguments, use_reentrant=False)
        return run(*arguments)


def is_tuned(backbone: object) -> TypeGuard[Tunable]:
    """Whether this is a pretrained backbone with unfrozen blocks."""
    return isinstance(backbone, Tunable) and backbone.tuning is not None


def is_lora_input_factor(weight_name: str) -> bool:
    """Whether this weight is an adapter's A, which is initialised randomly, whereas B starts at zero."""
    return ".lora_A." in weight_name


def _add_lora(modules: nn.ModuleList, rank: int) -> None:
    """Wrap every linear layer within `modules` in an adapter."""
    from peft import LoraConfig, inject_adapter_in_model  # slow to import

    linear_layers = [name for name, module in modules.named_modules() if isinstance(module, nn.Linear)]
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=linear_layers), modules)
    for layer in _lora_layers(modules):
        layer.cast_input_dtype_enabled = False  # under autocast, peft would copy each input to fp32 and back


def _lora_layers(network: nn.Module) -> list[Any]:
    from peft.tuners.lora import LoraLayer

    return [module for module in network.modules() if isinstance(module, LoraLayer)]
