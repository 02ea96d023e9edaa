"""Every model, loss and command on a simulated GPU gives what it gives on the CPU."""

import json
import shutil

import numpy as np
import pytest
import torch

import tern as library
from tern.backbones.feed import PhotoFeed
from tern.backbones.image import ImageBackbone
from tern.data.precision import recorded_precision
from tern.data.scenes import draw_scenes
from tern.data.store import STORE
from tern.index.queries import Query, SearchOptions
from tern.io.photo_workers import InputSize
from tern.runtime import devices
from tern.runtime.tf32 import with_tf32
from tests.simulated_cuda import simulated_gpus
from tests.support import assert_same_first_step, logged, save_dual_encoder
from tests.training.test_distributed import EXACT, STEPS

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU"),
    pytest.mark.filterwarnings("ignore:.*pin_memory"),
]
ON_GPU = ["trainer.accelerator=auto", "data.workers=0"]
HEADS = ["experiment=siglip2", "data.batch_size=8", "model.remembered=8", "model.neighbours=2", "trainer.max_steps=1"]
READ_PHOTOS = ("unfrozen/last.ckpt", "siglip2")
CASES = STEPS | {
    pooling: [f"model.pooling={pooling}", "loss.warmup_epochs=0"] for pooling in ("MwSr", "Symm", "MrAVGw")
}


@pytest.fixture
def gpu():
    with simulated_gpus("A") as simulation:
        yield simulation


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    draw_scenes(folder := tmp_path_factory.mktemp("drawn") / "scenes", {"train": 4, "val": 3, "test": 3})
    return folder


def test_the_simulation_refuses_what_cuda_refuses(gpu):
    layer, host = torch.nn.Linear(2, 2).to("cuda"), torch.ones(2, 2)
    assert layer(host.cuda()).device == torch.device("cuda", 0)
    assert (host.cuda() * torch.tensor(2.0))[torch.tensor([0])].cpu().numpy().tolist() == [[2, 2]]
    for mistake in (lambda: layer(host), lambda: torch.from_numpy(np.ones(2)) + host.cuda(), host.cuda().numpy):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mistake()

    class Careless(torch.autograd.Function):
        @staticmethod
        def forward(ctx, values):
            ctx.save_for_backward(values)
            return values * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0] * torch.ones(2)

    with pytest.raises(RuntimeError, match="same device"):
        Careless.apply(layer(host.cuda())).sum().backward()


@pytest.mark.parametrize("name", CASES)
def test_a_step_equals_the_cpus(name, train, tmp_path):
    settings = [*EXACT, *CASES[name], "trainer.max_steps=1"]
    train(*settings, out="cpu")
    with simulated_gpus("A") as gpu:
        said = train(*settings, *ON_GPU, "trainer.precision=32-true").err
    assert "Running on simulated GPU A in fp32, as 1 rank." in said
    assert "_fused_adamw_" in gpu.used
    assert not gpu.with_tf32
    assert_same_first_step(tmp_path / "run", tmp_path / "cpu")


@pytest.mark.slow
def test_bf16_trains_with_tf32_and_workers_and_resumes(gpu, train, tmp_path):
    settings = ["trainer.accelerator=auto", "loss.warmup_epochs=9"]
    assert "in bf16" in train(*settings).err
    assert "Continuing" in train(*settings, "trainer.max_epochs=4").err
    losses = list(logged(tmp_path / "run", "train/loss").values())
    assert losses[-1] < losses[0]
    assert "linear" in gpu.with_tf32
    assert "mm" in gpu.without_tf32  # validation's cosines
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("kind", ["siglip", "siglip2", "clip", "detr", "grid"])
def test_extractors_give_the_cpus_store(kind, scenes, detr, tern, tmp_path):
    model = detr if kind == "detr" else tmp_path / "model"
    if kind == "grid":
        from transformers import ViTConfig, ViTImageProcessor, ViTModel

        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        ViTModel(ViTConfig(image_size=32, patch_size=4, **sizes)).save_pretrained(model)
        ViTImageProcessor(size=32).save_pretrained(model)
    elif kind != "detr":
        save_dual_encoder(model, kind)
    tern("prepare", scenes, "--extractor", model, "--out", tmp_path / "cpu")
    with simulated_gpus("A") as gpu:
        tern("prepare", scenes, "--extractor", model, "--precision", "fp32", "--out", tmp_path / "gpu")
        tern("prepare", scenes, "--extractor", model, "--out", tmp_path / "auto")
    assert "linear" in gpu.used
    for file in (tmp_path / "cpu").glob("*.npy"):
        np.testing.assert_allclose(np.load(tmp_path / "gpu" / file.name), np.load(file), atol=1e-2)
        np.testing.assert_allclose(np.load(tmp_path / "auto" / file.name), np.load(file), atol=0.1)
    assert recorded_precision(STORE, tmp_path / "auto") == ("fp32" if kind == "detr" else "bf16")


@pytest.mark.parametrize(("precision", "workers"), [("auto", "0"), pytest.param("fp16", "2", marks=pytest.mark.slow)])
def test_photos_reach_a_gpu_from_pinned_memory_and_in_half_precision(precision, workers, scenes, siglip, monkeypatch):
    files = sorted(scenes.glob("*.jpg"))
    exact = library.load(siglip).encode_images(files).vectors
    monkeypatch.setenv("TERN_WORKERS", workers)
    with simulated_gpus("A") as gpu:
        vectors = library.load(siglip, precision=precision).encode_images(files).vectors
        assert (vectors.device.type, vectors.dtype, gpu.asynchronous_copies) == ("cuda", torch.float32, 1)
        assert 0 < (vectors.cpu() - exact).abs().max() < 0.02
        with pytest.raises(library.TernError, match=r"This GPU cannot encode in int8\. Choose bf16 or fp16 or fp32"):
            library.load(siglip, precision="int8")


@pytest.mark.parametrize(("gigabytes", "side", "size"), [(80, 224, 256), (8, 224, 32), (80, 384, 64), (1, 800, 8)])
def test_a_batch_fits_the_gpus_free_memory(gigabytes, side, size, gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (gigabytes * 2**30, 2**40))
    backbone = ImageBackbone()
    backbone.input_size = InputSize(side, side)
    assert PhotoFeed([backbone], torch.device("cuda")).batch_size == size


@pytest.mark.slow
@pytest.mark.usefixtures("tiny_defaults", "spacy_model")
def test_every_command_gives_the_cpus_answers(scenes, tern, train, tmp_path, monkeypatch):
    def answers(folder):
        folder.mkdir()
        monkeypatch.chdir(folder)
        monkeypatch.setenv("TERN_CACHE", str(folder / "cache"))
        tern("prepare", scenes, "--precision", "fp32", "--graphs", "--out", "store")
        exact, found = [*ON_GPU, "trainer.precision=32-true"], []
        train(*exact, *EXACT, "trainer.max_steps=1", data="store", out=folder / "teran")
        for name, more in {"heads": [], "single": ["model=tern"], "unfrozen": ["model.unfrozen_layers=1"]}.items():
            tern("train", "data.path=store", f"out={name}", *HEADS, *exact, *more)
        for run in ("teran", "heads/last.ckpt", "single/last.ckpt", "unfrozen/last.ckpt", "siglip2"):
            for protocol in ("full", "i2i"):
                options = [f"protocol={protocol}", "rerank=graph", "relevance=[rouge_l]", "save_scores=true"]
                tern("evaluate", f"checkpoint={run}", "data.path=store", "out=results", *options)
                found += np.load("results/scores.npy").flatten().tolist()
            tern("export", "store", "--model", run, "--out", "vectors.npz")
            shutil.rmtree("index", ignore_errors=True)
            source = [scenes if run == "siglip2" else "store"]
            if run in READ_PHOTOS:
                source += ["--precision", "fp32"]
            tern("index", *source, "--model", run, "--graphs", "--out", "index")
            for query in (["a red boat"], ["--image", scenes / "0000.jpg"]):
                hits = json.loads(tern("search", "index", *query, "--rerank", "graph", "--json").out)
                found += [hit["score"] for hit in hits]
            searcher, model = library.Index.open("index")._searcher, library.load(run, precision="fp32")
            ((hit,),) = searcher.search(
                [Query(text="a red boat")], SearchOptions(k=1, words=searcher.snapshot.matches_words)
            )
            found += [match.cosine for match in hit.words or ()]
            found += model.score(model.encode_texts(["a boat"]), model.encode_images([scenes / "0000.jpg"]))[0].tolist()
        return found

    expected = answers(tmp_path / "cpu")
    with simulated_gpus("A") as gpu:
        assert answers(tmp_path / "gpu") == pytest.approx(expected, abs=5e-3)
    assert "conv2d" in gpu.used


def test_evaluation_turns_tf32_off(gpu, train, tern, store, tmp_path):
    train("trainer.max_steps=1")
    with with_tf32():
        tern(
            "evaluate", f"checkpoint={tmp_path / 'run'}", f"data.path={store.folder}", f"out={tmp_path}", "relevance=[]"
        )
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert "mm" in gpu.used - gpu.with_tf32


def test_out_of_memory_names_the_setting(gpu, train, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 1 GiB free. Also this.")

    monkeypatch.setattr("tern.training.module.batch_loss", fail)
    said = train(*ON_GPU, status=1).err
    assert "Tried to allocate 2.00 GiB. GPU 0 has 1 GiB free. Give trainer.chunk_size=4 or less" in said


def test_more_devices_than_gpus_are_refused(gpu, train):
    assert "sees 1 GPU." in train(*ON_GPU, "trainer.devices=2", status=1).err


def test_a_gpu_that_torch_cannot_use_is_a_warning(train, tmp_path, monkeypatch):
    def old_driver():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "init", old_driver)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    devices._warn_of_unused_gpu.cache_clear()
    assert "warning" not in train("trainer.max_steps=1", "validation.images=null", out="asked").err.split("\n")[0]
    first = train("trainer.max_steps=1", "trainer.accelerator=auto").err.split("\n")[0]
    assert first.startswith("warning: THIS MACHINE'S GPU IS NOT USED")
    assert "driver on your system is too old" in first
    assert "too old" in train("trainer.accelerator=cuda", out="refused", status=1).err
