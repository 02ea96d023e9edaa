"""`rerank=phrases`: the matching, worked out by hand, and an evaluation, against transformers' own SigLIP."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tern.backbones.siglip import SiglipWindows
from tern.data.ragged import Ragged
from tern.language.phrases import Phrase
from tern.models.encoding import Encoding
from tern.rerank.text.phrase_matching import choose_phrases, match_phrases
from tests.rerank.phrase_oracle import CAPTIONS, expected_matches, write_photos

LEFT, RIGHT, MIDDLE = [0, 0, 0.5, 1], [0.5, 0, 1, 1], [0.25, 0, 0.75, 1]
REGIONS = Ragged(torch.tensor([[1.0, 0], [0, 1], [-0.6, -0.8]]), np.array([2, 1]))
BOXES = REGIONS.with_values(torch.tensor([LEFT, RIGHT, MIDDLE]))


def test_each_phrase_takes_its_best_region_or_the_whole_image():
    images = Encoding(torch.tensor([[0.6, 0.8], [0, -1]]), regions=REGIONS, region_boxes=BOXES)
    matches = match_phrases(Encoding(torch.eye(2)), images)
    np.testing.assert_allclose(matches.cosines, [[1, 1], [0, -0.8]])
    np.testing.assert_array_equal(matches.boxes, [[LEFT, RIGHT], [[np.nan] * 4, MIDDLE]])


def test_the_words_of_a_phrase_must_agree_on_one_of_terans_regions():
    words = Ragged(torch.tensor([[1.0, 0], [0, 1], [0, 1]]), np.array([2, 1]))
    matches = match_phrases(Encoding(torch.ones(2, 2), words), Encoding(torch.ones(2, 2), REGIONS, BOXES))
    np.testing.assert_allclose(matches.cosines, [[0.5**0.5, 1], [-1.4 * 0.5**0.5, -0.8]], rtol=1e-6)
    assert matches.boxes[:, 1].tolist() == [RIGHT, MIDDLE]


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
    bonuses = np.array([expected_matches(siglip, phrases, photos)[0].mean(1) for phrases in CAPTIONS.values()])
    ranks = (bonuses >= bonuses.diagonal()[:, None]).sum(1)
    reranked = json.loads(Path("out/metrics.json").read_text())["reranked"]
    assert reranked["metrics"]["t2i/mrr"] == pytest.approx(np.mean(1 / ranks))
