import pytest

from tern.data.collection import CaptionedImage, Collection


@pytest.fixture(scope="session")
def collect():
    """Makes a collection from each image's captions. The ids are "10", "11" and so on."""

    def make(*groups):
        images = (CaptionedImage(id=str(10 + n), captions=tuple(group)) for n, group in enumerate(groups))
        return Collection(images=tuple(images))

    return make


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The folder of an empty relevance cache."""
    monkeypatch.setenv("TERN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "relevance"
