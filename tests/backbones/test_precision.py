"""Encoding in fewer bits on a CPU, and how stores and indexes remember it."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import tern as library
from tern.backbones import precision as module
from tern.backbones.precision import run_in
from tern.data.batches import ImageBatch, PixelBatch
from tern.data.ragged import Ragged
from tern.data.scenes import draw_scenes
from tern.errors import TernError
from tern.runtime.cpu_kernels import CpuKernels, cpu_precisions

pytestmark = pytest.mark.skipif(
    "int8" not in cpu_precisions() or torch.cuda.is_available(), reason="needs an x86 CPU, and no GPU"
)


@pytest.fixture
def scenes(tmp_path):
    draw_scenes(tmp_path / "scenes", {"train": 2, "val": 1, "test": 1})
    return tmp_path / "scenes"


def error_of(precision, tokens, weight, bias):
    """Each token's, as a fraction of its length."""
    with CpuKernels(precision), torch.no_grad():
        outputs = F.linear(tokens, weight, bias)
    exact = F.linear(tokens.double(), weight.double(), None if bias is None else bias.double())
    return (outputs - exact).norm(dim=-1) / exact.norm(dim=-1)


@pytest.mark.parametrize(("precision", "least", "most"), [("bf16", 1e-4, 1e-2), ("int8", 1e-3, 0.04)])
@pytest.mark.parametrize("width", [64, 50])
def test_a_layer_is_as_exact_as_its_bits_allow(precision, least, most, width):
    if precision not in cpu_precisions():
        pytest.skip(f"this CPU has no {precision}")
    torch.manual_seed(0)
    weight = torch.randn(48, width)
    tokens = (torch.randn(2, width, 50) * torch.logspace(-2, 2, 50)).mT  # of very different lengths, and not contiguous
    for bias in (None, torch.randn(48) / 10):
        assert least < error_of(precision, tokens, weight, bias).max() < most


def test_int8_keeps_small_channels_beside_a_large_one(monkeypatch):
    torch.manual_seed(0)
    tokens, weight = torch.randn(1, 50, 64), torch.randn(48, 64)
    tokens[..., 0], weight[:, 0] = 100, 0
    mixed = error_of("int8", tokens, weight, None).mean()
    monkeypatch.setattr("tern.runtime.cpu_kernels._ROTATED_CHANNELS", 1)
    most = 0.8 if torch.cpu._is_vnni_supported() else 0.9  # without VNNI, the weights have a bit less
    assert mixed < most * error_of("int8", tokens, weight.clone(), None).mean()


def test_int8_follows_changed_weights_and_tokens_and_bears_zeros():
    tokens, weight = torch.ones(1, 50, 32), torch.ones(2, 32)
    with CpuKernels("int8"):
        sums = [F.linear(tokens, weight), F.linear(tokens, weight.mul_(2)), F.linear(tokens.zero_(), weight)]
    assert [float(total.mean()) for total in sums] == pytest.approx([32, 64, 0], rel=1e-3)


class Layer(torch.nn.Linear):
    def forward(self, photos):
        return ImageBatch(Ragged.of(super().forward(torch.stack([photo["tokens"] for photo in photos]))))


@torch.no_grad()
def test_a_network_that_int8_spoils_or_cannot_help_is_named(caplog):
    torch.manual_seed(0)
    layer, tokens = Layer(32, 32, bias=False), torch.randn(1, 32).repeat(50, 1)
    layer.weight[:, 0], tokens[:, 0] = 0, 1e5
    with pytest.raises(TernError, match="none that it applies to"):
        run_in("int8", layer, PixelBatch.of([{"tokens": tokens[:2]}]))
    run_in("int8", layer, PixelBatch.of([{"tokens": tokens}]))
    assert "suffers from int8" in caplog.text


def test_onednn_runs_only_in_a_precision_that_asks_for_it(siglip):
    def private_operators(precision):
        model = library.load(siglip, precision=precision)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
            model.encode_images([Image.new("RGB", (60, 60))])
            model.encode_texts(["a dog"])
        return {event.name for event in profile.events() if event.name.startswith(("mkldnn::", "onednn::"))}

    assert private_operators("auto") == private_operators("fp32") == set()
    assert "onednn::qlinear_pointwise" in private_operators("int8")


def recorded(folder):
    return json.loads((folder / f"{folder.name}.json").read_text())["precision"]


def test_a_store_records_and_remembers_its_precision(scenes, siglip, tern, tmp_path):
    def prepare(*options):
        tern("prepare", scenes, "--extractor", siglip, "--out", tmp_path / "store", *options)
        return recorded(tmp_path / "store"), np.load(tmp_path / "store/whole.npy").astype(float)

    names, (exact, rounded, again) = zip(prepare(), prepare("--precision", "int8"), prepare(), strict=True)
    assert names == ("fp32", "int8", "int8")
    assert 0 < np.abs(rounded - exact).max() < 0.05 * np.abs(exact).max()
    np.testing.assert_array_equal(again, rounded)
    arguments = ("index", tmp_path / "store", "--model", siglip, "--out", tmp_path / "index")
    assert "encoded already" in tern(*arguments, "--precision", "fp32", status=1).err
    tern(*arguments)
    assert recorded(tmp_path / "index") == "int8"


def test_an_index_remembers_its_precision_and_is_never_less_exact_than_it_says(
    scenes, siglip, tern, tmp_path, monkeypatch
):
    def encoded(*options):
        runs.clear()
        tern("index", scenes, "--model", siglip, "--out", index, *options)
        return runs, recorded(index)

    runs, index = [], tmp_path / "index"
    monkeypatch.setattr(
        "tern.backbones.photos.run_in", lambda name, *rest: runs.append((name, len(rest[1]))) or run_in(name, *rest)
    )
    assert encoded("--precision", "int8") == ([("int8", 4)], "int8")
    shutil.copy(scenes / "0000.jpg", scenes / "a.jpg")
    assert encoded() == ([("int8", 1)], "int8")
    library.Index.open(index).add([(scenes / "a.jpg").read_bytes()], ["added"])
    assert runs == [("int8", 1)] * 2
    shutil.copy(scenes / "0000.jpg", scenes / "b.jpg")
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(module, "cpu_precisions", lambda: ["fp32"])
        assert encoded() == ([("fp32", 1)], "int8")
    assert encoded("--precision", "fp32") == ([("fp32", 4), ("fp32", 2)], "fp32")
    assert encoded("--precision", "int8") == ([], "int8")


def test_a_precision_that_cannot_be_had_is_refused(scenes, siglip, detr, tern, tmp_path):
    def refusal(*arguments):
        return tern(*arguments, "--out", tmp_path / "out", status=1).err

    assert "must be one of auto, fp32, fp16, bf16, int8; got 'int4'" in refusal("index", scenes, "--precision", "int4")
    assert "This CPU cannot encode in fp16" in refusal("index", scenes, "--model", siglip, "--precision", "fp16")
    assert "A detector cannot encode in int8" in refusal("prepare", scenes, "--extractor", detr, "--precision", "int8")
    assert not (tmp_path / "out").exists()
