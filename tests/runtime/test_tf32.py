"""tern computes in true fp32 whatever its caller has set, and leaves that as it was."""

import threading

import pytest
import torch
from torch import backends

import tern as library
from tern.runtime.tf32 import without_tf32
from tests.simulated_cuda import simulated_gpus

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")
CALLERS = {
    "default": lambda: None,
    "new, for all": lambda: setattr(backends, "fp32_precision", "tf32"),
    "new, for products": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "old": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "old, by name": lambda: torch.set_float32_matmul_precision("high"),
}


@pytest.fixture(autouse=True)
def defaults_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    for switch in (backends, backends.cuda.matmul, backends.mkldnn.matmul):
        switch.fp32_precision = "none"


def settings():
    """All that a caller can read, through either interface."""
    switches = backends, backends.cudnn, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    found = [switch.fp32_precision for switch in switches]
    for read in (torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32):
        try:
            found.append(read())
        except RuntimeError:
            found.append("mixed")
    return found


@pytest.mark.parametrize("caller", CALLERS)
def test_training_validates_exactly_and_leaves_the_callers_setting(caller, train_here):
    from lightning_fabric.accelerators.cuda import _check_cuda_matmul_precision

    _check_cuda_matmul_precision.cache_clear()  # Lightning reads the older switch only once in a process
    CALLERS[caller]()
    before = settings()
    with simulated_gpus("A") as gpu:
        train_here("trainer.accelerator=auto", "data.workers=0", "trainer.max_steps=1")
    assert "linear" in gpu.with_tf32
    assert "mm" in gpu.without_tf32
    assert settings() == before


def test_a_loaded_model_and_an_index_never_use_tf32(siglip, tmp_path):
    from PIL import Image

    (photos := tmp_path / "photos").mkdir()
    Image.new("RGB", (32, 32), "red").save(photo := photos / "red.png")
    backends.fp32_precision = "tf32"
    with simulated_gpus("A") as gpu:
        model = library.load(siglip, precision="fp32")
        model.score(model.encode_texts(["a dog"]), model.encode_images([photo]))
        index = library.Index.build(photos, tmp_path / "index", model=siglip, precision="fp32")
        index.add([photo], ids=["again"])
        assert len(index.search("a dog")) == 2  # as `serve` searches
    assert {"linear", "conv2d"} <= gpu.without_tf32
    assert not {"linear", "conv2d", "matmul", "mm"} & gpu.with_tf32
    assert backends.cuda.matmul.fp32_precision == "tf32"


def test_switches_that_followed_the_general_one_still_do():
    backends.fp32_precision = "tf32"
    with without_tf32():
        pass
    backends.fp32_precision = "ieee"
    assert backends.cuda.matmul.fp32_precision == "ieee"


def test_tf32_stays_off_until_the_last_thread_has_finished():
    backends.cuda.matmul.fp32_precision = "tf32"
    has_entered, may_leave = threading.Event(), threading.Event()

    @without_tf32()
    def search():
        has_entered.set()
        may_leave.wait()

    with without_tf32():
        (other := threading.Thread(target=search, daemon=True)).start()
        has_entered.wait()
    meanwhile = backends.cuda.matmul.fp32_precision
    may_leave.set()
    other.join()
    assert (meanwhile, backends.cuda.matmul.fp32_precision) == ("ieee", "tf32")
