import csv
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from tern.errors import TernError
from tern.language import spacy_model as spacy_models
from tern.training.settings import DataSettings
from tern.training.sources import hard_captions
from tern.training.sources.collection_batches import CollectionBatches
from tern.training.sources.hard_captions import cached_parses, hard_captions_of, with_hard_captions
from tests.support import collection_of, tiny_model, weights_of

pytestmark = pytest.mark.usefixtures("spacy_model")

NOUNS = ["dog", "cat", "horse", "bird", "boat", "tree"]


def rewrite(table, file, wrong_captions=False):
    """Photos 2n and 2n + 1 show a black and a white thing of one sort, so each caption has one wrong one."""
    with table.open(newline="") as stream:
        splits = {row["image"]: row["split"] for row in csv.DictReader(stream)}
    with (table.parent / file).open("w", newline="") as stream:
        rows = csv.writer(stream)
        rows.writerow(["image", "caption", "split", "wrong"])
        for number, (image, split) in enumerate(splits.items()):
            colour, other = ("black", "white") if number % 2 else ("white", "black")
            # Articles differ, so that a noun finds no other to trade with.
            article, noun = ["a", "the", "this", "that", "my", "our"][number // 2 % 6], NOUNS[number // 2 % 6]
            place = "near the car" if number % 4 in (0, 3) else "near a horse"
            wrong = f"{article} {other} {noun} {place}" if wrong_captions and split == "train" else ""
            rows.writerow([image, f"{article} {colour} {noun} {place}", split, wrong])
    return table.parent / file


def test_they_train_as_listed_wrong_captions_do_and_a_resumed_run_is_the_same(tune, table, frozen_reads, tmp_path):
    plain, listed = rewrite(table, "plain.csv"), rewrite(table, "listed.csv", wrong_captions=True)
    common = ["data.caption_field=caption", "trainer.steps=4"]
    log = tune(*common, "data.hard_captions=1", data=plain, out="made").err
    assert "made 12 wrong captions from 12 of 12 captions" in log  # and none from the val and test captions
    read_once = frozen_reads["texts"]
    assert read_once == 24  # 12 right and 12 wrong; the tiny set's val captions repeat training ones

    tune(*common, "data.hard_captions=1", "trainer.max_steps=2", data=plain, out="resumed")
    assert (
        "data.hard_captions=1 (now 2)" in tune(*common, "data.hard_captions=2", data=plain, out="resumed", status=1).err
    )
    tune(*common, "data.hard_captions=1", data=plain, out="resumed")
    tune(*common, "data.negative_field=wrong", data=listed, out="listed")
    tune(*common, "data.hard_captions=0", data=plain, out="without")
    made, resumed, listed, without = (weights_of(tmp_path / run) for run in ("made", "resumed", "listed", "without"))
    torch.testing.assert_close(resumed, made, atol=0, rtol=0)
    torch.testing.assert_close(listed, made, atol=0, rtol=0)
    assert not all(torch.equal(made[name], without[name]) for name in made)
    assert frozen_reads["texts"] == read_once


def test_a_run_does_not_continue_on_the_hard_captions_of_another_parser(tune, table, monkeypatch):
    plain = rewrite(table, "plain.csv")
    settings = ["data.caption_field=caption", "trainer.steps=4", "data.hard_captions=1"]
    tune(*settings, "trainer.max_steps=2", data=plain, out="run")
    make = hard_captions.make_hard_captions
    monkeypatch.setattr(hard_captions, "make_hard_captions", lambda *args, **options: make(*args, **options)[1:])
    assert "was started with other hard captions" in tune(*settings, data=plain, out="run", status=1).err


def test_they_join_the_listed_ones_and_the_log_counts_other_languages(caplog):
    collection = collection_of([["A blue car"], ["A green car"], ["ein roter Hund am Strand"]])
    first = replace(collection.images[0], negatives=("A bus", "A green car"))
    collection = replace(collection, images=(first, *collection.images[1:]))
    with caplog.at_level("INFO", "tern"):
        found = with_hard_captions(collection, hard_captions_of(collection, 2, seed=0))
    assert [image.negatives for image in found.images] == [("A bus", "A green car"), ("A blue car",), ()]
    assert "made 2 wrong captions from 2 of 3 captions" in caplog.text
    assert "none from 1 caption that tern does not recognise as English" in caplog.text


def test_making_none_is_a_warning_or_an_error_where_nothing_else_would_train(caplog):
    collection = collection_of([["红色的衬衫"], ["un chien rouge"]])
    hard_captions_of(collection, 1, seed=0)
    assert [record.levelname for record in caplog.records if "made 0" in record.message] == ["WARNING"]
    with pytest.raises(TernError, match="need English captions"):
        hard_captions_of(collection, 1, seed=0, per_kind=10)


def test_a_limit_for_each_kind_is_refused_without_hard_captions():
    with pytest.raises(TernError, match=r"Give data\.hard_captions=1 too"):
        DataSettings.of({"path": "", "batch_size": 2, "hard_captions_per_kind": 10}, "data")


@pytest.mark.parametrize("per_kind", [None, 10])
def test_a_hard_caption_comes_with_its_own_caption(per_kind, text_model, store):
    wrong_of = {
        "A dog is chasing a cat": "A cat is chasing a dog",
        "A blue shirt and an orange hat": "An orange shirt and a blue hat",
    }
    captions = ("A tree", *wrong_of)
    images = [
        replace(image, captions=captions, caption_ids=tuple(f"{image.id}#{number}" for number in range(3)))
        for image in store.collection.images[:4]
    ]
    settings = DataSettings(path="", batch_size=2, hard_captions=1, hard_captions_per_kind=per_kind)
    batches = CollectionBatches(
        tiny_model(text_model), store, replace(store.collection, images=tuple(images)), settings, 0
    )
    texts = batches.collection.captions + batches.collection.negatives

    shown = Counter()
    for step in range(batches.steps_per_epoch):
        members = batches.members(step)
        for rows in np.split(members.texts, np.cumsum(members.text_counts)[:-1]):
            shown[tuple(texts[row] for row in rows)] += 1
    expected = list(wrong_of.items()) if per_kind else [("A tree",), *wrong_of.items()]
    assert shown == dict.fromkeys(expected, 4)


def test_a_caption_is_parsed_once(monkeypatch):
    captions = ["A red shirt and a blue hat", "Two dogs"]
    first = cached_parses(captions)
    assert first[captions[0]].tuples == [("shirt",), ("shirt", "red"), ("hat",), ("hat", "blue")]
    monkeypatch.delattr(hard_captions, "load_parser")
    assert cached_parses(captions[::-1]) == first


def test_a_missing_parser_is_named(monkeypatch):
    def unavailable():
        raise spacy_models.ParserUnavailable("SPICE needs it.")

    monkeypatch.setattr(hard_captions, "find_spacy_model", unavailable)
    hard_captions._parser_identity.cache_clear()
    with pytest.raises(TernError, match=r"data\.hard_captions needs .* spacy download"):
        cached_parses(["A dog"])
