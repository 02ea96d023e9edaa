"""Every kind of CLIP and SigLIP that transformers loads, against transformers' own pixels, vectors and gradients."""

from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

import tern as library
from tern.backbones.family import family_of
from tern.backbones.grid import FeatureGrid
from tern.backbones.preprocessor import Preprocessor
from tern.backbones.transforms import FixedResize
from tern.backbones.tuning import Tuning
from tern.data.batches import ActivationBatch
from tern.errors import TernError
from tests.support import save_tokenizer

TEXTS = ["a red dog and a boat", "tree", "white cat"]
SQUARE = {"size": {"height": 16, "width": 16}}
CROPPED = {"size": {"shortest_edge": 16}, "crop_size": 16}
# For each kind: its model type, changes to its text and vision configs, and its processor with that one's settings.
KINDS = {
    "clip": ("clip", {"hidden_act": "quick_gelu"}, {"hidden_act": "quick_gelu"}, "CLIP", CROPPED),
    "clip of an old config": ("clip", {"eos_token_id": 2, "hidden_act": "gelu"}, {}, "CLIP", CROPPED),
    "clip with unlike towers": (
        "clip",
        {"num_hidden_layers": 1, "hidden_size": 8},
        {},
        "CLIP",
        CROPPED | {"size": {"shortest_edge": 20}},
    ),
    "siglip": ("siglip", {}, {}, "Siglip", SQUARE | {"resample": 2}),
    "siglip with unlike towers": ("siglip", {"hidden_size": 8, "projection_size": 16}, {}, "Siglip", SQUARE),
    "siglip whose patch leaves a rim": ("siglip", {}, {"patch_size": 5}, "Siglip", SQUARE),
    "siglip that reads no rim": ("siglip", {}, {"patch_size": 5}, "Siglip", {"size": {"height": 15, "width": 15}}),
    "naflex": ("siglip2", {}, {"num_patches": 16}, "Siglip2", {"patch_size": 4, "max_num_patches": 23}),
}


def noise(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8))


PHOTOS = [noise(50, 31), noise(9, 40), noise(33, 33), noise(1001, 700)]


def save_kind(folder, model_type, text, vision, processor, settings):
    words = save_tokenizer(folder)
    end = 3
    if text.get("eos_token_id") == 2:  # transformers then pools the highest id, which in CLIP's vocabulary ends a text
        vocabulary = transformers.AutoTokenizer.from_pretrained(folder).get_vocab()
        last = max(vocabulary, key=vocabulary.get)
        transformers.BertTokenizer(vocabulary | {"[SEP]": words - 1, last: end}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 3, "num_attention_heads": 2}
    text = sizes | {"vocab_size": words, "max_position_embeddings": 12, "eos_token_id": end, "bos_token_id": 2} | text
    vision = sizes | {"patch_size": 4, "image_size": 16} | vision
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision, projection_dim=12)
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessor")(**settings).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda kind: save_kind(tmp_path_factory.mktemp("model"), *KINDS[kind]))


def vectors_by_transformers(name, model, photos=PHOTOS):
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(photos, return_tensors="pt")
    # The published models pad on the right, which is not the default of SigLIP 2's tokenizer class.
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
    ids = tokenizer(TEXTS, padding="max_length", max_length=12, truncation=True).input_ids
    output = model(input_ids=torch.tensor(ids), **pixels)
    return output.image_embeds, output.text_embeds


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_vectors_are_those_of_transformers(kind, models):
    name = models(kind)
    images, texts = vectors_by_transformers(name, transformers.AutoModel.from_pretrained(name))
    half = family_of(name).image_backbone()
    torch.testing.assert_close(F.normalize(half(Preprocessor(half).batch(PHOTOS).photos).whole), images)
    model = library.load(name, "cpu")
    torch.testing.assert_close(model.encode_images(PHOTOS).vectors, images, atol=5e-4, rtol=0)  # in a store's fp16
    torch.testing.assert_close(model.encode_texts(TEXTS).vectors, texts, atol=1e-5, rtol=0)


def unfrozen_halves(name, tuning):
    family = family_of(name)
    halves = {"vision_model": family.image_backbone(), "text_model": family.text_backbone()}
    for half in halves.values():
        half.requires_grad_(False).unfreeze(tuning)
        half.start_training()
        for weight in half.parameters():
            if weight.requires_grad:
                weight.detach().add_(0.05 * torch.randn_like(weight))
    return halves


def trained_weights(halves, model):
    """The halves' trainable weights, each with the module of transformers' `model` that it belongs to."""
    for tower, half in halves.items():
        projection = "visual_projection" if tower == "vision_model" else "text_projection"
        names = {"model": tower, "projection": projection if hasattr(model, projection) else "text_model.head"}
        for name, weight in half.named_parameters():
            if weight.requires_grad:
                first, _, rest = name.partition(".")
                yield f"{names[first]}.{rest}", weight


@pytest.mark.parametrize(("layers", "rank", "tokens"), [(2, 2, False), (2, None, True), ("all", None, False)])
@pytest.mark.parametrize("kind", KINDS)
def test_unfrozen_halves_have_the_gradients_of_transformers(kind, layers, rank, tokens, models):
    name = models(kind)
    model = transformers.AutoModel.from_pretrained(name)
    halves = unfrozen_halves(name, Tuning(layers, rank))
    weights = dict(trained_weights(halves, model))
    layers_with_lora = [key.partition(".lora_A")[0] for key in weights if ".lora_A." in key]
    factors = {
        layer: [weights[f"{layer}.lora_{factor}.default.weight"] for factor in "AB"] for layer in layers_with_lora
    }
    with torch.no_grad():
        for layer, (first, second) in factors.items():
            model.get_submodule(layer).weight.add_(second @ first)
        if not rank:
            model.load_state_dict(weights, strict=False)

    image, text = halves.values()
    image.gives_tokens = text.gives_tokens = tokens
    cached = ActivationBatch.of(image.frozen_part(Preprocessor(image).batch(PHOTOS).photos))
    found = [F.normalize(image.trained_part(cached.photos).whole), F.normalize(text(text.tokenizer(TEXTS)).last())]
    expected = vectors_by_transformers(name, model)
    for images, texts in (found, expected):
        F.cross_entropy(10 * texts @ images.T, torch.arange(len(TEXTS))).backward()

    tolerance = 1e-4 if layers == "all" else 5e-3  # the frozen blocks' output is rounded to fp16
    torch.testing.assert_close(found, list(expected), atol=tolerance, rtol=0)
    if rank:  # by the chain rule, from the gradient of W + BA
        gradients = {}
        for layer, (first, second) in factors.items():
            whole = model.get_submodule(layer).weight.grad
            gradients[f"{layer}.lora_A.default.weight"] = second.T @ whole
            gradients[f"{layer}.lora_B.default.weight"] = whole @ first.T
    else:
        gradients = {key: model.get_parameter(key).grad for key in weights}
    for tower in halves:
        keys = [key for key in weights if key.startswith(tower[:3])]
        errors = torch.cat([(weights[key].grad - gradients[key]).flatten() for key in keys])
        assert errors.norm() < tolerance * torch.cat([gradients[key].flatten() for key in keys]).norm()


@pytest.mark.parametrize("kind", ["clip", "siglip", "naflex"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_step_under_the_trainers_autocast_gives_nearly_the_vectors_of_fp32(kind, dtype, models):
    half = unfrozen_halves(models(kind), Tuning(2, 2))["vision_model"]
    photos = Preprocessor(half).batch(PHOTOS[:3]).photos
    exact = F.normalize(half(photos).whole)
    half.start_training(dtype=dtype, checkpoints=True)
    with torch.autocast("cpu", dtype):
        rounded = F.normalize(half(photos).whole.float())
    rounded[:, 0].sum().backward()
    assert 0 < (rounded - exact).abs().max() < 0.03
    assert all(weight.grad.isfinite().all() for weight in half.parameters() if weight.requires_grad)


@torch.no_grad()
def test_naflex_pools_no_padding_and_follows_a_crops_shape(models):
    name = models("naflex")
    half = family_of(name).image_backbone()
    photos = Preprocessor(half).batch(PHOTOS[:1] * 2, np.array([[0, 0, 1, 1], [0, 0, 0.2, 1]])).photos
    assert [photo["grid"].tolist() for photo in photos] == [[4, 5], [7, 3]]
    regions = half(photos)
    crops = [PHOTOS[0], PHOTOS[0].crop((0, 0, 10, 31))]
    expected, _ = vectors_by_transformers(name, transformers.AutoModel.from_pretrained(name), crops)
    torch.testing.assert_close(F.normalize(regions.whole), expected, atol=1e-5, rtol=0)
    photos[0]["pixels"][20:] = 255
    assert torch.equal(half(photos).features.values, regions.features.values)


@pytest.mark.parametrize("seed", range(20))
def test_any_size_and_crop_gives_the_processors_own_pixels(seed):
    random = np.random.default_rng(seed)
    height, width, edge, *sides = random.integers(5, 40, 7).tolist()
    processor = transformers.CLIPImageProcessor(
        do_resize=seed % 5 > 0,
        size={"shortest_edge": edge} if seed % 2 else {"height": height, "width": width},
        do_center_crop=seed % 3 > 0,
        crop_size={"height": sides[0], "width": sides[1]},
        resample=int(random.choice([0, 2, 3])),
        do_rescale=False,
        do_normalize=False,
    )
    photo = noise(*sides[2:])
    expected = processor(photo, return_tensors="pt").pixel_values[0].permute(1, 2, 0)
    np.testing.assert_array_equal(FixedResize.of(processor)(photo)["pixels"], expected)


@torch.no_grad()
def test_a_clips_boxes_cover_only_what_the_crop_leaves(models):
    half = family_of(models("clip with unlike towers")).image_backbone()
    boxes = half([half.preprocess(noise(80, 40))]).boxes.values  # resized to 40 x 20, of which it sees 16 x 16
    torch.testing.assert_close(torch.cat([boxes[0, :2], boxes[-1, 2:]]), torch.tensor([0.3, 0.1, 0.7, 0.9]))


def test_metaclip_2_gives_the_grid_that_released_stores_of_it_hold(tmp_path):
    name = save_kind(tmp_path, "metaclip_2", {}, {}, "CLIP", CROPPED | SQUARE)
    assert isinstance(family_of(name).image_backbone(), FeatureGrid)


def test_what_is_not_supported_is_refused_with_the_reason(tmp_path):
    def refusal(folder, *kind):
        with pytest.raises(TernError) as error:
            library.load(save_kind(tmp_path / folder, *kind), "cpu").encode_images(PHOTOS[:1])
        return str(error.value)

    assert "is a chinese_clip model" in refusal("kin", "chinese_clip", {}, {}, "CLIP", CROPPED)
    assert "no pooling head" in refusal("headless", "siglip", {}, {"vision_use_head": False}, "Siglip", SQUARE)
    assert "to the model's 16 x 16 pixels" in refusal("size", "clip", {}, {}, "CLIP", {})
    # This processor resizes to more than its `shortest_edge` says.
    assert "ConvNextImageProcessor must" in refusal(
        "other", "clip", {}, {}, "ConvNext", CROPPED | {"do_center_crop": True}
    )
