import json
import re
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.nn.functional import interpolate

import tern as library
from tern.backbones.traceable import FILTERS, resize, run_resize
from tern.backbones.transforms import FixedResize
from tern.data.store import FeatureSpec
from tern.export.onnx_sequence import PaddedSequences
from tern.models.architecture import build_model
from tern.models.settings import HEADS
from tests.export.runs import fused_model, save_run, scene_store
from tests.support import ROOT, finish, save_dual_encoder, start, tiny_model

TEXTS = ["A RED dog", "tree", "a [SEP] cat", "white boat and " * 30]
# The manual's example, where any other library is missing.
APPLICATION = """
import json, os, sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "tern", "onnx"]))
os.chdir(sys.argv[1])
exec(sys.argv[2])
outputs = [*map(encode_text, json.loads(sys.argv[3])), *map(encode_photo, sys.argv[4:])]
for vectors, *tokens in (encode_texts(json.loads(sys.argv[3])), encode_photos(sys.argv[4:])):
    for row, vector in enumerate(vectors):
        outputs.append([vector, tokens[0][row, : tokens[1][row]]] if tokens else [vector])
        assert not tokens or not tokens[0][row, tokens[1][row] :].any()
print(json.dumps([[array.tolist() for array in output] for output in outputs]))
"""


def features_of(extractor, width=16):
    return FeatureSpec(extractor=str(extractor), width=width, has_boxes=True, has_whole=True)


@pytest.fixture
def photos(tmp_path):
    random = np.random.default_rng(1)
    for name, size in (("boat.jpg", (700, 1301)), ("small.png", (40, 51))):
        Image.fromarray(random.integers(0, 256, (5, 5, 3), np.uint8)).resize(size).save(tmp_path / name)
    return [tmp_path / "boat.jpg", tmp_path / "small.png"]


@pytest.fixture
def run(request, siglip, text_model, tmp_path):
    if request.param == "zero-shot":
        return save_dual_encoder(tmp_path / "clip", "clip")
    if request.param == "fused":
        return save_run(tmp_path / "run", fused_model(scene_store(tmp_path, siglip, 3)))
    if request.param == "fine-tuned":
        settings = {"_target_": HEADS, "pooling": "cls", "unfrozen_layers": 1, "lora_rank": 2, "word_weight": 0.0}
        model = build_model(settings | {"hubness": 0.0, "neighbours": 2, "remembered": 4}, features_of(siglip))
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight.data += 0.1 * torch.randn_like(weight)
        return save_run(tmp_path / "run", model)
    if request.param == "teran":
        features = features_of(save_dual_encoder(tmp_path / "clip", "clip"), 12)
        return save_run(tmp_path / "run", tiny_model(text_model, "MrSw", features))
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 4, 4, 16], depths=[1] * 4, layer_type="basic")
    transformers.ResNetModel(config).save_pretrained(tmp_path / "resnet")
    transformers.ViTImageProcessor().save_pretrained(tmp_path / "resnet")
    return save_run(tmp_path / "run", tiny_model(text_model, "cls", features_of(tmp_path / "resnet")))


@pytest.mark.slow
@pytest.mark.parametrize("run", ["zero-shot", "fused", "fine-tuned", "teran", "tern"], indirect=True)
def test_the_manuals_example_gives_the_runs_vectors(run, photos, tern, tmp_path):
    import onnx

    tern("export", "--model", run, "--onnx", tmp_path / "encoders")
    manual = (ROOT / "docs/model-export.md").read_text()
    example = "".join(re.search(r"## ONNX.*?```python\n(.*?)```.*?```python\n(.*?)```", manual, re.DOTALL).groups())
    said, _ = finish(start("-c", APPLICATION, tmp_path, example, json.dumps(TEXTS), *photos))
    model = library.load(run, "cpu")
    expected = [model.encode_texts([text]) for text in TEXTS] + [model.encode_images([photo]) for photo in photos]
    for (vector, *tokens), encoding in zip(json.loads(said.splitlines()[-1]), 2 * expected, strict=True):
        np.testing.assert_allclose(vector, model._model.for_search(encoding).vectors[0], atol=1e-3)
        np.testing.assert_allclose(tokens, encoding.tokens.values[None] if encoding.tokens else [], atol=1e-3)
    for file in (tmp_path / "encoders").glob("*.onnx"):
        assert str(ROOT).encode() not in file.read_bytes()
        onnx.checker.check_model(file)


@pytest.mark.slow
def test_a_model_of_ready_features_takes_those(text_model, store, tern, tmp_path):
    import onnxruntime

    run = save_run(tmp_path / "run", tiny_model(text_model, "MwSr"))
    assert "takes those" in tern("export", "--model", run, "--onnx", tmp_path / "encoders").err
    assert json.loads((tmp_path / "encoders/onnx.json").read_text())["pooling"] == "MwSr"
    tern("export", store.folder, "--model", run, "--split", "all", "--tokens", "--out", tmp_path / "all.npz")
    rows, expected = store.region_rows(np.array([0])), np.load(tmp_path / "all.npz")
    inputs = {"features": store.features[rows].astype(np.float32), "boxes": store.boxes[rows].astype(np.float32)}
    vector, regions = onnxruntime.InferenceSession(tmp_path / "encoders/image.onnx").run(None, inputs)
    np.testing.assert_allclose(vector, expected["images"][0], atol=1e-5)
    np.testing.assert_allclose(regions, expected["regions"][: len(rows)], atol=1e-5)
    batch = {name: np.stack([array, array[::-1]]) for name, array in inputs.items()}
    session = onnxruntime.InferenceSession(tmp_path / "encoders/image_batch.onnx")
    vectors, _, counts = session.run(None, batch | {"lengths": np.array([len(rows), 1])})
    np.testing.assert_allclose(vectors[0], expected["images"][0], atol=1e-5)
    assert counts.tolist() == [len(rows), 1]


@pytest.mark.slow
def test_a_tower_that_cannot_be_traced_for_batches_still_encodes_one_item(text_model, tern, tmp_path):
    towers = {
        "image_tower": {"_target_": "tests.own_parts.FirstTwo"},
        "text_tower": {"_target_": "tests.own_parts.MeanWord"},
    }
    run = save_run(tmp_path / "run", tiny_model(text_model, **towers))
    said = tern("export", "--model", run, "--onnx", tmp_path / "encoders", "--trust-code").err
    assert "There is no image_batch.onnx" in said
    assert {file.stem for file in (tmp_path / "encoders").glob("*.onnx")} == {"image", "text", "text_batch"}


@pytest.mark.slow
def test_what_cannot_be_exported_is_refused_and_nothing_is_written(
    detr, siglip, text_model, tern, tmp_path, monkeypatch
):
    def refusal(model, out=tmp_path / "encoders"):
        said = tern("export", "--model", model, "--onnx", out, status=1).err.splitlines()[-1]
        assert not list(tmp_path.glob("*encoders*"))
        return said

    detected = save_run(tmp_path / "detected", tiny_model(text_model, features=features_of(detr, 4)))
    assert f"backbone {detr} cannot be exported" in refusal(detected)
    assert "at a fixed image size" in refusal(save_dual_encoder(tmp_path / "naflex", "siglip2"))
    assert "is not a tern onnx" in refusal(siglip, out=detected)
    monkeypatch.setattr(PaddedSequences, "last", PaddedSequences.first)
    assert "vectors differ from the model's" in refusal(siglip)
    monkeypatch.setattr(PaddedSequences, "last", lambda self: self.lengths)
    assert "reads `lengths`" in refusal(siglip)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "onnx extra: pip install" in refusal(siglip)


def padded_noise(sizes):
    """The padding is noise too, which must not show."""
    shape = (len(sizes), *np.max(sizes, axis=0), 3)
    photos = torch.randint(256, shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    return photos, [photo[:height, :width] for photo, (height, width) in zip(photos, sizes, strict=True)]


@pytest.mark.parametrize("resample", FILTERS)
def test_resizing_gives_pillows_and_torchvisions_own_pixels(resample):
    sizes = [(300, 400), (267, 56), (31, 20), (1, 1), (1200, 113)]
    padded, photos = padded_noise(sizes)
    by_pillow = [np.array(Image.fromarray(photo.numpy()).resize((56, 70), resample)) for photo in photos]
    mode = resample.name.lower()
    by_torch = [interpolate(photo.permute(2, 0, 1)[None], (70, 56), mode=mode, antialias=True) for photo in photos]
    arguments = (padded, torch.tensor(sizes), torch.tensor([(70, 56)] * len(sizes)), (70, 56), resample)
    np.testing.assert_array_equal(resize(*arguments, as_pillow=True), by_pillow)
    np.testing.assert_array_equal(resize(*arguments, as_pillow=False).permute(0, 3, 1, 2), torch.cat(by_torch))


@pytest.mark.parametrize(("size", "crop"), [(20, (16, 16)), (13, (16, 16)), ((20, 30), (16, 17)), (None, (16, 16))])
def test_each_photo_of_a_batch_is_cropped_as_it_is_alone(size, crop):
    sizes = [(90, 41), (33, 70), (9, 50), (20, 20)]
    padded, photos = padded_noise(sizes)
    transform = FixedResize(size, Image.Resampling.BICUBIC, crop)
    expected = torch.stack([transform(Image.fromarray(photo.numpy()))["pixels"] for photo in photos])
    np.testing.assert_array_equal(run_resize(transform, padded, torch.tensor(sizes)), expected)


def test_the_tokenizer_file_lower_cases_and_cuts_as_tern_does(tmp_path):
    from tern.backbones.tokenizer import Tokenizer
    from tern.export.onnx_tokenizer import standalone_tokenizer

    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "dog", "οδος", "[", "sep", "]"]
    transformers.BertTokenizer({piece: n for n, piece in enumerate(pieces)}, do_lower_case=False).save_pretrained(
        tmp_path
    )
    tokenizer = Tokenizer(str(tmp_path), 7, lower_case=True)
    text = "DOG ΟΔΟΣ [SEP] dog"
    assert (
        standalone_tokenizer(tokenizer).encode(text).ids == tokenizer([text]).values.tolist() == [2, 5, 6, 7, 8, 9, 3]
    )


@pytest.mark.slow
def test_encoders_cut_their_vectors_as_the_exported_file_does(text_model, store, tern, tmp_path):
    import onnxruntime

    run = save_run(tmp_path / "run", tiny_model(text_model, "cls"))
    tern("export", "--model", run, "--onnx", tmp_path / "encoders", "--dimensions", 4)
    tern("export", store.folder, "--model", run, "--split", "all", "--dimensions", 4, "--out", tmp_path / "all.npz")
    rows, expected = store.region_rows(np.array([0])), np.load(tmp_path / "all.npz")
    inputs = {"features": store.features[rows].astype(np.float32), "boxes": store.boxes[rows].astype(np.float32)}
    vector, *_ = onnxruntime.InferenceSession(tmp_path / "encoders/image.onnx").run(None, inputs)
    assert vector.shape[-1] == 4
    np.testing.assert_allclose(vector, expected["images"][0], atol=1e-5)
