"""Adding, replacing and deleting by id."""

import os

import pytest
from PIL import Image

import tern as library


def test_added_photos_are_found_and_outlast_updates(shop, table, photos, tmp_path):
    reader, raw = library.Index.open(tmp_path / "index"), (photos / "0009.jpg").read_bytes()
    fields = [{"price": 1, "tags": ["new", "red"]}, {}, {"brand": "zeta"}]
    shop.add([photos / "0008.jpg", raw, Image.open(photos / "0010.jpg")], ["path", "bytes", "0000.jpg"], fields)
    assert (len(shop), len(reader)) == (10, 8)
    assert shop.get("bytes").path.read_bytes() == raw
    assert [hit.id for hit in shop.search("boat", where="tags=red")] == ["path"]
    updated = library.Index.build(table, tmp_path / "index")
    (hit,) = updated.search(photos / "0010.jpg", 1)
    assert (len(updated), hit.id, hit.fields) == (10, "0000.jpg", {"brand": "zeta"})
    copy = shop.get("bytes").path
    reader.delete(["bytes"])  # on the index as it is now, and not as the reader saw it
    assert len(reader) == 9
    assert not copy.exists()


def test_a_change_is_made_whole_or_not_at_all(shop, photos, tmp_path):
    def files():
        return {file: file.read_bytes() for file in (tmp_path / "index").rglob("[!.]*") if file.is_file()}

    before, good = files(), (photos / "0008.jpg").read_bytes()
    for change, cause in [
        (lambda: shop.add([*[good] * 9, b"broken"], [*"abcdefghij"]), "because of 'j'"),
        (lambda: shop.add([good, good], ["a", "a"]), "given twice"),
        (lambda: shop.add([good], ["a", "b"]), "1 photos, 2 ids"),
        (lambda: shop.add([good], fields=[{"price": "low"}]), "of the kind number"),
        (lambda: shop.add(photos / "0008.jpg"), "as a list"),
        (lambda: shop.add(7), "as a list"),
        (lambda: shop.add([None], ["0001.jpg"]), "Index.update"),
        (lambda: shop.update(["0001.jpg", "absent"], {"price": 1}), "no image 'absent'"),
        (lambda: shop.update(["0001.jpg"], {"price": "low"}), "of the kind number"),
        (lambda: shop.update(["0001.jpg"], [{}, {}]), "1 ids and 2 dicts"),
        (lambda: shop.update("0001.jpg", {}), "as a list"),
        (lambda: shop.delete(["0001.jpg", "absent"]), "Nothing was deleted"),
        (lambda: shop.delete("0001.jpg"), "as a list"),
    ]:
        with pytest.raises(library.TernError, match=cause):
            change()
        assert files() == before


def test_a_field_changed_by_id_stays_while_the_source_updates_the_others(shop, table, encoded, tern, tmp_path):
    def updated(old, new):
        table.write_text(table.read_text().replace(old, new))
        log = tern("index", table, "--out", tmp_path / "index").err
        shop.refresh()
        return log, shop.get("0003.jpg").fields

    before, scores = shop.get("0003.jpg").fields, {hit.id: hit.score for hit in shop.search("boat")}
    encoded.clear()
    shop.update(["0003.jpg"], fields={"price": 39, "added": None, "sale": True})
    expected = {"sku": "B", "brand": "apex", "price": 39, "in_stock": True, "sale": True}
    assert (before["price"], shop.get("0003.jpg").fields) == (50, expected)
    assert [hit.id for hit in shop.search("boat", where="price=39")] == ["0003.jpg"]
    assert {hit.id: hit.score for hit in shop.search("boat")} == pytest.approx(scores)

    log, fields = updated("B,apex,50", "B,zeta,55")
    assert fields == expected | {"brand": "zeta"}
    assert "price is overridden for 1 photo, as set by id: 0003.jpg" in log
    log, _ = updated("zeta,55", "zeta,39")  # the source catches up, and so is followed again
    assert ("price is overridden" in log, "sale is overridden" in log) == (False, True)
    assert updated("zeta,39", "zeta,20")[1]["price"] == 20
    assert not encoded


def test_a_changed_field_outlasts_a_new_photo_in_a_folder(photos, siglip, tmp_path):
    index = library.Index.build(photos, tmp_path / "index", model=siglip)
    index.update(["0000.jpg", "0001.jpg"], [{"stars": 5}, {"folder": "best"}])
    (photos / "0000.jpg").write_bytes(new := (photos / "0005.jpg").read_bytes())
    os.utime(photos / "0001.jpg", (0, 0))
    index = library.Index.build(photos, tmp_path / "index")
    assert {"stars": 5, "size": len(new)}.items() <= index.get("0000.jpg").fields.items()
    assert index.get("0001.jpg").fields["folder"] == "best"


def test_updating_a_field_keeps_an_uploads_photo_and_an_images_captions(table, photos, siglip, tmp_path):
    table.write_text("image,caption,price\n0000.jpg,a red boat,5\n0000.jpg,a boat,5\n0001.jpg,a tree,6\n")
    index = library.Index.build(table, tmp_path / "index", images=photos, model=siglip)
    index.add([raw := (photos / "0009.jpg").read_bytes()], ["upload"], [{"price": 1, "brand": "acme"}])
    index.update(["0000.jpg", "upload"], {"price": 9})
    for each in (index, library.Index.build(table, tmp_path / "index")):
        assert (each.get("upload").path.read_bytes(), each.get("upload").fields) == (raw, {"price": 9, "brand": "acme"})
        hits = each.search(photos / "0000.jpg", captions=True, where="price=9")
        assert sorted(hit.caption for hit in hits) == ["a boat", "a red boat"]


def test_a_deleted_id_stays_deleted_until_it_is_added_again(shop, table, photos, tern, tmp_path):
    whole = table.read_text()
    shop.delete(["0007.jpg"])
    for text in (whole, whole[: whole.index("0007.jpg")], whole):
        table.write_text(text)
        log = tern("index", table, "--out", tmp_path / "index").err
        assert len(library.Index.open(tmp_path / "index")) == 7
    assert "Left out 1 photo deleted by id: 0007.jpg" in log
    shop.add([photos / "0007.jpg"])
    assert library.Index.build(table, tmp_path / "index").get("0007.jpg").path == photos / "0007.jpg"


def test_a_fields_name_and_kind_go_with_its_last_value(shop, photos):
    shop.add([photos / "0008.jpg"] * 2, ["a", "b"], [{"weight": "heavy"}, {"weight": ["light"]}])
    shop.delete(["a"])
    assert [hit.id for hit in shop.search("boat", where="weight=light")] == ["b"]
    shop.update(["b"], {"weight": None})
    with pytest.raises(library.TernError, match="no field 'weight'"):
        shop.search("boat", where="weight=light")
    shop.update(["b"], {"weight": 3})
    assert [hit.id for hit in shop.search("boat", where="weight<4")] == ["b"]


def test_deleting_an_image_deletes_its_captions(table, photos, siglip, tmp_path):
    table.write_text("image,caption\n0000.jpg,a red boat\n0000.jpg,a boat\n0001.jpg,a tree\n")
    index = library.Index.build(table, tmp_path / "index", images=photos, model=siglip)
    index.delete(["0000.jpg"])
    assert [(hit.caption, hit.image) for hit in index.search(photos / "0000.jpg", captions=True)] == [
        ("a tree", "0001.jpg")
    ]
    index.delete(["0001.jpg"])
    assert index.search("boat") == []
    assert index.add([photos / "0005.jpg"]) == [hit.id for hit in index.search("boat")] == ["0005.jpg"]
