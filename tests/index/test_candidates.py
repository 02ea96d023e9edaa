"""A source of candidates from outside the package, and what passes between it and the searcher."""

import json
import sys

import pytest
from fastapi.testclient import TestClient

import tern as library
from tern.index import segment_gallery
from tern.index.segments import SegmentList
from tests.index.conftest import FILTERS

KEYWORDS = '''
from tern.parts import Candidates


class KeywordCandidates(Candidates):
    """The items whose `field` is a word of the query."""

    def __init__(self, gallery, field):
        self.items = list(gallery)
        self.field = field

    def best_ids(self, query, count, conditions):
        words = query.text.split()
        matching = [item for item in self.items if "everything" in words or item.fields.get(self.field) in words]
        ids = [item.id for item in matching if all(condition.accepts(item) for condition in conditions)]
        return ids[:count]
'''

CARELESS = """
class Careless:
    def __init__(self, gallery):
        pass

    def best_ids(self, query, count, conditions):
        return ["0002.jpg", "deleted long ago", "0001.jpg", "0000.jpg", "0002.jpg", "0003.jpg"]
"""


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Writes a module and the config of a class in it, both outside the package."""
    (tmp_path / "conf/candidates").mkdir(parents=True)
    monkeypatch.setenv("TERN_CONFIG_DIR", str(tmp_path / "conf"))

    def write(name, source, config):
        (tmp_path / f"{name}.py").write_text(source)
        (tmp_path / f"conf/candidates/{name}.yaml").write_text(config)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, name, raising=False)

    write("keywords", KEYWORDS, "_target_: keywords.KeywordCandidates\nfield: brand\n")
    return write


def ids(hits):
    return [hit.id for hit in hits]


def test_a_toy_source_chooses_the_ids_and_the_model_ranks_them(shop, configure, tern, tmp_path):
    def search(*options):
        printed = tern("search", tmp_path / "index", "acme boat", "--json", *options).out
        return [(hit["id"], pytest.approx(hit["score"], abs=1e-5)) for hit in json.loads(printed)]

    ranking = [(hit.id, hit.score) for hit in shop.search("acme boat")]
    assert len(ranking) == 8
    acme = [hit for hit in ranking if hit[0] in ("0000.jpg", "0001.jpg", "0002.jpg")]
    assert search("--candidates", "keywords") == acme
    assert search("--candidates", "keywords", "--where", "price<50") == [hit for hit in acme if hit[0] != "0002.jpg"]
    assert search("--candidates", "keywords", "--group-by", "sku") == acme[:1]

    client = TestClient(library.create_app(tmp_path / "index", candidates="keywords", public_fields=["in_stock"]))
    hits = client.get("/api/search", params={"q": "apex", "where": "in_stock=true"}).json()["hits"]
    assert [hit["id"] for hit in hits] == ["0003.jpg"]


def test_a_source_is_made_again_when_the_index_changes(shop, configure, photos, tmp_path):
    index = library.Index.open(tmp_path / "index", candidates="keywords")
    assert index.search("zeta") == []
    index.add([photos / "0009.jpg"], ["new"], [{"brand": "zeta"}])
    assert ids(index.search("zeta")) == ["new"]


def test_a_condition_accepts_the_items_that_its_filter_should_keep(shop, configure, tmp_path):
    index = library.Index.open(tmp_path / "index", candidates="keywords")
    for where, numbers in FILTERS:
        assert sorted(ids(index.search("everything", where=where))) == [f"000{n}.jpg" for n in numbers], where


def test_unknown_and_repeated_ids_are_dropped_and_an_ignored_filter_ends(shop, configure, tmp_path):
    configure("careless", CARELESS, "_target_: careless.Careless\n")
    index = library.Index.open(tmp_path / "index", candidates="careless")
    assert sorted(ids(index.search("boat"))) == ["0000.jpg", "0001.jpg", "0002.jpg", "0003.jpg"]
    index.delete(["0003.jpg"])
    index.add([tmp_path / "photos/0003.jpg"], fields=[{"sku": "A"}])
    assert len(index.search("boat", k=2, group_by="sku")) == 1  # each round gives the same four, of one group


def test_a_wrong_source_is_refused(shop, configure, tern, tmp_path):
    error = tern("search", tmp_path / "index", "boat", "--candidates", "qdrant", status=1).err
    assert "--candidates must be one of" in error
    assert "faiss" in error
    configure("idle", "class Idle:\n    def __init__(self, gallery): ...\n", "_target_: idle.Idle\n")
    with pytest.raises(library.TernError, match="must be a Candidates"):
        library.Index.open(tmp_path / "index", candidates="idle")


def test_the_built_in_sources_ids_are_never_searched_for(shop, monkeypatch):
    """Such a search takes a pass over the whole index."""
    monkeypatch.setattr(segment_gallery, "_CACHED_IDS", 1)
    monkeypatch.setattr(SegmentList, "find", lambda *_: pytest.fail("An id was searched for."))
    assert len(shop.search("boat", where="price>0")) == 6
    assert len(shop.search("boat", group_by="sku")) == 5


def test_any_text_can_be_an_id(shop, photos):
    odd_ids = ['a"b', "ends in \\", '", "file": "', "索引\n", "\udce9"]
    shop.add([photos / "0009.jpg"] * len(odd_ids), odd_ids)
    assert ids(shop.search(photos / "0009.jpg", k=len(odd_ids))) == odd_ids
