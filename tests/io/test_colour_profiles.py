"""Photos with ICC profiles. The profiles are written here, so that the right colours can be worked out by hand."""

import io
import struct
from itertools import product

import numpy as np
import pytest
from PIL import Image, ImageCms

from tern.io.photo_workers import InputSize, PhotoFile, decode
from tern.io.photos import open_photo

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
D50 = (0.9642, 1.0, 0.8249)
RED, GREEN, BLUE = (0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)  # sRGB's, in XYZ
LINEAR = b"curv" + bytes(8)
HALF_LIGHT = 188  # 1.055 * (128 / 255) ** (1 / 2.4) - 0.055, of 255


def fixed(*numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def xyz(colour):
    return b"XYZ " + bytes(4) + fixed(*colour)


def profile(space, tags, device=b"mntr", connection=b"XYZ "):
    tags = {b"wtpt": xyz(D50), **tags}
    table, body = struct.pack(">I", len(tags)), b""
    start = 132 + 12 * len(tags)
    for name, data in tags.items():
        table += name + struct.pack(">II", start + len(body), len(data))
        body += data
    header = struct.pack(">I4xI", start + len(body), 0x02100000) + device + space + connection + bytes(12) + b"acsp"
    return (header.ljust(68, b"\0") + fixed(*D50)).ljust(128, b"\0") + table + body


# Linear light, with the red and blue channels exchanged.
SWAPPED = profile(
    b"RGB ",
    {b"rXYZ": xyz(BLUE), b"gXYZ": xyz(GREEN), b"bXYZ": xyz(RED), b"rTRC": LINEAR, b"gTRC": LINEAR, b"bTRC": LINEAR},
)
GREY = profile(b"GRAY", {b"kTRC": LINEAR})


def press():
    """A press whose cyan ink is a neutral grey of L* = 50, which is 119 in sRGB. Its other inks are black."""
    lightness = [0 if m or y or k else 128 if c else 255 for c, m, y, k in product((0, 1), repeat=4)]
    ramp = bytes(range(256))
    grid = b"".join(bytes([level, 128, 128]) for level in lightness)
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + fixed(1, 0, 0, 0, 1, 0, 0, 0, 1) + ramp * 4 + grid + ramp * 3
    return profile(b"CMYK", {b"A2B0": table}, b"prtr", b"Lab ")


def saved(photo, kind, icc_profile):
    file = io.BytesIO()
    photo.save(file, kind, icc_profile=icc_profile, quality=100)
    return file.getvalue()


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "icc_profile", "shown"),
    [
        *[("RGB", (128, 0, 0), kind, SWAPPED, (0, 0, HALF_LIGHT)) for kind in ("PNG", "TIFF")],
        *[("RGB", (128,) * 3, kind, SWAPPED, (HALF_LIGHT,) * 3) for kind in ("JPEG", "WEBP", "HEIF", "AVIF")],
        ("P", (128, 0, 0), "PNG", SWAPPED, (0, 0, HALF_LIGHT)),
        ("RGBA", (128, 0, 0, 0), "PNG", SWAPPED, (255, 255, 255)),
        ("L", 128, "JPEG", GREY, (HALF_LIGHT,) * 3),
        ("LA", (128, 255), "PNG", GREY, (HALF_LIGHT,) * 3),
        ("I;16", 0x8000, "PNG", GREY, (HALF_LIGHT,) * 3),
        *[("CMYK", (255, 0, 0, 0), kind, press(), (119, 119, 119)) for kind in ("JPEG", "TIFF")],
        ("RGB", (128, 0, 0), "PNG", b"damaged", (128, 0, 0)),
        ("RGB", (128, 0, 0), "PNG", press(), (128, 0, 0)),  # left over from before a conversion
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_colours_are_converted_once(mode, colour, kind, icc_profile, shown):
    data = saved(Image.new(mode, (16, 16), colour), kind, icc_profile)
    for photo in (data, Image.open(io.BytesIO(data)), open_photo(data)):
        assert open_photo(photo).getpixel((8, 8)) == pytest.approx(shown, abs=3)


def test_an_srgb_profile_changes_no_pixel():
    pixels = np.random.default_rng(0).integers(0, 256, (700, 700, 3), np.uint8)
    decoded = decode(PhotoFile("", saved(Image.fromarray(pixels), "TIFF", SRGB)), [InputSize(32, 32, reducing_gap=2)])
    np.testing.assert_array_equal(decoded.images[0], pixels)


@pytest.mark.parametrize(
    ("mode", "colour", "icc_profile"), [("RGB", "grey", SWAPPED), ("CMYK", 255, press())], ids=["RGB", "CMYK"]
)
def test_a_large_photo_is_shrunk_before_its_colours_are_converted(mode, colour, icc_profile):
    data = saved(Image.new(mode, (1500, 1000), colour), "TIFF", icc_profile)
    decoded = decode(PhotoFile("", data), [InputSize(32, 32)])
    assert decoded.size == (500, 334)  # the shorter side keeps at least 320 pixels
    assert decoded.images[0].getpixel((9, 9)) == open_photo(data).getpixel((9, 9))
