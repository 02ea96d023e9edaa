import pytest


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The folder of an empty relevance cache."""
    monkeypatch.setenv("TERN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "relevance"
