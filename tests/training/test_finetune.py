"""`experiment=finetune`, on a tiny SigLIP and a tiny CLIP of three blocks."""

import os
from functools import cache, partial

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

import tern as library
from tern.backbones.clip_like import ClipLikeText
from tern.backbones.family import family_of
from tern.backbones.tuning import Tunable
from tern.data.captions import read_captions
from tern.data.photos import read_photo
from tern.data.scenes import draw_scenes
from tern.data.store import Store
from tern.data.store_writer import write_store
from tern.io.photo_workers import PhotoWorker
from tern.models.architecture import build_model
from tern.models.inference import encode_collection, score_collection
from tern.models.inputs import ImageInputs
from tern.models.saving import load_model
from tern.models.settings import HEADS
from tern.preparation import PhotoSource
from tern.runtime.cpu_kernels import cpu_precisions
from tern.training.losses.infonce import InfoNCE
from tern.training.module import RetrievalModule
from tern.training.optimizers import make_optimizer
from tern.training.settings import OptimSettings
from tern.training.sources.neighbours import beside_neighbours
from tern.training.step import batch_loss
from tests.simulated_cuda import simulated_gpus
from tests.support import assert_same_first_step, batches_for, finish, logged, save_dual_encoder, start, weights_of

CPU = torch.device("cpu")
SMALL = ["experiment=finetune", "model.unfrozen_layers=2", "model.lora_rank=2", "model.remembered=6"]
SMALL += ["model.neighbours=2", "data.batch_size=20", "data.similar_images=2", "optim.lr=3e-3", "optim.warmup_steps=0"]
SMALL += ["trainer.precision=32-true", "model=teran", "trainer.max_epochs=1", "validation.times=null"]


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    @cache
    def of(family):
        folder = tmp_path_factory.mktemp(family)
        draw_scenes(folder / "scenes", {"train": 12, "val": 5, "test": 2})
        collection, model = read_captions(folder / "scenes"), save_dual_encoder(folder / "model", family, layers=3)
        write_store(collection, PhotoSource(collection, str(model), CPU), folder / "store")
        return Store(folder / "store")

    return of


@pytest.fixture
def scenes(stores):
    return stores("siglip")


@pytest.fixture(autouse=True)
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TERN_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def tune(tern, scenes, tmp_path):
    def run(*overrides, out="run", data=scenes, status=0):
        return tern("train", f"data.path={data.folder}", f"out={tmp_path / out}", *SMALL, *overrides, status=status)

    return run


def plain_model(store, only_encodes=False, **changes):
    settings = {"pooling": "fused", "word_weight": 0.5, "hubness": 0.0, "neighbours": 2, "remembered": 6}
    settings |= {"unfrozen_layers": 2, "lora_rank": 2}
    return build_model({"_target_": HEADS} | settings | changes, store.spec, only_encodes=only_encodes).eval()


def model_in_training(store, checkpoints=False, dtype=torch.float32, **changes):
    """With backbones that have moved."""
    torch.manual_seed(0)
    model = plain_model(store, **changes)
    for backbone in (model.image.backbone, model.text.backbone):
        backbone.start_training(dtype=dtype, checkpoints=checkpoints)
        for weight in (weight for weight in backbone.parameters() if weight.requires_grad):
            weight.detach().add_(0.1 * torch.randn_like(weight))
    model.calibrate(store.collection, partial(encode_collection, model, store))
    return model


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"pooling": "cls", "lora_rank": None},
        {"unfrozen_layers": "all", "unfrozen_projections": True},
        {"unfrozen_layers": 0, "unfrozen_projections": True},
    ],
)
@pytest.mark.parametrize("family", ["siglip", "clip", "siglip2"])
def test_the_merged_model_scores_as_the_one_in_training(family, changes, stores):
    store = stores(family)
    training, merged = model_in_training(store, **changes), plain_model(store, only_encodes=True, **changes)
    test = store.collection.split("test")
    expected = score_collection(training, store, test)
    assert np.abs(expected - score_collection(plain_model(store, **changes), store, test)).max() > 0.05
    for _ in range(2):  # loading twice must not add an adapter twice
        merged.load_state_dict(training.state_dict())
        np.testing.assert_allclose(score_collection(merged, store, test), expected, atol=3e-3)
    torch.testing.assert_close(merged.state_dict(), training.state_dict(), atol=0, rtol=0)

    backbone = merged.text.backbone
    query_encoder = family_of(store.spec.extractor).query_encoder(backbone.network.tuning, backbone._tuned_weights)
    ids = backbone.tokenizer(store.collection.captions[:9])
    torch.testing.assert_close(query_encoder(ids).values, backbone.network(ids).values, atol=1e-5, rtol=1e-4)


def test_projections_train_whole_and_at_the_rate_of_heads(scenes):
    model = plain_model(scenes, pooling="cls", vector_heads=False, unfrozen_projections=True)
    settings = OptimSettings.of({"lr": 0.1, "pretrained_lr_scale": 5}, "optim")
    names = {weight: name for name, weight in model.named_parameters()}
    whole, adapters = make_optimizer(model, torch.nn.Identity(), settings).param_groups
    assert (whole["lr"], adapters["lr"]) == (0.1, 0.5)
    assert all(".encoder.layers." in names[weight] and ".lora_" in names[weight] for weight in adapters["params"])
    modules = {".".join(names[weight].split(".")[:4]) for weight in whole["params"]}
    assert modules == {
        "image.backbone.model.post_layernorm",
        "image.backbone.model.head",
        "text.backbone.model.final_layer_norm",
        "text.backbone.model.head",
    }


@pytest.mark.parametrize("lora_rank", [2, None])
def test_a_run_that_lacks_a_tuned_weight_is_refused(lora_rank, scenes):
    weights = model_in_training(scenes, lora_rank=lora_rank).state_dict()
    del weights[next(name for name in weights if name.startswith("text.backbone.model."))]
    model = plain_model(scenes, only_encodes=True, lora_rank=lora_rank)
    model.load_state_dict(weights)
    with pytest.raises(library.TernError, match="weights do not fit"):
        model.text.backbone.tokenizer(["a dog"])


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_sparing_the_last_block_unneeded_positions_changes_no_gradient(family, stores, monkeypatch):
    def gradients():
        backbone = model_in_training(stores(family), lora_rank=None).text.backbone
        backbone(backbone.tokenizer(["a red dog and a cat", "a boat"])).values.square().sum().backward()
        return [weight.grad for weight in backbone.parameters() if weight.requires_grad]

    spared = gradients()
    monkeypatch.delattr(ClipLikeText, "run_last_block")
    torch.testing.assert_close(spared, gradients(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["siglip", "clip"])
@torch.no_grad()
def test_a_model_in_training_is_transformers_own_with_the_adapters_added(family, stores):
    store = stores(family)
    model, name = model_in_training(store, pooling="cls"), store.spec.extractor
    saved, oracle = model.state_dict(), AutoModel.from_pretrained(name)
    for key in (key for key in saved if "lora_A" in key):
        side, _, _, layer = key.removesuffix(".lora_A.default.weight").split(".", 3)
        half = oracle.vision_model if side == "image" else oracle.text_model
        half.get_submodule(layer).weight += saved[key.replace("lora_A", "lora_B")] @ saved[key]
    test = store.collection.split("test")
    pixels = AutoImageProcessor.from_pretrained(name)(
        [read_photo(test, image) for image in test.images], return_tensors="pt"
    )
    ids = AutoTokenizer.from_pretrained(name)(test.captions, padding="max_length", max_length=64, return_tensors="pt")
    output = oracle(input_ids=ids.input_ids, **pixels)
    np.testing.assert_allclose(
        score_collection(model, store, test), output.text_embeds @ output.image_embeds.T, atol=2e-3
    )


@pytest.mark.slow
def test_the_loaders_workers_fill_the_cache_with_the_same_activations(scenes, tmp_path, monkeypatch):
    def activations(workers):
        monkeypatch.setenv("TERN_WORKERS", workers)
        monkeypatch.setenv("TERN_CACHE", str(tmp_path / workers))
        inputs, rows = ImageInputs(model_in_training(scenes), scenes), np.arange(10)
        inputs.fill_cache(rows)
        return inputs.read(rows).photos

    decoded, decode = [], PhotoWorker.decode
    monkeypatch.setattr(PhotoWorker, "decode", lambda *arguments: decoded.append(1) or decode(*arguments))
    torch.testing.assert_close(activations("2"), activations("0"), atol=0, rtol=0)
    assert len(decoded) == 10


@pytest.mark.parametrize(("dtype", "least", "most"), [(torch.bfloat16, 1e-4, 0.03), (torch.float16, 1e-5, 0.004)])
def test_half_precision_gives_nearly_the_scores_of_fp32(scenes, dtype, least, most):
    exact, rounded = model_in_training(scenes), model_in_training(scenes, dtype=dtype)
    errors = np.abs(np.subtract(*(score_collection(model, scenes, scenes.collection) for model in (exact, rounded))))
    assert least < errors.max() < most


def test_each_precision_has_its_own_cached_states(scenes):
    models = [model_in_training(scenes, dtype=dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
    assert len({model.image.backbone.frozen_part_key for model in models}) == 3


def test_the_frozen_blocks_read_each_item_once(tune, scenes, tmp_path, monkeypatch):
    read, run = [], Tunable._run_frozen_blocks
    monkeypatch.setattr(
        Tunable, "_run_frozen_blocks", lambda self, states: read.append(len(states)) or run(self, states)
    )
    err = tune("trainer.max_epochs=2").err
    images = [image for image in scenes.collection.images if image.split != "test"]
    captions = [caption for image in images for caption in image.captions]
    assert sum(read) == len(images) + len(set(captions))
    assert f"12 photos take 75 kB in the cache {tmp_path / 'cache/activations'}" in err  # 196 x 16 x 2 bytes each

    read.clear()
    tune("model.lora_rank=null", "model=tern", out="other")
    assert not read
    photo = scenes.collection.photo(images[0])
    os.utime(photo, (0, photo.stat().st_mtime + 5))
    tune(out="touched")
    assert not read


@pytest.mark.slow
def test_activations_beyond_the_limit_are_computed_each_time(tune, tmp_path, monkeypatch):
    monkeypatch.setenv("TERN_CACHE_GB", "0")
    assert "more than TERN_CACHE_GB allows" in tune("trainer.max_steps=1", "optim.clip=null", out="direct").err
    assert not list(tmp_path.glob("cache/activations/*"))
    monkeypatch.delenv("TERN_CACHE_GB")
    tune("trainer.max_steps=1", "optim.clip=null")
    assert_same_first_step(tmp_path / "direct", tmp_path / "run", tolerance=1e-2)


@pytest.mark.parametrize("lora_rank", [2, None])
def test_gradient_caching_and_checkpointing_give_the_plain_gradients(lora_rank, scenes):
    def step(checkpoints, chunk_size):
        model = model_in_training(scenes, checkpoints, unfrozen_layers="all", lora_rank=lora_rank).train()
        batches, sizes = batches_for(model, scenes, crop=0.5, word_masking=0.2, region_dropout=0.2), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            loss = batch_loss(model, batches[0], InfoNCE(0.1), chunk_size)[0]
        loss.backward()
        return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}, sum(sizes)

    plain, plain_size = step(False, None)
    assert all(any(f"{side}.backbone.model.encoder.layers.0." in name for name in plain) for side in ("image", "text"))
    for settings in ((True, None), (False, 3), (True, 3)):
        gradients, size = step(*settings)
        torch.testing.assert_close(gradients, plain, atol=1e-4, rtol=1e-3)
        assert size < plain_size / 2


def test_crops_follow_from_the_step_and_keep_their_share_of_the_photo(scenes):
    batches = batches_for(model_in_training(scenes), scenes, crop=0.5)
    boxes = batches._crops(0, 1000)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    assert boxes.min() >= 0 and boxes.max() <= 1 and 0.5 <= areas.min() < 0.52 and areas.max() > 0.98
    first, again = (batches[0].images.photos[0]["pixels"] for _ in range(2))
    assert torch.equal(first, again)
    row = batches.step_rows(0)[:1]
    photo = read_photo(scenes.collection, scenes.collection.images[row[0]])
    half = batches.model.image.backbone.preprocess(photo.crop((photo.width // 2, 0, *photo.size)))["pixels"]
    assert torch.equal(batches.images.read(row, crops=np.array([[0.5, 0, 1, 1]])).photos[0]["pixels"], half)
    assert not torch.equal(first, batches.images.read(row).photos[0]["pixels"])


def test_similar_images_come_in_runs(scenes):
    random = np.random.default_rng(0)
    clusters = np.repeat(np.eye(5), 3, axis=0) + random.normal(0, 0.05, (15, 5))
    rows = random.permutation(15)
    runs = rows[beside_neighbours(clusters[rows], np.eye(15, dtype=bool), 3, random)].reshape(5, 3)
    assert sorted(map(sorted, runs.tolist())) == np.arange(15).reshape(5, 3).tolist()
    twice = np.array([0, 0, 1, 1])
    assert sorted(twice[beside_neighbours(clusters[twice], twice[:, None] == twice, 2, random)][:2]) == [0, 1]

    batches = batches_for(plain_model(scenes), scenes, batch_size=20, captions_per_image=5, similar_images=2)
    epoch = np.concatenate([batches.step_rows(step) for step in range(3)])
    assert sorted(epoch) == sorted(scenes.rows(batches.collection.images))
    cosines = torch.cosine_similarity(*(torch.tensor(scenes.whole[at]).float() for at in (epoch[:, None], epoch)), -1)
    assert cosines.diagonal(1)[::2].mean() > cosines.diagonal(1)[1::2].mean()


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [[], ["model=tern", "model.lora_rank=null", "trainer.precision=bf16-mixed"]])
def test_a_run_resumes_holds_only_what_changed_and_is_searched(overrides, tune, scenes, tmp_path):
    overrides = [*overrides, "trainer.max_epochs=2"]
    tune(*overrides)
    tune(*overrides, "trainer.max_steps=2", out="broken")
    tune(*overrides, out="broken")
    weights = weights_of(tmp_path / "run")
    torch.testing.assert_close(weights_of(tmp_path / "broken"), weights, atol=0, rtol=0)
    tuned = [name for name in weights if ".backbone.model." in name]
    assert not [name for name in tuned if "embeddings" in name or "layers.0" in name]
    assert all("lora_" in name for name in tuned if ".layers." in name) == ("model=tern" not in overrides)

    last, collection = tmp_path / "run/last.ckpt", scenes.collection
    scores = score_collection(load_model(last, CPU), scenes, collection)[0]
    index = library.Index.build(collection.photo_folder, tmp_path / "index", model=last)
    found = {hit.path: hit.score for hit in index.search(collection.captions[0], k=len(collection))}
    np.testing.assert_allclose([found[collection.photo(image)] for image in collection.images], scores, atol=5e-3)
    tune(*overrides, f"init_from={last}", "optim.lr=0", "trainer.max_steps=1", out="next")
    torch.testing.assert_close(*([run[name] for name in tuned] for run in (weights_of(tmp_path / "next"), weights)))


@pytest.mark.slow
def test_a_search_by_text_builds_no_image_backbone(tune, scenes, tmp_path):
    tune("trainer.max_steps=1", "validation.shares=null")
    library.Index.build(scenes.collection.photo_folder, tmp_path / "index", model=tmp_path / "run/last.ckpt")
    best = library.Index.open(tmp_path / "index").search("a boat")[0]
    hits, imports = finish(start("-X", "importtime", "-m", "tern", "search", tmp_path / "index", "a boat", "-k", "1"))
    assert best.id in hits
    assert not {line.rpartition("|")[2].strip() for line in imports.splitlines()} & {"transformers", "peft"}
    assert library.Index.open(tmp_path / "index").search(best.path)[0].id == best.id


@pytest.mark.parametrize("lora_rank", [2, pytest.param("null", marks=pytest.mark.slow)])
def test_validation_chooses_the_share_of_the_change(lora_rank, tune, scenes, tmp_path, monkeypatch):
    tune = partial(tune, "model.vector_heads=true", "model.hubness=0.5")
    rsums = iter([100.0, 110.0, 120.0, 130.0, 125.0])  # the start, the epoch, and the shares up to the first that falls
    measure = RetrievalModule._measure
    monkeypatch.setattr(RetrievalModule, "_measure", lambda *given: measure(*given) | {"rsum": next(rsums)})
    out, err = tune(f"model.lora_rank={lora_rank}")
    assert "With 25% of the change" in err and "With 0%" not in err
    assert "rsum of 130.0.\nBefore training it was 100.0, a gain of 30.0." in out
    assert out == tune(f"model.lora_rank={lora_rank}").out

    pretrained = AutoModel.from_pretrained(scenes.spec.extractor)
    best, last = (load_model(tmp_path / path, CPU) for path in ("run", "run/last.ckpt"))
    for side, half in (("image", pretrained.vision_model), ("text", pretrained.text_model)):
        name = "encoder.layers.2.mlp.fc1"
        backbones = (getattr(model, side).backbone.network for model in (best, last))
        half_way, trained = (backbone.model.get_submodule(name).weight for backbone in backbones)
        assert (trained - half.get_submodule(name).weight).abs().max() > 1e-3
        torch.testing.assert_close(half_way, (trained + half.get_submodule(name).weight) / 2, atol=1e-6, rtol=0)
    torch.testing.assert_close(best.text.head.weight, last.text.head.weight / 2)
    vectors = best.image.hubness.queries
    ids = best.text.backbone.tokenizer(scenes.collection.split("train").captions[:1])
    torch.testing.assert_close(vectors[:1], best.text.head(best.text.backbone(ids).last()), atol=2e-3, rtol=0)


@pytest.mark.slow
def test_a_gain_from_calibration_alone_is_not_put_down_to_training(tune, tmp_path, monkeypatch):
    rsums = iter([100.0, 50.0, 40.0, 60.0, 90.0, 105.0])
    measure = RetrievalModule._measure
    monkeypatch.setattr(RetrievalModule, "_measure", lambda *given: measure(*given) | {"rsum": next(rsums)})
    assert "Training gained nothing on validation" in tune().err
    weights = safetensors.torch.load_file(tmp_path / "run/model.safetensors")
    assert not any(weights[name].any() for name in weights if "lora_B" in name)


@pytest.mark.slow
def test_two_ranks_take_the_step_of_one(tune, scenes, tmp_path):
    settings = ["trainer.max_steps=2", "optim.lr=0", "optim.clip=null", "trainer.log_every_n_steps=1", "data.crop=0.5"]
    settings += ["trainer.gradient_checkpointing=true", "trainer.chunk_size=4", "validation.shares=[0.5]"]
    tune(*settings, out="one")
    arguments = [f"data.path={scenes.folder}", f"out={tmp_path / 'two'}", *SMALL, *settings, "trainer.accelerator=cpu"]
    finish(start("train.py", *arguments, "trainer.devices=2"))
    assert_same_first_step(tmp_path / "two", tmp_path / "one", tolerance=1e-2)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize(
    ("family", "recipe"), [("siglip", "finetune_gpu"), ("clip", "finetune"), ("siglip2", "finetune_gpu")]
)
@pytest.mark.slow
def test_a_simulated_gpu_takes_the_cpus_step(family, recipe, tune, stores, tmp_path, monkeypatch):
    settings = [f"experiment={recipe}", "trainer.max_steps=1", "optim.clip=null", "data.workers=0"]
    if recipe == "finetune_gpu":
        settings += ["model.unfrozen_layers=all", "trainer.chunk_size=8", "trainer.gradient_checkpointing=true"]
    tune(*settings, data=stores(family), out="cpu")
    monkeypatch.setenv("TERN_CACHE", str(tmp_path / "other"))
    with simulated_gpus("A") as gpu:
        tune(*settings, data=stores(family), out="gpu")
        assert library.load(tmp_path / "gpu/last.ckpt").encode_texts(["a boat"]).vectors.is_cuda
    assert "scaled_dot_product_attention" in gpu.used
    assert_same_first_step(tmp_path / "gpu", tmp_path / "cpu", tolerance=1e-2)


def test_without_unfrozen_blocks_only_the_projections_train(tune, tmp_path):
    tune("model.unfrozen_layers=0", "model=tern")
    names = weights_of(tmp_path / "run").keys()
    assert {"model.image.backbone.model.head.probe", "model.text.backbone.model.head.weight"} <= names
    assert not any("lora_" in name or ".encoder." in name for name in names)


@pytest.mark.skipif("int8" not in cpu_precisions(), reason="needs an x86 CPU")
def test_frozen_blocks_in_int8_give_nearly_the_same_loss_and_have_their_own_cache(tune, tmp_path):
    def first_loss(out, *overrides):
        tune("trainer.accelerator=cpu", "trainer.log_every_n_steps=1", *overrides, out=out)
        return logged(tmp_path / out, "train/loss")[1]

    exact = first_loss("exact")
    rounded = first_loss("rounded", "trainer.frozen_precision=int8")
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=0.02)
    assert first_loss("again") == exact


def test_int8_is_refused_without_frozen_image_blocks_or_a_cpu_that_has_it(tune, train, monkeypatch):
    int8 = "trainer.frozen_precision=int8"
    assert "is for the frozen blocks" in train(int8, status=1).err
    assert "is for the frozen blocks" in tune(int8, "model.unfrozen_layers=all", status=1).err
    monkeypatch.setattr("tern.backbones.precision.cpu_precisions", lambda: ["fp32"])
    assert "needs training on an x86 CPU" in tune(int8, status=1).err


def test_what_cannot_be_tuned_is_refused(tune, train):
    assert "there are none" in tune("model.unfrozen_layers=0", "model.unfrozen_projections=false", status=1).err
    for setting in ("data.crop=0.5", "data.similar_images=4", "validation.shares=[0.5]"):
        assert f"{setting.partition('=')[0]} needs" in train(setting, status=1).err
    assert "Use trainer.chunk_size" in train("trainer.gradient_checkpointing=true", status=1).err
