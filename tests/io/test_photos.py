import errno
import io
import os

import numpy as np
import pytest
from PIL import Image, ImageOps

from tern.data.captions import read_photo_folder
from tern.errors import TernError
from tern.io.photo_files import find_photos, walk_photos
from tern.io.photos import as_shown, load_photo, open_photo


@pytest.mark.parametrize(
    ("name", "photo", "shown"),
    [
        ("grey.png", Image.new("L", (4, 4), 90), (90, 90, 90)),
        ("print.tif", Image.new("CMYK", (4, 4), (255, 0, 0, 0)), (0, 255, 255)),
        ("palette.gif", Image.new("RGB", (4, 4), (255, 0, 0)).convert("P"), (255, 0, 0)),
        ("deep.png", Image.fromarray(np.full((4, 4), 0x8000, np.uint16)), (128, 128, 128)),
        ("clear.png", Image.new("RGBA", (4, 4), (0, 0, 0, 0)), (255, 255, 255)),
        ("veiled.png", Image.new("LA", (4, 4), (0, 128)), (127, 127, 127)),
        ("web.webp", Image.new("RGB", (4, 4), (0, 0, 255)), (0, 0, 255)),
    ],
)
def test_photos_are_read_as_a_viewer_shows_them(name, photo, shown, tmp_path):
    photo.save(tmp_path / name)
    assert load_photo(tmp_path / name).getpixel((1, 1)) == pytest.approx(shown, abs=2)


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        (np.array([0, 0.5, 1, np.nan], np.float32), [0, 128, 255, 0]),
        (np.array([0.5, 1, -3.4e38], np.float32), [128, 255, 0]),
        (np.array([0, 100, 200], np.float32), [0, 100, 200]),
        (np.array([-1000, 0, 3000], np.float32), [0, 64, 255]),
        (np.array([0, 2048, 4095], np.uint16), [0, 128, 255]),
        (np.array([0, 2048, 65535], np.uint16), [0, 8, 255]),
        (np.array([0, 2**20, 2**22], np.int32), [0, 64, 255]),
    ],
)
def test_a_deep_tiff_is_neither_black_nor_white(values, shown, tmp_path):
    Image.fromarray(values[None]).save(tmp_path / "scan.tif")
    assert np.asarray(load_photo(tmp_path / "scan.tif"))[0, :, 0].tolist() == shown


@pytest.mark.parametrize("suffix", ["jpg", "tif", "png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_once_as_pillow_turns_it(orientation, suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.effect_noise((30, 10), 50).convert("RGB").save(file := tmp_path / f"turned.{suffix}", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    np.testing.assert_array_equal(as_shown(load_photo(file)), expected)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(progressive, tmp_path):
    Image.effect_noise((64, 64), 50).save(file := tmp_path / "cut.jpg", progressive=progressive)
    data, whole = file.read_bytes(), load_photo(file)
    for lost in (1, 2):
        file.write_bytes(data[:-lost])
        np.testing.assert_array_equal(load_photo(file), whole)
    for length in (900, -40):
        file.write_bytes(data[:length])
        with pytest.raises(TernError, match=r"cut\.jpg is not a readable photo"):
            load_photo(file)


def test_a_photo_is_known_by_its_content_but_a_raw_file_is_no_tiff(tmp_path):
    for name, kind in (("IMG_1", "JPEG"), ("a.jpg_large", "PNG"), ("b.dat", "HEIF"), ("c.nef", "TIFF")):
        Image.new("RGB", (16, 16), "red").save(tmp_path / name, kind)
    (tmp_path / "d.dat").write_text("BM is no photo")
    assert find_photos(tmp_path) == ["IMG_1", "a.jpg_large", "b.dat"]
    assert load_photo(tmp_path / "b.dat").getpixel((1, 1)) == pytest.approx((255, 0, 0), abs=4)


def test_system_files_are_not_photos(tmp_path):
    bins = [f"{name}/e.jpg" for name in ("#snapshot", "@Recycle", "$Recycle.Bin", "@Recently-Snapshot", "~snapshot")]
    for name in ("b.JPG", "sub/a.webp", "._b.jpg", "Thumbs.db", "__MACOSX/c.jpg", ".cache/d.png", *bins):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_photos(tmp_path) == ["b.JPG", "sub/a.webp"]


def test_linked_folders_are_followed_once_and_other_formats_named(tmp_path, caplog):
    for name in ("photos/a.jpg", "photos/b.JXL", "elsewhere/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "photos/album").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "photos")
    assert read_photo_folder(tmp_path / "photos").image_ids == ["a.jpg", "album/c.png"]
    assert ".jxl files, which are in no format that tern reads (1): b.JXL" in caplog.text


def test_a_walk_stamps_the_photos_and_names_what_it_cannot_reach(tmp_path, monkeypatch, caplog):
    assert walk_photos(tmp_path).stamps == {}
    for name in ("z.jpg", "a/b.PNG", "a/b.txt", "a.mov", "closed/c.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"abc")
        os.utime(tmp_path / name, ns=(0, 5 * 10**9))
    (tmp_path / "drive").symlink_to(tmp_path / "offline")
    (tmp_path / "a/loop.jpg").symlink_to(tmp_path / "a/loop.jpg")
    os.mkfifo(tmp_path / "pipe.jpg")

    def scandir(path, real=os.scandir):
        if str(path).endswith("/closed"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    walk = walk_photos(tmp_path)
    expected = [(name, f"3 5000000000/{(tmp_path / name).stat().st_ctime_ns}") for name in ("a/b.PNG", "z.jpg")]
    assert list(walk.stamps.items()) == expected
    assert list(walk.others.values()) == [["a.mov"]]
    assert walk.unreachable == {
        "a/loop.jpg": os.strerror(errno.ELOOP),
        "closed": "Permission denied",
        "drive": "The link's target is missing",
        "pipe.jpg": "Not a regular file",
    }
    assert read_photo_folder(tmp_path).image_ids == ["a/b.PNG", "z.jpg"]
    assert "closed (Permission denied)" in caplog.text
    with pytest.raises(TernError, match=r"Cannot list .*closed: Permission denied"):
        walk_photos(tmp_path / "closed")


def encoded(photo, kind):
    photo.save(stream := io.BytesIO(), kind)
    return stream.getvalue()


def test_a_photo_may_be_bytes_or_an_array():
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    np.testing.assert_array_equal(open_photo(encoded(Image.fromarray(pixels), "PNG")), pixels)
    np.testing.assert_array_equal(open_photo(pixels[:, :, ::-1]), pixels[:, :, ::-1])
    assert open_photo(pixels[:, :, 0]).getpixel((1, 0)) == (3, 3, 3)
    assert open_photo(np.zeros((2, 2, 4), np.uint8)).getpixel((0, 0)) == (255, 255, 255)


def test_what_is_no_photo_is_refused(tmp_path):
    (file := tmp_path / "a.jpg").write_bytes(data := encoded(Image.effect_noise((64, 64), 50), "JPEG"))
    with Image.open(file) as closed:
        pass
    for photo, cause in (
        (None, "got NoneType"),
        ([file], "got list"),
        (b"", "not a readable photo"),
        (data[:900], "truncated"),
        (Image.open(io.BytesIO(data[:900])), "truncated"),
        (closed, "was closed"),
        (Image.new("RGB", (0, 0)), "is empty"),
        (np.zeros((4, 4, 3)), "got float64"),
        (np.zeros((3, 8, 8), np.uint8), r"of \[3, 8, 8\]"),
        (np.zeros((0, 8), np.uint8), r"of \[0, 8\]"),
        (tmp_path, "not a readable photo"),
    ):
        with pytest.raises(TernError, match=cause):
            open_photo(photo)


@pytest.mark.parametrize(
    ("side", "size"),
    [(None, (300, 799)), (2000, (300, 799)), (401, (300, 799)), (400, (150, 400)), (101, (75, 200)), (8, (38, 100))],
)
def test_a_jpeg_is_decoded_no_larger_than_a_thumbnail_needs(side, size, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (799, 300)).save(tmp_path / "a.jpg", exif=exif)
    assert load_photo(tmp_path / "a.jpg", side).size == size
