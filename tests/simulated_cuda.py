"""GPUs for a machine without one, so that a tensor on the wrong device fails here as it would there.

    python -m tests.simulated_cuda ARGUMENTS    runs `tern` with the GPUs that CUDA_VISIBLE_DEVICES lists

All tensors really lie on the CPU. Those that were sent to a GPU, or computed from such, have their storage marked
and give that GPU as their device. Mixing them with others, or reading them as arrays, raises CUDA's own errors.
Kernels, streams, memory and NCCL are not simulated.
"""

import os
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
# CUDA lets these take tensors of both kinds.
_MIXING = {"copy_", "_has_compatible_shallow_copy_type", "_pack_padded_sequence", "_pad_packed_sequence", "gru"}
_MIXING |= {"_parse_to", "__set__", "is_set_to", "type_as", "view_as", "expand_as", "_foreach_copy_"}


def _mark(tensor):
    """The GPU that holds the tensor; CPU if it was made on the host; None if it was made out of sight."""
    return getattr(tensor.untyped_storage(), "simulated", None)


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _place(result, device):
    for tensor in _tensors(result):
        tensor.untyped_storage().simulated = device
    return result


class SimulatedCuda(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.current, self.in_backward = 0, False
        self.used = set()  # the names of the functions that ran on a GPU
        self.with_tf32, self.without_tf32 = set(), set()  # those, by whether TF32 was allowed
        self.asynchronous_copies = 0  # to a GPU, from pinned memory

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords, name = dict(keywords or {}), function.__name__
        if name == "__get__":
            return self._attribute(function, arguments[0])
        if name in ("to", "cpu", "cuda"):
            return self._moved(name, *arguments, **keywords)
        if name == "backward":
            return self._backward(*arguments, **keywords)
        if name == "device" or name.startswith("_parse"):
            return function(*arguments, **keywords)
        if name == "__set__" and function.__self__.__name__ == "grad" and arguments[1] is not None:
            _place(arguments[1], _mark(arguments[0]))
        inputs = _tensors(arguments, keywords)
        gpu = next((mark for mark in map(_mark, inputs) if mark not in (None, CPU)), None)
        if gpu:
            self._check(name, gpu, arguments, inputs)
        target = self._device(keywords["device"]) if keywords.get("device") is not None else gpu or CPU
        if keywords.get("device") is not None and target.type == "cuda":
            keywords["device"] = CPU
        result = function(*arguments, **keywords)
        if name == "_pack_padded_sequence":
            return _place(result[0], target), result[1]
        if name in _MIXING and name != "gru":
            return result
        if name in ("as_tensor", "asarray") and result is arguments[0] and target != (gpu or CPU):
            result = result.clone()
        if target.type == "cuda" or not self.in_backward or not inputs or CPU in map(_mark, inputs):
            _place(result, target)
        return result

    def _check(self, name, gpu, arguments, inputs):
        self.used.add(name)
        (self.with_tf32 if torch.backends.cuda.matmul.fp32_precision == "tf32" else self.without_tf32).add(name)
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {gpu} device type tensor to numpy. Use Tensor.cpu() first.")
        if name in _MIXING:
            return
        if name in ("__getitem__", "__setitem__") and _mark(arguments[0]) == gpu:
            return  # indices may lie on the host, and an assigned value is copied
        if name == "__setitem__" and not _tensors(arguments[1]):
            return
        # Gradients come out of the engine unmarked, and a number may lie anywhere.
        others = {
            _mark(tensor) or (gpu if self.in_backward else CPU) for tensor in inputs if tensor.ndim and tensor.numel()
        }
        if others := others - {gpu}:
            raise RuntimeError(f"Expected all tensors to be on the same device in {name}: {gpu} and {others.pop()}")

    def _attribute(self, getter, tensor):
        name, device = getter.__self__.__name__, _mark(tensor) or CPU
        answers = {"device": device, "is_cuda": device.type == "cuda", "is_cpu": device == CPU}
        if name in answers and not tensor.is_meta:
            return answers[name]
        return _place(getter(tensor), device) if name == "grad" else getter(tensor)

    def _moved(self, name, tensor, *arguments, **keywords):
        copy, source = keywords.pop("copy", False), _mark(tensor) or CPU
        if name != "to":
            device, dtype = (CPU if name == "cpu" else self._device(arguments[0] if arguments else "cuda")), None
        elif arguments and isinstance(arguments[0], Tensor):
            device, dtype = _mark(arguments[0]) or CPU, arguments[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*arguments, **keywords)
            device = source if device is None else self._device(device)
        if device.type == "meta" or tensor.is_meta:
            return tensor.to(*arguments, **keywords)
        is_pinned = hasattr(tensor.untyped_storage(), "is_simulated_pinned")
        self.asynchronous_copies += device.type == "cuda" and is_pinned and keywords.get("non_blocking", False)
        return _place(tensor.to(dtype or tensor.dtype, copy=copy or device != source), device)

    def _backward(self, loss, gradient=None, retain_graph=None, create_graph=False, inputs=None):
        """With this mode on, so that it also sees tern's own backward functions and recomputed chunks."""
        seed = torch.ones_like(loss) if gradient is None else gradient
        with self, patch.object(self, "in_backward", True):
            torch.autograd.Variable._execution_engine.run_backward(
                (loss,), (seed,), bool(retain_graph), False, (), allow_unreachable=True, accumulate_grad=True
            )

    def _device(self, given):
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
        return torch.device("cuda", self.current) if device == torch.device("cuda") else device


@contextmanager
def simulated_gpus(*names, capability=(9, 0)):
    """Within the block, torch sees a GPU for each of these names. It has the kernels of its build for CUDA 13."""
    from pytorch_lightning.strategies import DDPStrategy

    mode, autocast, init_group = SimulatedCuda(), torch.autocast.__init__, dist.init_process_group

    def set_device(device):
        mode.current = mode._device(device).index
        assert mode.current < len(names), "invalid device ordinal"

    def name_of(device=None):
        return names[mode._device("cuda" if device is None else device).index]

    def on_cpu(self, device_type, *arguments, **keywords):
        autocast(self, "cpu", *arguments, **keywords)

    def by_gloo(backend, *arguments, device_id):
        assert (backend, device_id) == ("nccl", mode._device("cuda"))
        init_group("gloo", *arguments)

    def pin(tensor, *_):
        """Not left to the mode, which other threads do not see."""
        assert _mark(tensor) in (None, CPU), "only a tensor on the host can be pinned"
        tensor.untyped_storage().is_simulated_pinned = True
        return tensor

    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: len(names),
        "current_device": lambda: mode.current,
        "set_device": set_device,
        "get_device_name": lambda device=None: f"simulated GPU {name_of(device)}",
        "get_device_properties": lambda device=None: SimpleNamespace(uuid=name_of(device)),
        "get_device_capability": lambda device=None: capability,
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"],
        "mem_get_info": lambda device=None: (2**33, 2**33),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or capability >= (8, 0),
        "is_current_stream_capturing": lambda: False,
        "default_generators": [torch.default_generator] * len(names),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "get_rng_state_all": list,
        "set_rng_state": lambda state, device=None: None,
        "set_rng_state_all": lambda states: None,
        "device": lambda device: nullcontext(),
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **cuda))
        stream = SimpleNamespace(is_capturing=lambda: False)
        stack.enter_context(patch.multiple(torch.accelerator, current_stream=lambda: stream, is_available=bool))
        # It records its tensors' devices where this mode is off, and compares them where it is on.
        stack.enter_context(
            patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda tensor: {"shape": tensor.shape})
        )
        stack.enter_context(patch.object(torch.autocast, "__init__", on_cpu))
        stack.enter_context(patch.object(Tensor, "pin_memory", pin))
        stack.enter_context(patch.object(dist, "init_process_group", by_gloo))
        stack.enter_context(patch.object(DDPStrategy, "determine_ddp_device_ids", lambda _: None))
        yield stack.enter_context(mode)


if __name__ == "__main__":
    from tern.cli.app import main
    from tern.runtime import torchrun

    def simulated_rank():
        return ["-m", "tests.simulated_cuda", *sys.orig_argv[3:]]

    gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    with patch.object(torchrun, "_python_arguments", simulated_rank), simulated_gpus(*gpus) as simulation:
        try:
            main()
        finally:
            if "GPU_LOG" in os.environ and "linear" in simulation.used:  # a folder, to note which GPUs have worked
                Path(os.environ["GPU_LOG"], gpus[simulation.current]).touch()
