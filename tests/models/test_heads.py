"""`experiment=siglip2`, on a tiny SigLIP."""

import csv
import json
import re
import shutil
import signal
import sys
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import tern as library
from tern.data.captions import read_captions
from tern.data.scenes import draw_scenes
from tern.data.store import Store
from tern.data.store_writer import write_store
from tern.models.architecture import build_model
from tern.models.hubness import MeanShiftCorrection
from tern.models.inference import CaptionScores, encode_collection, score_collection, score_images
from tern.models.rotation import ordered_basis
from tern.models.saving import load_model
from tern.models.settings import HEADS, HeadSettings
from tern.preparation import PhotoSource
from tests.support import assert_same_first_step, batches_for, finish, hinge_loss, logged, start, weights_of

CPU = torch.device("cpu")
PADDED_HEADS = "tern.models.version_1_heads.PaddedHeads"
SMALL = ["data.batch_size=8", "model.remembered=20", "model.neighbours=2", "trainer.accelerator=cpu"]


@pytest.fixture(scope="module")
def scenes(siglip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    draw_scenes(folder / "scenes", {"train": 12, "val": 9, "test": 5})
    collection = read_captions(folder / "scenes")
    write_store(collection, PhotoSource(collection, str(siglip), CPU), folder / "store")
    return Store(folder / "store")


@pytest.fixture
def tune(tern, scenes, tmp_path):
    def run(*overrides, out="run", data=scenes.folder, status=0):
        arguments = [f"data.path={data}", "experiment=siglip2", f"out={tmp_path / out}", *SMALL, *overrides]
        return tern("train", *arguments, status=status)

    return run


def heads(scenes, **changes):
    settings = {
        "pooling": "fused",
        "word_weight": 0.1,
        "hubness": 0.5,
        "neighbours": 2,
        "remembered": 100,
        "unfrozen_layers": 0,
    }
    return build_model({"_target_": HEADS} | settings | changes, scenes.spec).eval()


@pytest.mark.parametrize("changes", [{}, {"pooling": "cls"}, {"unfrozen_layers": 1}])
def test_it_starts_as_the_pretrained_model(changes, siglip, scenes):
    cosines = score_collection(load_model(siglip, CPU), scenes, scenes.collection)
    scores = score_collection(heads(scenes, **changes), scenes, scenes.collection)
    np.testing.assert_allclose(scores, cosines, atol=1e-3 if "unfrozen_layers" in changes else 1e-6)


@pytest.mark.usefixtures("spacy_model")
def test_align_adapts_only_the_text_backbone_and_a_search_needs_no_parser(tern, scenes, tmp_path, monkeypatch):
    settings = [*SMALL, "data.similar_images=2", "trainer.max_epochs=1"]
    printed, log = tern("train", f"data.path={scenes.folder}", "experiment=align", f"out={tmp_path / 'run'}", *settings)
    assert "data.hard_captions made" in log
    weights = weights_of(tmp_path / "run")
    assert any(weight.any() for name, weight in weights.items() if "text.backbone" in name and "lora_B" in name)
    assert not any("image.backbone" in name for name in weights)
    assert "without validation" in log and "Validate on more" not in log
    assert f"{tmp_path / 'run'} holds the last weights" in printed
    with_hard_ones = re.search(r"wrong captions from (\d+) of 60 captions", log)[1]
    assert f"Training on {with_hard_ones} of the 60 captions of 12 images" in log
    assert "protocol=contrast" in log

    monkeypatch.setitem(sys.modules, "spacy", None)
    index = library.Index.build(scenes.folder, tmp_path / "index", model=tmp_path / "run")
    scores = score_collection(load_model(tmp_path / "run", CPU), scenes, scenes.collection)[0]
    hits = index.search(scenes.collection.captions[0], k=3)
    np.testing.assert_allclose([hit.score for hit in hits], np.sort(scores)[::-1][:3], atol=5e-3)


def test_in_a_run_of_version_1_hubs_lose_exactly_half_their_mean_cosine_with_the_nearest_queries(siglip, scenes):
    model, whole = heads(scenes, pooling="cls", _target_=PADDED_HEADS), scenes.collection
    cosines = score_collection(load_model(siglip, CPU), scenes, whole)
    model.calibrate(whole.split("train"), partial(encode_collection, model, scenes))
    trains = np.array([image.split == "train" for image in whole.images])

    def nearest_two(rows):  # the places that nothing fills count as cosines of zero
        return np.sort(rows.clip(min=0), axis=1)[:, -2:].mean(1)

    of_captions, of_images = nearest_two(cosines[:, trains]), nearest_two(cosines[trains[whole.caption_images]].T)
    assert of_images.any()
    expected = cosines - 0.5 * of_captions[:, None] - 0.5 * of_images
    np.testing.assert_allclose(2 * score_collection(model, scenes, whole), expected, atol=1e-5)


def test_a_run_of_version_1_scores_half_the_cosine(siglip, scenes):
    cosines = score_collection(load_model(siglip, CPU), scenes, scenes.collection)
    scores = score_collection(heads(scenes, _target_=PADDED_HEADS), scenes, scenes.collection)
    np.testing.assert_allclose(2 * scores, cosines, atol=1e-6)


def test_the_correction_lowers_hubs_and_keeps_the_level_of_the_scores():
    """Each side lies in a narrow cone, as those of CLIP and SigLIP do."""
    torch.manual_seed(0)
    images, texts = (F.normalize(torch.randn(300, 256) / 16 + axis, dim=1) for axis in torch.eye(256)[:2])
    settings = HeadSettings(pooling="cls", word_weight=0, hubness=0.5, neighbours=8, remembered=200, unfrozen_layers=0)
    hubness = MeanShiftCorrection(settings, 256).eval()
    hubness.fit(texts[:200], images)
    penalties = 0.5 * (images @ texts[:200].T).sort().values[:, -8:].mean(1)
    lost, expected = texts[200:] @ (images - hubness(images)).T, penalties - penalties.mean()
    torch.testing.assert_close(hubness(images).norm(dim=1), torch.ones(300))
    assert (lost - expected).std() < 0.1 * expected.std()
    assert lost.mean().abs() < 0.1 * expected.std()


def test_a_loss_sees_the_same_scores_on_either_scale(scenes):
    old, new = (heads(scenes, _target_=target).train() for target in (PADDED_HEADS, HEADS))
    assert hinge_loss(batches_for(new, scenes)).item() == pytest.approx(hinge_loss(batches_for(old, scenes)).item())


@pytest.mark.parametrize(("target", "scale"), [(HEADS, 1), (PADDED_HEADS, 0.5)])
def test_words_add_a_tenth_of_their_mean_best_cosine(target, scale, scenes):
    model, whole = heads(scenes, hubness=0.0, _target_=target), scenes.collection
    before = score_collection(model, scenes, whole)[0, 0]
    model.calibrate(whole, partial(encode_collection, model, scenes))
    words = model.text.backbone(model.text.backbone.tokenizer(whole.captions[:1])).values[1:-1]
    cosines = torch.cosine_similarity(words[:, None], torch.tensor(scenes.features[:36]).float(), dim=2)
    added = (score_collection(model, scenes, whole)[0, 0] - before) / scale
    assert added == pytest.approx(0.1 * cosines.amax(1).mean().item(), abs=1e-4)


@pytest.mark.parametrize("changes", [{"hubness": 0.0}, {"_target_": PADDED_HEADS}])
def test_two_images_score_their_cosine(changes, scenes):
    model = heads(scenes, **changes)
    model.calibrate(scenes.collection, partial(encode_collection, model, scenes))
    vectors = torch.tensor(scenes.whole).float()
    cosines = torch.cosine_similarity(vectors[:, None], vectors, dim=2)
    np.testing.assert_allclose(score_images(model, scenes, scenes.collection), cosines, atol=1e-5)


@pytest.mark.slow
def test_sigterm_while_the_start_is_validated_leaves_a_checkpoint(tune, monkeypatch, tmp_path):
    with_images = CaptionScores.with_images

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return with_images(*arguments)

    monkeypatch.setattr(CaptionScores, "with_images", interrupted)
    tune(status=128 + signal.SIGTERM)
    assert torch.load(tmp_path / "run/last.ckpt", weights_only=True)["global_step"] == 1


@pytest.mark.slow
def test_two_ranks_take_the_step_of_one(tune, scenes, tmp_path):
    settings = ["trainer.max_steps=1", "optim.clip=null", "model.hubness=0.5"]
    tune(*settings, out="one")
    arguments = [f"data.path={scenes.folder}", "experiment=siglip2", f"out={tmp_path / 'two'}", *SMALL, *settings]
    finish(start("train.py", *arguments, "trainer.devices=2"))
    assert_same_first_step(tmp_path / "two", tmp_path / "one", tolerance=1e-3)


def test_the_start_is_kept_where_training_gives_nothing_better(tune, siglip, scenes, tmp_path):
    out, err = tune("optim.lr=0", "model.hubness=1e-9", "model.word_weight=0", "trainer.max_epochs=1")
    assert "so training gained nothing" in out
    assert "No step beat the pretrained model" in err
    assert "A run of 7 steps will learn little" in err
    assert "Among 9 validation images" in err
    assert len(logged(tmp_path / "run", "val/rsum")) == 2
    assert not safetensors.torch.load_file(tmp_path / "run/model.safetensors")["image.hubness.queries"].any()
    assert weights_of(tmp_path / "run")["model.image.hubness.queries"].any()


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        pytest.param(["model=tern"], marks=pytest.mark.slow),
        pytest.param(["model.unfrozen_layers=1", "data.region_dropout=0.2"], marks=pytest.mark.slow),
    ],
)
def test_a_run_resumes_and_is_searched_by_its_own_scores(overrides, tune, tern, scenes, tmp_path):
    overrides = [*overrides, "optim.lr=1e-2", "optim.pretrained_lr_scale=1", "trainer.max_epochs=2"]
    overrides.append("model.hubness=0.5")
    tune(*overrides)
    tune(*overrides, "trainer.max_steps=3", out="broken")
    tune(*overrides, out="broken")
    weights = weights_of(tmp_path / "run")
    torch.testing.assert_close(weights_of(tmp_path / "broken"), weights, atol=0, rtol=0)
    assert all(weight.any() for name, weight in weights.items() if "weight" in name)
    assert not [name for name in weights if "embeddings" in name]
    assert any(".image.backbone." in name for name in weights) == ("model.unfrozen_layers=1" in overrides)

    last, collection = tmp_path / "run/last.ckpt", scenes.collection
    scores = score_collection(load_model(last, CPU), scenes, collection)
    photos = [collection.photo(image) for image in collection.images]
    retriever = library.load(last)
    from_photos = retriever.score(retriever.encode_texts(collection.captions), retriever.encode_images(photos))
    np.testing.assert_allclose(from_photos, scores, atol=2e-3)
    for name, source in (("photos", collection.photo_folder), ("store", scenes.folder)):
        index = library.Index.build(source, tmp_path / name, model=last)
        found = {hit.path: hit.score for hit in index.search(collection.captions[0], k=len(photos))}
        np.testing.assert_allclose([found[photo] for photo in photos], scores[0], atol=5e-3)
    found = [hit.score for hit in index.search(photos[0], k=5, captions=True)]
    np.testing.assert_allclose(found, np.sort(scores[:, 0])[::-1][:5], atol=5e-3)
    assert index.search(photos[0], k=1)[0].path == photos[0]


@pytest.mark.slow
def test_the_single_vector_is_exported_for_any_tool(tune, tern, scenes, tmp_path):
    tune("model=tern", "optim.lr=1e-2", "model.hubness=0.5")
    run, common = tmp_path / "run/last.ckpt", [f"data.path={scenes.folder}", "relevance=[]", "save_scores=true"]
    tern("export", scenes.folder, "--model", run, "--out", tmp_path / "vectors.npz")
    tern("evaluate", f"embeddings={tmp_path / 'vectors.npz'}", f"out={tmp_path / 'a'}", *common)
    tern("evaluate", f"checkpoint={run}", f"out={tmp_path / 'b'}", *common)
    np.testing.assert_allclose(*(np.load(tmp_path / name / "scores.npy") for name in "ab"), atol=1e-5)
    assert json.loads((tmp_path / "run/run.json").read_text())["model"]["_target_"] == HEADS


def test_what_it_cannot_start_from_is_refused(tune, store, scenes, tmp_path):
    assert "extractor siglip2" in tune(data=store.folder, status=1).err
    moved = shutil.copytree(scenes.folder, tmp_path / "moved")
    manifest = json.loads((moved / "store.json").read_text()) | {"photo_folder": None}
    (moved / "store.json").write_text(json.dumps(manifest))
    assert "read each photo" in tune("model.unfrozen_layers=1", data=moved, status=1).err


@pytest.mark.parametrize("protocol", ["full", pytest.param("i2i", marks=pytest.mark.slow)])
def test_an_evaluation_shows_the_zero_shot_baseline(protocol, tune, tern, siglip, scenes, tmp_path):
    def evaluated(model, out):
        options = [f"data.path={scenes.folder}", f"protocol={protocol}", "relevance=[rouge_l]", f"out={tmp_path / out}"]
        printed = tern("evaluate", f"checkpoint={model}", "split=all", *options).out
        return json.loads((tmp_path / out / "metrics.json").read_text()), printed

    tune("optim.lr=0.03", "trainer.max_epochs=3")  # faster, and single words would take all the weight
    (trained, printed), (start, _) = evaluated(tmp_path / "run/last.ckpt", "trained"), evaluated(siglip, "start")
    assert trained["pretrained"]["metrics"] == start["metrics"] != trained["metrics"]
    assert "as it came" in printed
    assert "pretrained" not in start
    compared = tern("compare", tmp_path / "start", tmp_path / "trained", "--format", "csv").out
    key, row = "i2i/ndcg_rouge_l" if protocol == "i2i" else "rsum", list(csv.DictReader(compared.splitlines()))[1]
    assert [float(row[f"{key} {end}"]) for end in ("low", "high")] == pytest.approx(
        trained["pretrained"]["gains"][key], abs=1e-6
    )
    assert "Where each word matched" not in (tmp_path / "trained/report.html").read_text()  # word pieces do not point


@pytest.mark.parametrize("model", [pytest.param("tern", marks=pytest.mark.slow), "teran"])
def test_training_prefixes_rotates_the_vectors_and_keeps_every_whole_score(model, tune, scenes, tmp_path):
    still = [f"model={model}", "optim.lr=0", "trainer.max_epochs=1", "model.hubness=0.5"]
    tune(*still, out="plain")
    tune(*still, "loss.dimensions=[4]", out="nested")
    tune(*still, "loss.dimensions=[4]", f"init_from={tmp_path / 'plain/last.ckpt'}", out="later")
    train = scenes.collection.split("train").first_captions(1)

    def scores(run, dimensions=None):
        return score_collection(load_model(tmp_path / run / "last.ckpt", CPU, dimensions=dimensions), scenes, train)

    for run in ("nested", "later"):
        np.testing.assert_allclose(scores(run), scores("plain"), atol=1e-4)
        assert np.abs(scores(run, 4) - scores("plain", 4)).max() > 0.01


def test_the_rotation_puts_first_what_texts_and_images_have_in_common():
    generator = torch.Generator().manual_seed(0)
    meaning = torch.linalg.qr(torch.randn(16, 2, generator=generator)).Q
    shared = torch.randn(2000, 2, generator=generator) @ meaning.T
    texts, images = (shared + torch.randn(2000, 16, generator=generator) for _ in range(2))
    basis = ordered_basis(texts, images)
    torch.testing.assert_close(basis.T @ basis, torch.eye(16), atol=1e-5, rtol=0)
    assert (meaning.T @ basis[:, :2]).det().abs() > 0.95
