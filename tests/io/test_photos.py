import numpy as np
import pytest
from PIL import Image

from tern.data.photos import photo_collection
from tern.errors import TernError
from tern.io.photos import find_photos, load_photo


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


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (30, 10)).save(tmp_path / "turned.jpg", exif=exif)
    assert load_photo(tmp_path / "turned.jpg").size == (10, 30)


def test_a_truncated_photo_is_named(tmp_path):
    Image.effect_noise((64, 64), 50).save(file := tmp_path / "cut.jpg")
    file.write_bytes(file.read_bytes()[:900])
    with pytest.raises(TernError, match=r"cut\.jpg is not a readable photo"):
        load_photo(file)


def test_system_files_are_not_photos(tmp_path):
    for name in ("b.JPG", "sub/a.webp", "._b.jpg", "Thumbs.db", "__MACOSX/c.jpg", ".cache/d.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_photos(tmp_path) == ["b.JPG", "sub/a.webp"]


def test_linked_folders_are_followed_once_and_other_formats_named(tmp_path, caplog):
    for name in ("photos/a.jpg", "photos/b.HEIC", "elsewhere/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "photos/album").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "photos")
    assert photo_collection(tmp_path / "photos").image_ids == ["a.jpg", "album/c.png"]
    assert "b.HEIC" in caplog.text
