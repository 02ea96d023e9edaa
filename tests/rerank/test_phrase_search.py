"""`tern index --regions` and `--rerank phrases`, from building an index to serving it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient

from tern import Index, TernError, create_app, load
from tern.backbones.siglip import SiglipWindows
from tern.backbones.windows import windows
from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.data.store import Store
from tern.models.dual_encoder import DualEncoder
from tern.models.saving import describe_model, load_model, save_weights
from tern.rerank.text.pointing import GENERIC_NOUNS, point
from tests.rerank.phrase_oracle import CAPTIONS, margins_of, window_cosines, write_photos
from tests.support import save_dual_encoder, tiny_model

TEXT = "a red dog and a blue boat"
PHRASES = CAPTIONS[TEXT]
ROUNDING = 0.01  # of a cosine between 16 dimensions, at one byte each
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def photos(tiny_defaults, spacy_model, tmp_path, monkeypatch):
    """photos/ and captions.csv in the working directory."""
    monkeypatch.chdir(tmp_path)
    files = write_photos(Path("photos"))
    rows = [f"{file},{caption}\n" for file, caption in zip(files, CAPTIONS, strict=True)]
    Path("captions.csv").write_text("image,caption\n" + "".join(rows))
    return files


@pytest.fixture
def encoded_photos(monkeypatch):
    """Gets an entry for each photo that goes through SigLIP."""
    encoded = []
    embed = SiglipWindows.embed
    monkeypatch.setattr(SiglipWindows, "embed", lambda self, batch: encoded.extend(batch) or embed(self, batch))
    return encoded


def assert_as_transformers_finds(index, siglip, count):
    plain = {hit.id: hit.score for hit in index.search(TEXT)}
    hits = index.search(TEXT, rerank="phrases")
    assert len(hits) == count
    cosines = window_cosines(siglip, PHRASES, [hit.path for hit in hits])
    bonuses = 0.8 * margins_of(siglip, PHRASES, [hit.path for hit in hits]).mean(1)
    assert [hit.score - plain[hit.id] for hit in hits] == pytest.approx(bonuses.tolist(), abs=ROUNDING)
    assert all([match["phrase"] for match in hit.phrases] == PHRASES for hit in hits)
    np.testing.assert_allclose(best_cosines(hits), cosines.max(1), atol=ROUNDING)


def best_cosines(hits):
    return np.array([[match["cosine"] for match in hit.phrases] for hit in hits])


def test_a_search_says_which_phrase_matched_which_box(tern, siglip, encoded_photos):
    tern("index", "photos", "--out", "index", "--regions")
    assert len(encoded_photos) == 5
    index = Index.open("index")
    assert_as_transformers_finds(index, siglip, 5)

    reasons = [hit.reasons for hit in index.search(TEXT, rerank="phrases")]
    assert [hit.graph for hit in index.search(TEXT, rerank="graph")] == reasons
    printed = json.loads(tern("search", "index", TEXT, "--rerank", "phrases", "--json").out)
    assert [hit["reasons"] for hit in printed] == reasons
    assert "red dog" in tern("search", "index", TEXT, "--rerank", "phrases").out
    with TestClient(create_app("index"), base_url="http://localhost") as client:
        assert client.get("/api/info").json()["has_regions"]
        served = client.get("/api/search", params={"q": TEXT, "rerank": "phrases"}).json()["hits"]
    assert [hit["reasons"] for hit in served] == reasons


def test_a_query_and_its_phrases_are_encoded_in_one_batch_and_only_once(monkeypatch):
    index = Index.build("photos", "index", regions=True)
    index.search("tree", rerank="phrases")
    index = Index.open("index")  # which finds the generic nouns' vector on disk
    index.search("cat")
    batches = []
    encode = DualEncoder.encode_tokens
    monkeypatch.setattr(DualEncoder, "encode_tokens", lambda self, ids: batches.append(len(ids)) or encode(self, ids))
    for text in (TEXT, TEXT, "a red dog in a tree"):
        index.search(text, rerank="phrases")
    assert batches == [3, 2]


@pytest.mark.parametrize("text", ["running quickly", "ein roter Hund am Strand", "红色的衬衫", "?"])
def test_a_text_without_english_phrases_is_matched_whole(text, siglip):
    hits = Index.build("photos", "index", regions=True).search(text, rerank="phrases")
    margins = margins_of(siglip, [text], [hit.path for hit in hits])[:, 0]
    assert [hit.score - hit.reasons["model_score"] for hit in hits] == pytest.approx(0.8 * margins, abs=ROUNDING)
    assert all(hit.phrases == [] for hit in hits)


def test_a_phrase_points_by_how_much_nearer_a_window_is_to_it_than_to_generic_nouns(siglip):
    hits = Index.build("photos", "index", regions=True).search(TEXT, rerank="phrases")
    files = [hit.path for hit in hits]
    generic = load(siglip, "cpu").encode_texts(GENERIC_NOUNS).vectors.mean(0)
    generic_cosines = window_cosines(siglip, list(GENERIC_NOUNS), files).mean(2, keepdims=True) / generic.norm().item()
    for hit, evidence in zip(hits, window_cosines(siglip, PHRASES, files) - generic_cosines, strict=True):
        found = np.array([match["box"] or [np.nan] * 4 for match in hit.phrases])
        is_clear = abs(evidence.max(0) - 0.01) > ROUNDING  # rounding decides whether any other gets a box
        np.testing.assert_allclose(found[is_clear], point(evidence, windows(14, 14).numpy())[is_clear], atol=0.02)
    assert any(match["box"] for hit in hits for match in hit.phrases)


def test_a_bonus_does_not_depend_on_the_other_candidates():
    index = Index.build("captions.csv", "index", regions=True)
    scores = {hit.id: hit.score for hit in index.search(TEXT, rerank="phrases")}
    last, *others = reversed(scores)
    index.delete(others)
    assert [hit.score for hit in index.search(TEXT, rerank="phrases")] == pytest.approx([scores[last]], abs=1e-6)


def test_a_direction_is_checked_between_the_phrases_boxes():
    index = Index.build("photos", "index", regions=True)
    verdicts = set()
    for side, sign in (("left", 1), ("right", -1)):
        for hit in index.search(f"a red dog {side} of a blue boat", rerank="phrases"):
            dog, boat = hit.reasons["phrases"]
            offset = (sum(boat["box"][::2]) - sum(dog["box"][::2])) / 2 if dog["box"] and boat["box"] else 0
            holds = sign * offset > 0 if abs(offset) > 0.05 else None
            assert hit.reasons["relations"] == [
                {"subject": "red dog", "placement": side, "target": "blue boat", "holds": holds}
            ]
            bonus = (dog["margin"] + boat["margin"]) / 2 - {True: 0, None: 0.01, False: 0.02}[holds]
            assert hit.score - hit.reasons["model_score"] == pytest.approx(0.8 * bonus, abs=1e-6)
            verdicts.add(holds)
    assert verdicts >= {True, False}


def test_regions_follow_an_index_through_its_changes(tern, siglip, photos, encoded_photos):
    index = Index.build("photos", "index")
    with pytest.raises(TernError, match="holds no regions"):
        index.search(TEXT, rerank="phrases")
    first, second = write_photos(Path("uploads"), 2, seed=1)
    index.add([first.read_bytes()], ["before"])
    tern("index", "photos", "--out", "index", "--reranker", "phrases")
    index.refresh()
    index.add([second.read_bytes()], ["after"])
    index.update([photos[1].name], [{"note": "kept"}])
    photos[0].unlink()
    write_photos(Path("photos"), 1, seed=2)
    encoded_photos.clear()
    tern("index", "photos", "--out", "index")
    assert len(encoded_photos) == 1
    assert_as_transformers_finds(Index.open("index"), siglip, 7)
    assert_as_transformers_finds(Index.build("index", "copy"), siglip, 7)


def test_encoding_an_index_again_gives_it_the_new_models_regions(siglip, text_model, tmp_path):
    clip = save_dual_encoder(tmp_path / "clip", "clip")
    hits = Index.build("photos", "by-clip", model=clip, regions=True).search(TEXT, rerank="phrases")
    assert all(len(hit.reasons["phrases"]) == 2 for hit in hits)
    assert_as_transformers_finds(Index.build("by-clip", "by-siglip", model=siglip), siglip, 5)

    Index.build("photos", "plain", model=clip)
    assert_as_transformers_finds(Index.build("plain", "with-regions", model=siglip, regions=True), siglip, 5)

    teran = saved(tiny_model(text_model, features=load_model(siglip, torch.device("cpu")).features), "teran")
    assert len(Index.build("by-clip", "by-teran", model=teran).search(TEXT, rerank="phrases")) == 5
    assert not list(Path("by-teran").rglob("rerank.*"))


def test_a_store_gives_regions_without_its_photos(tern, siglip):
    tern("prepare", "captions.csv", "--out", "store", "--reranker", "phrases")
    Index.build("store", "index")
    Path("photos").rename("away")
    index = Index.build("store", "index", regions=True)
    Path("away").rename("photos")
    assert_as_transformers_finds(index, siglip, 5)


def saved(model, name):
    describe_model(Path(name), model, {})
    save_weights(Path(name), model)
    return name


def test_teran_matches_phrases_with_the_regions_that_it_has(tern, detr, text_model):
    tern("prepare", "captions.csv", "--out", "store", "--extractor", detr)
    run = saved(tiny_model(text_model, features=Store(Path("store")).spec), "run")
    hits = Index.build("store", "index", model=run).search(TEXT, rerank="phrases")
    model = load(run, "cpu")
    regions = model.encode_images([hit.path for hit in hits]).tokens.padded()
    phrases = torch.nn.functional.normalize(model.encode_texts(PHRASES).tokens.sum())
    np.testing.assert_allclose(best_cosines(hits), (regions @ phrases.T).amax(1), atol=ROUNDING)

    tern("evaluate", f"checkpoint={run}", "data.path=store", "split=all", "relevance=[]", "rerank=phrases", "out=out")
    assert "Where each word matched" in Path("out/report.html").read_text()


def test_a_released_index_with_graphs_and_no_regions_still_checks_a_texts_objects():
    shutil.copytree(FIXTURES / "v2", "v2")
    hits = Index.open("v2/heads-index").search("two dogs", rerank="graph")
    for hit in hits:
        dogs = sum(detected["class"] == "dog" for detected in hit.graph["objects"])
        agreement = min(dogs, 2) / max(dogs, 2)
        assert (hit.phrases, hit.graph["score"]) == ([], agreement)
        assert hit.score - hit.graph["model_score"] == pytest.approx(-0.8 * 0.02 * (1 - agreement), abs=1e-6)
    assert hits


def test_tern_encodes_each_detected_region_as_an_image_of_its_own(tern, detr, text_model):
    tern("prepare", "captions.csv", "--out", "store", "--extractor", detr)
    store = Store(Path("store"))
    model = tiny_model(text_model, "cls", features=store.spec, use_whole_image=False).eval()
    hits = Index.build("store", "index", model=saved(model, "run"), regions=True).search(TEXT, rerank="phrases")
    phrases = load("run", "cpu").encode_texts(PHRASES).vectors
    for hit, found in zip(hits, best_cosines(hits), strict=True):
        image = ImageBatch.read(store, np.array([store.collection.image_ids.index(hit.id)]))
        each = zip(image.features.values, image.boxes.values, strict=True)
        alone = [ImageBatch(Ragged.of([feature[None]]), Ragged.of([box[None]])) for feature, box in each]
        vectors = torch.cat([model.encode_regions(batch).vectors for batch in alone]).detach()
        np.testing.assert_allclose(found, (vectors @ phrases.T).amax(0), atol=ROUNDING)


@pytest.mark.parametrize("run", ["tuned", "heads"])
def test_an_adapted_run_has_the_same_bonuses_in_an_index_and_an_evaluation(tern, run):
    shutil.copytree(FIXTURES / "v3", "v3")
    index = Index.build("captions.csv", "index", model=f"v3/{run}", regions=True, dimensions=8)
    scores = {}
    for caption in CAPTIONS:
        hits = sorted(index.search(caption, rerank="phrases"), key=lambda hit: hit.id)
        scores[caption] = [hit.score - hit.reasons["model_score"] for hit in hits]
        margins = [np.mean([match["margin"] for match in hit.reasons["phrases"]]) for hit in hits]
        np.testing.assert_allclose(scores[caption], 0.8 * np.array(margins), atol=1e-4)
        assert np.ptp(margins) > 1e-3
    bonuses = np.array(list(scores.values()))
    ranks = (bonuses >= bonuses.diagonal()[:, None]).sum(1)

    settings = ["data.path=captions.csv", "split=all", "relevance=[]", "rerank=phrases", "graph.weight=1e6"]
    tern("evaluate", f"checkpoint=v3/{run}", "dimensions=8", "out=out", *settings)
    reranked = json.loads(Path("out/metrics.json").read_text())["reranked"]
    assert reranked["metrics"]["t2i/mrr"] == pytest.approx(np.mean(1 / ranks))


def test_what_phrases_cannot_rerank_is_refused(tern, photos):
    tern("index", "photos", "--out", "index")
    assert "Make it again with --regions." in tern("search", "index", TEXT, "--rerank", "phrases", status=1).err
    assert "--rerank graph" in tern("search", "index", "--image", photos[0], "--rerank", "phrases", status=1).err
    np.save("scores.npy", np.eye(5))
    settings = ["scores=scores.npy", "scores_rows=captions", "data.path=captions.csv", "relevance=[]", "out=out"]
    assert "checkpoint=RUN" in tern("evaluate", *settings, "rerank=phrases", status=1).err


def test_the_page_is_told_not_to_draw_a_pretrained_models_word_pieces():
    shutil.copytree(FIXTURES / "v3", "v3")
    for name, is_drawn in (("heads-index", False), ("teran-index", True)):
        with TestClient(create_app(f"v3/{name}"), base_url="http://localhost") as client:
            info = client.get("/api/info").json()
        assert (info["matches_words"], info["words_point"]) == (True, is_drawn)
