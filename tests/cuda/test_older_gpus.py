"""A T4 trains in fp16, with a real gradient scaler. A GPU that torch has no kernels for is left alone."""

import pytest
import pytorch_lightning as pl
import torch

import tern as library
from tern.runtime import devices
from tests.simulated_cuda import simulated_gpus
from tests.support import assert_same_first_step, logged, weights_of

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU"),
    pytest.mark.filterwarnings("ignore:.*pin_memory"),
]
T4, V100, GTX_1080 = (7, 5), (7, 0), (6, 1)
ON_GPU = ["trainer.accelerator=auto", "data.workers=0"]
FP16 = "trainer.precision=16-mixed"
FIRST_SCALE = 2**14 / 8  # for a batch of 8


def checkpoint_of(run):
    return torch.load(run / "last.ckpt", weights_only=True)


class Overflow(pl.Callback):
    """Makes a gradient infinite in these steps, and notes the norm of all that the optimiser is about to get."""

    def __init__(self, steps=()):
        self.steps, self.norms = steps, []

    def on_after_backward(self, trainer, module):
        if trainer.global_step in self.steps:
            next(weight for weight in module.parameters() if weight.grad is not None).grad.fill_(torch.inf)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        gradients = [weight.grad for weight in module.parameters() if weight.grad is not None]
        self.norms.append(float(torch.nn.utils.get_total_norm(gradients)))


@pytest.mark.parametrize("precision", ["auto", "fastest"])
def test_a_t4_trains_in_fp16_and_not_in_emulated_bf16(precision, train, tmp_path):
    with simulated_gpus("T4", capability=T4) as gpu:
        assert "T4 in fp16" in train(*ON_GPU, f"trainer.precision={precision}", "trainer.max_steps=1").err
    assert "_amp_foreach_non_finite_check_and_unscale_" in gpu.used
    assert checkpoint_of(tmp_path / "run")["Fp16Precision"]["scale"] == FIRST_SCALE


@pytest.mark.parametrize(
    "settings",
    [
        ["optim.clip=null"],
        ["optim.clip=5"],
        ["optim.clip=5", "+optim._target_=torch.optim.Adam"],  # not fused
        ["optim.clip=null", "trainer.chunk_size=3", "model=tern"],
    ],
    ids=" ".join,
)
def test_an_fp16_step_has_the_gradients_of_fp32(settings, train, tmp_path):
    settings = [*settings, "model.dropout=0", "trainer.max_steps=1", "loss.warmup_epochs=1"]
    train(*settings, out="fp32")
    train(*settings, FP16)
    assert_same_first_step(tmp_path / "run", tmp_path / "fp32", 0.03)


def test_a_loss_gets_its_scores_in_fp32(train_here):
    seen = set()

    class Loss(torch.nn.Module):
        def forward(self, scores, positives):
            seen.add(scores.dtype)
            return -scores.log_softmax(1)[positives].sum()

    train_here("~loss", FP16, "trainer.max_steps=1", loss=Loss())
    assert seen == {torch.float32}


def test_an_overflow_skips_its_step_and_a_resumed_run_keeps_the_scale(train_here, tmp_path):
    def run(out, steps, *more):
        overflow = Overflow([1])
        train_here(*more, f"trainer.max_steps={steps}", "trainer.log_every_n_steps=1", out=out, callbacks=[overflow])
        return overflow.norms

    run("resumed", 1, FP16)
    after_one = weights_of(tmp_path / "resumed")
    run("resumed", 2, FP16)
    torch.testing.assert_close(weights_of(tmp_path / "resumed"), after_one, atol=0, rtol=0)
    run("resumed", 4, FP16)
    norms, exact_norms = run("unbroken", 4, FP16), run("fp32", 1)

    torch.testing.assert_close(weights_of(tmp_path / "resumed"), weights_of(tmp_path / "unbroken"), atol=0, rtol=0)
    assert checkpoint_of(tmp_path / "resumed")["Fp16Precision"]["scale"] == FIRST_SCALE / 2
    assert norms[0] == pytest.approx(exact_norms[0], rel=0.03)
    train_here("trainer.max_steps=4", "trainer.log_every_n_steps=1", out="no overflow")
    assert logged(tmp_path / "resumed", "train/lr") == logged(tmp_path / "no overflow", "train/lr")


def test_a_run_that_only_overflows_is_refused_and_continues_in_fp32(train_here, tmp_path):
    with pytest.raises(library.TernError, match=r"keep overflowing in fp16.*trainer\.precision=32-true"):
        train_here(FP16, "trainer.max_epochs=4", callbacks=[Overflow(range(1000))])
    train_here("trainer.precision=32-true", "trainer.max_epochs=4")
    assert "Fp16Precision" not in checkpoint_of(tmp_path / "run")


def test_a_model_that_overflows_in_fp16_is_told_to_use_fp32(train_here):
    class Huge(pl.Callback):
        def on_train_start(self, trainer, module):
            for weight in module.model.image.parameters():
                weight.detach().mul_(1e4)

    with pytest.raises(library.TernError, match=r"The loss is nan at step 1\..*trainer\.precision=32-true"):
        train_here(FP16, "trainer.max_steps=1", callbacks=[Huge()])


@pytest.mark.parametrize("capability", [V100, GTX_1080])
def test_a_gpu_without_kernels_gives_a_warning_and_the_cpu(capability, train, siglip, caplog):
    with simulated_gpus("A", capability=capability) as gpu:
        devices._warn_of_unused_gpu.cache_clear()
        assert library.load(siglip).encode_texts(["a dog"]).vectors.is_cpu
        assert "GPU IS NOT USED" in caplog.text
        with pytest.raises(library.TernError, match=r"`device` is cuda, .* no kernels .*cu126"):
            library.load(siglip, "cuda")

        devices._warn_of_unused_gpu.cache_clear()
        said = train(*ON_GPU, "trainer.max_steps=1").err
        assert said.count("cu126") == 1
        assert "Running on the CPU in fp32" in said
        refusal = train("trainer.accelerator=cuda", out="refused", status=1).err
        assert (refusal.count("\n"), refusal.count("cu126")) == (1, 1)
    assert "linear" not in gpu.used


@pytest.mark.parametrize(
    ("build", "capabilities", "usable"),
    [
        ("sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90", [GTX_1080, V100, (8, 9)], 3),
        ("sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90", [(12, 0)], 0),
        ("sm_75 sm_80 sm_90a sm_100", [(10, 3), (9, 0), T4, V100], 3),
        ("sm_75 sm_120 compute_120", [(13, 0)], 1),
        ("gfx90a gfx942", [(9, 4)], 1),
    ],
)
def test_which_gpus_a_build_runs_on(build, capabilities, usable, monkeypatch):
    with simulated_gpus(*"ABCD"[: len(capabilities)]), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_arch_list", build.split)
        patch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        assert devices.usable_gpus() == usable
