import pytest

import tern as library
from tern.index import query_cache
from tern.models.retriever import Retriever


@pytest.fixture
def encoded(monkeypatch):
    """The batches of texts that go through a model from now on."""
    batches, encode_texts = [], Retriever.encode_texts

    def recording(self, texts):
        batches.append(list(texts))
        return encode_texts(self, texts)

    monkeypatch.setattr(Retriever, "encode_texts", recording)
    return batches


def test_a_repeated_text_is_encoded_once_and_its_hits_follow_the_index(shop, encoded, tmp_path):
    first = shop.search("red boat")
    shop.encode(["red boat"]).vectors.zero_()  # the caller's own copy
    assert shop.search_batch(["a dog", "red boat", "a dog"])[1] == first
    shop.delete([first[0].id])
    shop.update([first[1].id], fields={"price": 1234})
    after = shop.search("red boat")
    assert [hit.id for hit in after] == [hit.id for hit in first[1:]]
    assert after[0].fields["price"] == 1234
    assert encoded == [["red boat"], ["a dog"]]

    assert library.Index.open(tmp_path / "index").search("red boat") == after  # another copy of the model
    assert encoded[2:] == [["red boat"]]


def test_a_batch_may_be_larger_than_the_cache(shop, encoded, monkeypatch):
    monkeypatch.setattr(query_cache, "_MAX_BYTES", 2)
    monkeypatch.setattr(query_cache, "_size_in_bytes", lambda _: 1)
    assert len(shop.search_batch(["red", "boat", "dog"])) == 3
    shop.search_batch(["red", "boat", "dog"])
    assert encoded == [["red", "boat", "dog"], ["red"]]
