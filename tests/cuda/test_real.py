"""What only a real GPU can show. `make gpu` runs these."""

import numpy as np
import pytest
import torch

import tern as library
from tern.training.losses.hinge import HingeLoss
from tern.training.step import batch_loss
from tests.support import (
    assert_caching_repeats_dropout,
    assert_same_first_step,
    batches_for,
    finish,
    logged,
    start,
    tiny_model,
    tiny_overrides,
)

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]
EXACT = ["model.dropout=0", "optim.clip=null", "trainer.max_steps=1"]
ONE_GPU = ["trainer.accelerator=cuda", "trainer.devices=1"]
FP32 = 1e-3  # the two devices add up in different orders


@pytest.mark.parametrize("compiled", ["false", "true"])
@pytest.mark.parametrize("model", ["tern", "teran"])
def test_a_gpu_step_equals_a_cpu_step(model, compiled, train, tmp_path):
    train(*EXACT, f"model={model}", out="cpu")
    train(*EXACT, f"model={model}", *ONE_GPU, "trainer.precision=32-true", f"trainer.compile={compiled}", out="gpu")
    assert_same_first_step(tmp_path / "gpu", tmp_path / "cpu", FP32)


def test_an_fp16_step_has_the_clipped_gradients_of_fp32(train, tmp_path):
    settings = ["model.dropout=0", "optim.clip=5", "trainer.max_steps=1", "loss.warmup_epochs=1"]
    train(*settings, out="cpu")
    train(*settings, *ONE_GPU, "trainer.precision=16-mixed", out="gpu")
    assert_same_first_step(tmp_path / "gpu", tmp_path / "cpu", 0.03)


@pytest.mark.parametrize("compiled", ["false", "true"])
def test_a_callers_tf32_changes_no_vector(compiled, train, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    train(*ONE_GPU, "trainer.max_steps=1", f"trainer.compile={compiled}")
    cpu, gpu = (library.load(tmp_path / "run", device).encode_texts(["red dog"]).vectors for device in ("cpu", "cuda"))
    np.testing.assert_allclose(gpu.cpu(), cpu, atol=1e-5)
    assert torch.backends.fp32_precision == "tf32"


def test_bf16_training_lowers_the_loss_and_its_run_loads_on_a_cpu(train, tmp_path):
    train(*ONE_GPU, "trainer.max_epochs=10", "loss.warmup_epochs=10")
    losses = list(logged(tmp_path / "run", "train/loss").values())
    assert losses[-1] < losses[0]
    cpu, gpu = (library.load(tmp_path / "run", device).encode_texts(["red dog"]).vectors for device in ("cpu", "cuda"))
    np.testing.assert_allclose(gpu.cpu(), cpu, atol=1e-4)


@pytest.mark.parametrize("pooling", ["cls", "MrSw"])
def test_a_step_never_waits_for_the_gpu(pooling, text_model, store):
    model = tiny_model(text_model, pooling, dropout=0.1).cuda()
    batches = batches_for(model, store)
    batch = batches[0].pin_memory()
    assert batch.images.features.values.is_pinned()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", torch.bfloat16):
            loss, _ = batch_loss(batches.model, batch, HingeLoss())
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_gradient_caching_repeats_the_gpus_dropout(text_model, store, monkeypatch):
    assert_caching_repeats_dropout(tiny_model(text_model, dropout=0.3).cuda(), store, monkeypatch)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two GPUs")
def test_two_gpus_give_the_gradients_of_one(text_model, store, train, tmp_path):
    settings = [*EXACT, *ONE_GPU, "trainer.precision=32-true"]
    finish(
        start("train.py", *tiny_overrides(text_model, store.folder, tmp_path / "two", *settings, "trainer.devices=2"))
    )
    train(*settings)
    assert_same_first_step(tmp_path / "two", tmp_path / "run", FP32)
