import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tern.io.photos import load_photo
from tern.errors import TernError
from tern.backbones.image import load_extractor

CPU = torch.device("cpu")


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 255, (height, width, 3), dtype=np.uint8))


@torch.no_grad()
def test_a_window_is_siglips_own_head_over_its_patches(siglip):
    photo = noise(90, 60)
    (regions,) = load_extractor(str(siglip), CPU)([photo])
    model = transformers.SiglipVisionModel.from_pretrained(siglip)
    output = model(**transformers.AutoImageProcessor.from_pretrained(siglip)(photo, return_tensors="pt"))
    patches = output.last_hidden_state.unflatten(1, (14, 14))
    corners = [(x, y) for y in range(0, 12, 2) for x in range(0, 12, 2)]
    expected = torch.cat([model.head(patches[:, y : y + 4, x : x + 4].flatten(1, 2)) for x, y in corners])
    np.testing.assert_allclose(regions.features, expected, atol=1e-5)
    np.testing.assert_allclose(regions.boxes * 14, [(x, y, x + 4, y + 4) for x, y in corners], atol=1e-5)
    np.testing.assert_allclose(regions.whole, output.pooler_output[0], atol=1e-6)


@pytest.mark.parametrize("family", ["vit", "resnet"])
def test_grid_cells_lie_where_their_boxes_say(family, tmp_path):
    if family == "vit":
        config = transformers.ViTConfig(
            hidden_size=8, num_hidden_layers=0, num_attention_heads=1, image_size=48, patch_size=4
        )
        processor = transformers.ViTImageProcessor(size={"height": 48, "width": 48})
    else:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
        processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 96})
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    plain, marked = Image.new("RGB", (600, 120), "grey"), Image.new("RGB", (600, 120), "grey")
    marked.paste("red", (510, 22, 590, 38))  # in the last column of the second row, which a centre crop would lose
    before, after = load_extractor(str(tmp_path), CPU)([plain, marked])
    changed = np.linalg.norm(after.features - before.features, axis=1).argmax()
    assert after.features.shape == (36, 8)
    np.testing.assert_allclose(after.boxes[changed] * 6, [5, 1, 6, 2], atol=1e-5)
    own = transformers.AutoModel.from_pretrained(tmp_path)(**processor(plain, return_tensors="pt")).last_hidden_state
    expected = own[0, 1:].mean(0) if family == "vit" else own[0].mean((1, 2))
    np.testing.assert_allclose(before.whole, expected.detach(), atol=1e-4)


@pytest.mark.hub
def test_detr_finds_the_bear(shared):
    (regions,) = load_extractor("detr", CPU)([load_photo(shared / "data/coco-photos/images/000000000285.jpg")])
    truth = json.loads((shared / "data/coco-photos/instances.json").read_text())
    ((x, y, w, h),) = (item["bbox"] for item in truth["annotations"] if item["image_id"] == 285)
    width, height = next((item["width"], item["height"]) for item in truth["images"] if item["id"] == 285)
    assert regions.features.shape == (36, 2048)
    np.testing.assert_allclose(regions.boxes[0], [x / width, y / height, (x + w) / width, (y + h) / height], atol=0.03)


def test_a_text_model_is_no_extractor(text_model):
    with pytest.raises(TernError, match="not a vision model"):
        load_extractor(str(text_model), CPU)
