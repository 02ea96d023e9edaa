"""`rerank=phrases`: the matching, worked out by hand, and an evaluation, against transformers' own SigLIP."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tern.backbones.siglip import SiglipWindows
from tern.backbones.windows import windows
from tern.data.ragged import Ragged
from tern.language.phrases import Phrase
from tern.models.encoding import Encoding
from tern.rerank.text.phrase_matching import PhraseMatches, choose_phrases
from tern.rerank.text.pointing import point
from tests.rerank.phrase_oracle import CAPTIONS, margins_of, write_photos

LEFT, RIGHT, MIDDLE = [0, 0, 0.5, 1], [0.5, 0, 1, 1], [0.25, 0, 0.75, 1]
REGIONS = Ragged(torch.tensor([[1.0, 0], [0, 1], [-0.6, -0.8]]), np.array([2, 1]))
BOXES = REGIONS.with_values(torch.tensor([LEFT, RIGHT, MIDDLE]))


def test_a_phrases_margin_is_its_best_cosine_less_its_baseline():
    wholes = torch.tensor([[0.8, 0.6], [-1, 0]])
    matches = PhraseMatches(Encoding(torch.eye(2)), Encoding(wholes, regions=REGIONS, region_boxes=BOXES))
    np.testing.assert_allclose(matches.cosines, [[1, 1], [-0.6, -0.8]])
    np.testing.assert_allclose(matches.margins, [[0.35, 0.45], [0.2, -0.4]], atol=1e-6)
    assert [matches.boxes(position, None).tolist() for position in (0, 1)] == [[LEFT, RIGHT], [MIDDLE, MIDDLE]]


def test_the_words_of_a_phrase_must_agree_on_one_of_terans_regions():
    words = Ragged(torch.tensor([[1.0, 0], [0, 1], [0, 1]]), np.array([2, 1]))
    matches = PhraseMatches(Encoding(torch.ones(2, 2), words), Encoding(torch.ones(2, 2), REGIONS, BOXES))
    np.testing.assert_allclose(matches.cosines, [[0.5**0.5, 1], [-1.4 * 0.5**0.5, -0.8]], rtol=1e-6)
    np.testing.assert_allclose(matches.margins, [[0, 0.5], [0, 0]], atol=1e-6)


def test_neighbouring_windows_outvote_a_lone_one_and_weak_evidence_gets_no_box():
    evidence = np.zeros((6, 6, 3))
    evidence[:3, 3:, 0] = 0.04  # around the window in row 1 and column 4
    evidence[5, 0, 0] = 0.05
    evidence[2:4, 2:4, 1] = 0.04
    evidence[2:4, 2:4, 2] = 0.009
    boxes = point(evidence.reshape(36, 3), windows(14, 14).double().numpy())
    x, y = (boxes[0, :2] + boxes[0, 2:]) / 2
    assert (x, y) == pytest.approx((5 / 7, 2 / 7), abs=0.03)
    assert boxes[1] == pytest.approx([5 / 14, 5 / 14, 9 / 14, 9 / 14], abs=0.01)
    assert np.isnan(boxes[2]).all()


def test_a_photo_that_is_one_region_gets_no_box():
    assert np.isnan(point(np.array([[0.5]]), np.array([[0.0, 0, 1, 1]]))).all()


def test_phrases_with_attributes_are_chosen_first():
    phrases = [Phrase("man", "man", False), Phrase("park", "park", False), Phrase("red hat", "hat", True)]
    assert [phrase.text for phrase in choose_phrases(phrases)] == ["man", "red hat"]


def test_an_evaluation_encodes_each_photo_once_and_ranks_by_the_bonuses(
    tern, siglip, spacy_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    photos = write_photos(Path("photos"))
    rows = [f"{photo},{caption}\n" for photo, caption in zip(photos, CAPTIONS, strict=True)]
    Path("captions.csv").write_text("image,caption\n" + "".join(rows))
    encoded = []
    embed = SiglipWindows.embed
    monkeypatch.setattr(SiglipWindows, "embed", lambda self, batch: encoded.extend(batch) or embed(self, batch))
    monkeypatch.setattr("tern.backbones.image_cache.CachedRegions.fits", lambda *_: False)

    settings = ["data.path=captions.csv", "split=all", "relevance=[]", "rerank=phrases", "graph.weight=1e6"]
    tern("evaluate", f"checkpoint={siglip}", "out=out", *settings)
    assert len(encoded) == len(photos)
    bonuses = np.array([margins_of(siglip, each, photos).mean(1) for each in CAPTIONS.values()])
    ranks = (bonuses >= bonuses.diagonal()[:, None]).sum(1)
    reranked = json.loads(Path("out/metrics.json").read_text())["reranked"]
    assert reranked["metrics"]["t2i/mrr"] == pytest.approx(np.mean(1 / ranks))
