import json

import pytest

from tern.evaluation.relevance import ParserUnavailable, RelevanceOptions, relevance
from tern.language.spacy_model import find_spacy_model

PIPELINE = ["tok2vec", "tagger", "parser", "attribute_ruler", "lemmatizer"]


def write_model(folder, **meta):
    """A model's description without its weights."""
    folder.mkdir(parents=True)
    (folder / "config.cfg").touch()
    meta = {"lang": "en", "name": "stub", "version": "1.2.3", "pipeline": PIPELINE} | meta
    (folder / "meta.json").write_text(json.dumps(meta))
    return folder


@pytest.fixture
def nothing_installed(monkeypatch):
    monkeypatch.setattr("tern.language.spacy_model._package_folder", lambda name: None)


def test_a_model_is_found_by_its_folder_or_its_package(tmp_path, monkeypatch):
    folder = write_model(tmp_path / "en_stub" / "en_stub-1.2.3")
    (folder.parent / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    for name in (str(folder), str(folder.parent), "en_stub"):
        model = find_spacy_model(name)
        assert model.folder == folder
        assert model.name.startswith("en_stub 1.2.3, spaCy ")


@pytest.mark.usefixtures("nothing_installed")
def test_the_hub_is_asked_when_no_model_is_installed(tmp_path, monkeypatch):
    snapshots = {"spacy/en_core_web_sm": write_model(tmp_path / "snapshot")}
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: str(snapshots[name]))
    assert find_spacy_model().folder == tmp_path / "snapshot"


@pytest.mark.usefixtures("nothing_installed")
def test_with_no_model_the_error_says_how_to_get_one(monkeypatch, collect, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ParserUnavailable, match="python -m spacy download en_core_web_sm"):
        relevance("spice", collect(["a dog"]))


@pytest.mark.parametrize("name", ["en_core_web_typo", "no/such folder", "json"])
def test_a_named_model_is_never_replaced_by_another(name):
    with pytest.raises(ParserUnavailable, match=f"{name} is none"):
        find_spacy_model(name)


@pytest.mark.parametrize(
    ("meta", "message"),
    [
        ({"lang": "de"}, "de_stub 1.2.3 is not one"),
        ({"pipeline": ["ner"]}, "needs an English model with a tagger"),
        ({"pipeline": None}, "no readable meta.json"),
        ({}, "does not load"),
    ],
)
def test_an_unsuitable_or_broken_model_is_refused(tmp_path, collect, meta, message):
    options = RelevanceOptions(spacy_model=str(write_model(tmp_path / "model", **meta)))
    with pytest.raises(ParserUnavailable, match=message):
        relevance("spice", collect(["a dog"]), options)
