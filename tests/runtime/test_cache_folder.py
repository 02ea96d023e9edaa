import pytest

from tern.runtime.cache import cache_folder


@pytest.fixture(autouse=True)
def places(tmp_path, monkeypatch):
    monkeypatch.delenv("TERN_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "earlier"))
    monkeypatch.setattr("tern.runtime.cache.user_cache_path", lambda *_, **__: tmp_path / "usual")


def test_a_new_cache_lies_in_the_systems_usual_place(tmp_path):
    assert cache_folder("text") == tmp_path / "usual" / "text"


def test_an_earlier_cache_is_found_unless_tern_cache_names_another(tmp_path, monkeypatch):
    (tmp_path / "earlier" / "tern").mkdir(parents=True)
    assert cache_folder("text") == tmp_path / "earlier" / "tern" / "text"
    monkeypatch.setenv("TERN_CACHE", str(tmp_path / "named"))
    assert cache_folder("text") == tmp_path / "named" / "text"
