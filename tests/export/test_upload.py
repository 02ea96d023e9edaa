"""`tern export --to postgres`, and the parts of an upload that need no database."""

import random
import re
import shutil

import numpy as np
import pytest

import tern as library
from tern.export.collection_summary import CollectionSummary
from tern.export.stored_digests import StoredDigests, image_digests
from tern.index.fields import FieldSummary
from tern.index.items import Entries, Item
from tern.index.segment_files import id_hashes
from tern.runtime.batching import batches_of
from tests.export.made_up_source import encoding_of
from tests.export.runs import save_run
from tests.support import ROOT, shop_store, tiny_model


def test_stored_digests_answer_as_a_dict_does():
    """Some hashes and digests end in a zero byte, which NumPy's strings drop."""
    choose = random.Random(0)
    stored = {f"{n}\udc80": choose.randbytes(6) + choose.choice([b"\0\0", b"\1\0", b"\0\1"]) for n in range(3000)}
    digests = StoredDigests(batches_of(list(stored.items()), 700))
    offered = [f"{n}\udc80" for n in choose.sample(range(4000), 3000)]
    assert digests.mark(offered) == [stored.get(image_id) for image_id in offered]
    absent = sorted(stored.keys() - set(offered))
    assert (len(digests), digests.unmarked_count) == (3000, len(absent))
    assert digests.unmarked(sorted([*stored, "never stored"])) == absent
    assert StoredDigests([]).mark(["a"]) == [None]


def test_a_digest_changes_with_all_that_is_stored():
    item = Item("a", "a.jpg", fields={"size": 1})
    encoding = encoding_of(["a"], has_regions=True)

    def digest(item=item, retypings=(), changed=None):
        copy = encoding.map(lambda tensor: tensor.clone())
        if changed:
            {"vectors": copy.vectors, "tokens": copy.tokens.values, "boxes": copy.boxes.values}[changed][-1, -1] += 0.01
        return image_digests(Entries([item], copy), dict(retypings))[0]

    changes = [{"file": "b.jpg"}, {"sha256": "00"}, {"is_copied": True}, {"fields": {}}]
    changes += [{"fields": {"size": value}} for value in (True, "1", [1], "\udc80")]
    digests = [digest(), *(digest(item._replace(**change)) for change in changes)]
    digests += [digest(changed=name) for name in ("vectors", "tokens", "boxes")]
    digests += [digest(retypings={"size": times}) for times in (1, 2)]
    assert len(set(digests)) == len(digests)
    assert digest(retypings={"other": 1}) == digest()


@pytest.mark.parametrize("distinct", [1, 50, 51, 52, 400])
def test_a_summary_in_batches_is_that_of_all_values(distinct):
    numbers = np.random.default_rng(0).permutation(600).tolist()
    items = [Item(str(n), fields={"one": n % distinct, "list": [str(n % distinct)]}) for n in numbers]
    summary = CollectionSummary({"one": "number", "list": "text", "absent": "date"})
    for batch in batches_of(items, 37):
        summary.add(batch)
    is_listed = distinct <= 50
    assert summary.field_summaries() == [
        FieldSummary("one", "number", list(range(distinct)) if is_listed else None, 0, distinct - 1),
        FieldSummary("list", "text", sorted(map(str, range(distinct))) if is_listed else None),
    ]
    assert summary.sample_ids == sorted(map(str, numbers), key=lambda image_id: id_hashes([image_id])[0])[:256]


@pytest.fixture(scope="module")
def shop(text_model, tmp_path_factory):
    """A store with fields, and a TERAN run."""
    folder = tmp_path_factory.mktemp("shop")
    return shop_store(folder / "store", 12), save_run(folder / "run", tiny_model(text_model))


@pytest.fixture
def export(tern, postgres_url):
    def run(source, *options, to="postgres", status=0):
        arguments = ("--to", to, "--url", postgres_url, "--collection", "shop", *options)
        return tern("export", source, *arguments, status=status).err

    return run


@pytest.mark.slow
def test_the_command_follows_an_index_and_names_its_flags(shop, export, tmp_path):
    store, run = shop
    index = library.Index.build(store.folder, tmp_path / "index", model=run)
    ids = store.collection.image_ids
    err = export(tmp_path / "index")
    assert f"holds {len(ids)} images: {len(ids)} uploaded, 0 unchanged, 0 removed" in err
    assert f"Left out {len(store.collection.captions)} captions" in err
    index.delete(ids[2:])
    assert "give --allow-removal" in export(tmp_path / "index", status=1)
    assert f"0 uploaded, 2 unchanged, {len(ids) - 2} removed" in export(tmp_path / "index", "--allow-removal")
    moved = shutil.copytree(tmp_path / "index", tmp_path / "moved")
    assert "Choose another --collection, or give --replace" in export(moved, status=1)
    assert "0 uploaded, 2 unchanged" in export(moved, "--replace")
    assert "goes with --to postgres, not with --to qdrant" in export(moved, to="qdrant", status=1)


@pytest.mark.slow
def test_an_exported_folder_is_searched_as_its_index_is(shop, tern, export, postgres_url, tmp_path):
    store, run = shop
    tern("export", store.folder, "--model", run, "--split", "all", "--out", f"{tmp_path}/folder/")
    export(tmp_path / "folder")
    local = library.Index.build(tmp_path / "folder", tmp_path / "index", model=run, text_fields=[])
    remote = library.Index.open(postgres_url, collection="shop")
    assert remote.fields == local.fields != []
    for text in store.collection.captions[:3]:
        hits, expected = remote.search(text), local.search(text)
        assert [(hit.id, hit.fields) for hit in hits] == [(hit.id, hit.fields) for hit in expected]
        assert [hit.score for hit in hits] == pytest.approx([hit.score for hit in expected], abs=1e-5)


@pytest.mark.slow
def test_the_documented_sql_finds_the_nearest_that_pass(postgres_url):
    import psycopg

    from tests.export.made_up_source import shop_items, source_of, upload

    items = shop_items(200)
    upload(source_of(items), postgres_url)
    vectors = encoding_of([item.id for item in items]).vectors
    query = re.search(r"```sql\n(.*?)```", (ROOT / "docs/databases.md").read_text("utf-8"), re.S)[1]
    with psycopg.connect(postgres_url, cursor_factory=psycopg.RawCursor) as connection:
        rows = connection.execute(query, [vectors[150].tolist()]).fetchall()
    best = [items[row] for row in (vectors[:100] @ vectors[150]).topk(10).indices]
    assert rows == [(item.id, item.fields["brand"], item.fields["price"]) for item in best]
