import pytest

from tern.data.collection import CaptionedImage, Collection
from tern.evaluation.relevance import ParserUnavailable
from tern.evaluation.relevance.spice.spacy_model import find_spacy_model


@pytest.fixture(scope="session")
def collect():
    """Makes a collection from each image's captions. The ids are "10", "11" and so on."""

    def make(*groups):
        images = (CaptionedImage(id=str(10 + n), captions=tuple(group)) for n, group in enumerate(groups))
        return Collection(images=tuple(images))

    return make


@pytest.fixture(scope="session")
def spacy_model():
    try:
        return find_spacy_model()
    except ParserUnavailable as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def nlp(spacy_model):
    return spacy_model.load()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The folder of an empty relevance cache."""
    monkeypatch.setenv("TERN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "relevance"
