"""An update loses nothing that the user did not ask it to."""

import json
import os
import re
import shutil

import pytest

import tern as library
from tern.index import build
from tern.index.sources.photos import PhotoFilesSource


def held(index):
    return sorted(hit.id for hit in library.Index.open(index).search("boat", 99))


def test_another_source_needs_replace(shop, photos, tern, tmp_path):
    index, other = tmp_path / "index", tmp_path / "other"
    other.mkdir()
    shutil.copy(photos / "0011.jpg", other / "0000.jpg")
    assert "--replace" in tern("index", other, "--out", index, status=1).err
    assert len(held(index)) == 8
    tern("index", other, "--out", index, "--replace")
    assert held(index) == ["0000.jpg"]
    assert "--replace" in tern("index", photos, "--out", index, status=1).err


@pytest.mark.parametrize(("left", "is_refused"), [(3, True), (23, True), (24, False)])
def test_a_half_written_table_is_refused(left, is_refused, table, photos, siglip, encoded, tern, tmp_path):
    index, rows = tmp_path / "index", ["id,image\n", *(f"p{n},{n % 12:04}.jpg\n" for n in range(30))]
    table.write_text("".join(rows))
    tern("index", table, "--images", photos, "--id-field", "id", "--model", siglip, "--out", index)
    table.write_text("".join(rows[: 1 + left]) + "new,0000.jpg\n")
    encoded.clear()
    for options in ([], ["--replace"]):
        err = tern("index", table, "--out", index, *options, status=int(is_refused)).err
        assert (f"remove {30 - left} of the 30 photos" in err and "--allow-removal" in err) == is_refused
    assert (len(held(index)), encoded) == ((30, []) if is_refused else (25, ["new"]))
    tern("index", table, "--out", index, "--allow-removal")
    assert len(held(index)) == left + 1


def test_a_half_written_table_under_a_new_name_is_refused_even_with_replace(shop, table, photos, tern, tmp_path):
    export = table.with_name("tuesday.csv")
    export.write_text("".join(table.read_text().splitlines(keepends=True)[:3]))
    for options in ([], ["--replace"]):
        refusal = tern("index", export, "--images", photos, "--out", tmp_path / "index", *options, status=1).err
        assert "remove 6 of the 8 photos" in refusal


def test_an_empty_mount_point_in_the_source_is_refused(photos, siglip, tern, tmp_path):
    (photos / "nas").mkdir()
    for photo in photos.glob("000*.jpg"):
        photo.rename(photos / "nas" / photo.name)
    tern("index", photos, "--model", siglip, "--out", tmp_path / "index")
    (photos / "nas").rename(tmp_path / "unmounted")
    (photos / "nas").mkdir()
    assert "remove 10 of the 12 photos" in tern("index", photos, "--out", tmp_path / "index", status=1).err
    assert "keeps its 12 photos" in tern("index", photos / "nas", "--out", tmp_path / "index", status=1).err
    assert len(held(tmp_path / "index")) == 12


def test_changes_by_id_go_only_with_replace_and_allow_removal(shop, table, photos, tern, tmp_path):
    index, other, raw = tmp_path / "index", tmp_path / "other", (photos / "0009.jpg").read_bytes()
    shop.add([raw, photos / "0010.jpg"], ["bytes", "path"], [{"price": 1.5}, {}])
    shop.update(["0000.jpg"], {"price": 2})
    shop.delete(["0001.jpg"])
    table.write_text(table.read_text().replace("49.99", "on request"))
    tern("index", table, "--out", index, "--replace")
    tern("index", table, "--out", index, "--allow-removal")
    shop.refresh()
    assert (shop.get("bytes").fields, shop.get("0000.jpg").fields["price"], len(shop)) == ({"price": "1.5"}, "2", 9)

    shutil.copytree(photos, other, ignore=shutil.ignore_patterns("001*", "*[3-9].jpg"))
    tern("index", other, "--out", index, "--replace")
    shop.refresh()
    assert held(index) == ["0000.jpg", "0002.jpg", "bytes", "path"]
    assert (shop.get("bytes").path.read_bytes(), shop.get("path").path) == (raw, photos / "0010.jpg")

    tern("index", other, "--out", index, "--replace", "--allow-removal")
    shop.refresh()
    assert held(index) == ["0000.jpg", "0001.jpg", "0002.jpg"]
    assert "price" not in shop.get("0000.jpg").fields
    assert not [*index.glob("photos/*/*"), *index.glob("absent-edits-*")]


def test_an_updated_field_outlasts_its_rows_absence(shop, table, siglip, tern, tmp_path):
    shop.update(["0000.jpg"], {"price": 2, "brand": None, "sale": True})
    shop.update(["0001.jpg"], {"sku": "no number"})
    shop.delete(["0002.jpg"])
    whole = table.read_text()
    table.write_text("".join(line for line in whole.splitlines(True) if not line.startswith(("0000", "0001"))))
    assert "kept for the return of 0000.jpg, 0001.jpg" in tern("index", table, "--out", tmp_path / "index").err
    shop.delete(["0003.jpg"])
    tern("index", tmp_path / "index", "--out", tmp_path / "copy")
    tern("index", tmp_path / "copy", "--model", siglip, "--out", tmp_path / "new")

    table.write_text(re.sub(r",[A-D],", ",7,", whole))
    kinds = ["--field", "price=text", "--field", "sku=number"]
    assert "0001.jpg is back without" in tern("index", table, "--out", tmp_path / "new", *kinds).err
    index = library.Index.open(tmp_path / "new")
    (hit,) = index.search("boat", where="sale=true")
    assert hit.fields == {"sku": 7, "price": "2", "added": "2024-01-31", "in_stock": True, "sale": True}
    assert (len(index), index.get("0001.jpg").fields["sku"]) == (6, 7)


@pytest.mark.parametrize(("end", "cause"), [("0007.jpg,,,7", "cut short, after 4 of this row's 6"), (None, "is empty")])
def test_a_table_that_ends_too_early_is_refused(end, cause, shop, table, tern, tmp_path):
    start = table.read_text().partition("0007.jpg")[0]
    table.write_text(start + end if end else "")
    assert cause in tern("index", table, "--out", tmp_path / "index", status=1).err
    for whole_end in ("0007.jpg,,,7\n", "0007.jpg,,,7,,"):
        table.write_text(start + whole_end)
        tern("index", table, "--out", tmp_path / "index", "--dry-run")


def test_a_refused_update_names_its_id_and_a_misspelt_field(shop):
    for fields, cause in (({"price": "x"}, "is of the kind number"), ({"Price": 5}, "'Price' as 'price'")):
        with pytest.raises(library.TernError, match=f"because of '0001.jpg'.*{cause}"):
            shop.update(["0000.jpg", "0001.jpg"], [{"price": 1}, fields])


def test_changes_by_id_go_on_while_an_update_encodes(shop, table, photos, encoded, monkeypatch, tmp_path):
    table.write_text(table.read_text().replace("9.5", "8") + "0008.jpg,E,apex,1,,\n0009.jpg,E,apex,2,,\n")
    encode, upload = PhotoFilesSource.images, (photos / "0011.jpg").read_bytes()
    monkeypatch.setattr(build, "WRITE_PATIENCE_SECONDS", 0)

    def change_first(self, positions):
        if positions:
            shop.update(["0000.jpg"], {"brand": "zeta"})
            shop.delete(["0001.jpg"])
            shop.add([upload], ["0009.jpg"])
            with pytest.raises(library.TernError, match="Another process"):
                library.Index.build(table, tmp_path / "index")
        return encode(self, positions)

    monkeypatch.setattr(PhotoFilesSource, "images", change_first)
    encoded.clear()
    index = library.Index.build(table, tmp_path / "index")
    assert encoded == ["0008.jpg", "0009.jpg"]
    assert held(tmp_path / "index") == [f"{number:04}.jpg" for number in range(10) if number != 1]
    assert [index.get("0000.jpg").fields[name] for name in ("brand", "price")] == ["zeta", 8]
    assert (index.get("0009.jpg").path.read_bytes(), index.search(photos / "0008.jpg")[0].id) == (upload, "0008.jpg")


def test_plain_results_show_an_id_that_the_path_does_not(shop, photos, tern, tmp_path):
    shop.add([photos / "0009.jpg"], ["clog"])
    lines = {line.split(maxsplit=1)[1] for line in tern("search", tmp_path / "index", "boat").out.splitlines()}
    assert {f"clog  {photos / '0009.jpg'}", str(photos / "0000.jpg")} < lines


def test_one_update_in_a_lower_precision_sets_no_default(photos, siglip, encoded, tern, tmp_path):
    def update(name, *options):
        shutil.copy(photos / "0000.jpg", photos / name)
        encoded.clear()
        return tern("index", photos, "--model", siglip, "--out", tmp_path / "index", *options).err, len(encoded)

    update("a.jpg")
    for name, options, precision, count in [
        ("b.jpg", ["--precision", "int8"], "int8", 1),
        ("c.jpg", [], "fp32", 1),
        ("d.jpg", ["--precision", "fp32"], "fp32", 16),  # which mends b.jpg
        ("e.jpg", ["--precision", "fp32"], "fp32", 1),
    ]:
        log, encoded_count = update(name, *options)
        assert (f"Encoding photos in {precision}" in log, encoded_count) == (True, count)


@pytest.mark.parametrize("source", ["photos", "table"])
def test_two_swapped_photos_of_one_size_and_time_are_noticed(source, table, photos, siglip, encoded, request, tmp_path):
    first, second, source = photos / "0000.jpg", photos / "0001.jpg", request.getfixturevalue(source)
    for photo in (first, second):
        photo.write_bytes(photo.read_bytes().ljust(20_000, b"\0"))
        os.utime(photo, (1, 1))
    library.Index.build(source, tmp_path / "index", images=photos if source == table else None, model=siglip)
    first.rename(photos / "spare")
    second.rename(first)
    (photos / "spare").rename(second)
    (photos / "0002.jpg").chmod(0o600)
    encoded.clear()
    index = library.Index.build(source, tmp_path / "index")
    assert (encoded, index.search(first, 1)[0].id) == (["0000.jpg", "0001.jpg"], "0000.jpg")


def test_a_store_is_refused_once_its_photo_has_been_replaced(trained, tern):
    scenes, store, run, index = trained()
    os.utime(scenes / "0001.jpg")
    tern("index", store, "--model", run, "--out", index)
    shutil.copy(scenes / "0002.jpg", scenes / "0003.jpg")
    assert "1 photo that changed after it was made: 0003.jpg" in tern("index", store, "--out", index, status=1).err


def test_the_same_photos_in_a_new_place_are_not_encoded_again(photos, siglip, encoded, tmp_path):
    library.Index.build(photos, tmp_path / "index", model=siglip)
    moved = shutil.copytree(photos, tmp_path / "moved", copy_function=shutil.copy)  # with new times
    encoded.clear()
    assert library.Index.build(moved, tmp_path / "index").get("0003.jpg").path == moved / "0003.jpg"
    assert not encoded


def test_what_cannot_be_reached_is_kept(photos, siglip, tern, monkeypatch, tmp_path):
    index, drive = tmp_path / "index", tmp_path / "drive"
    for folder, name in ((drive, "0000.jpg"), (photos / "locked", "0001.jpg")):
        folder.mkdir()
        (photos / name).rename(folder / name)
    (photos / "linked").symlink_to(drive)
    tern("index", photos, "--model", siglip, "--out", index)
    before, scandir = held(index), os.scandir
    assert {"linked/0000.jpg", "locked/0001.jpg"} < {*before}

    def refusing(path):  # modes do not stop root
        if str(path).rstrip("/").endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    drive.rename(tmp_path / "offline")
    (photos / "0002.jpg").unlink()
    for _ in range(2):
        warnings = tern("index", photos, "--out", index).err
        assert warnings.count("is kept") == 2
        assert held(index) == [name for name in before if name != "0002.jpg"]


def test_an_update_remembers_its_options(table, photos, siglip, encoded, tern, tmp_path):
    index = tmp_path / "index"
    table.write_text("code,picture,price\n" + "".join(f"p{n},{n:04}.jpg,{n}\n" for n in range(11)))
    options = [
        "--images",
        photos,
        "--id-field",
        "code",
        "--image-field",
        "picture",
        "--factory",
        "SQ8",
        "--recall",
        0.5,
    ]
    tern("index", table, "--model", siglip, "--out", index, *options)
    assert "Nothing has changed" in tern("index", table, "--out", index).err
    table.write_text("code,picture,price\n" + "".join(f"p{n},{n:04}.jpg,{n + 0.5}\n" for n in range(12)))
    encoded.clear()
    assert "12 images, in SQ8" in tern("index", table, "--out", index).out
    assert encoded == ["p11"]
    assert library.Index.open(index).get("p3").fields == {"code": "p3", "price": 3.5}
    assert json.loads((index / "index.json").read_text())["recall"] == 0.5
    assert "searched exactly" in tern("index", table, "--out", index, "--factory", "auto").out


@pytest.mark.parametrize("file", ["index.json", "model/run.json", "model/model.safetensors", "*/images/vectors.npy"])
def test_building_again_mends_a_file_that_is_cut_short(file, photos, siglip, tern, tmp_path):
    index = tmp_path / "index"
    tern("index", photos, "--model", siglip, "--out", index)
    os.truncate(next(index.glob(file)), 30)
    assert "damaged" in tern("search", index, "boat", status=1).err
    assert "damaged" in tern("index", photos, "--model", siglip, "--out", index).err
    assert len(held(index)) == 12


@pytest.mark.slow
def test_a_run_that_is_cut_short_is_refused(train, store, tern, tmp_path):
    train("trainer.max_steps=1")
    tern("index", store.folder, "--model", tmp_path / "run", "--out", tmp_path / "index")
    os.truncate(tmp_path / "run" / "model.safetensors", 300)
    assert "is damaged" in train("trainer.max_steps=1", status=1).err
    assert (
        "is damaged"
        in tern("index", store.folder, "--model", tmp_path / "run", "--out", tmp_path / "index", status=1).err
    )
