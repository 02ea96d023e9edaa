"""The typed manifest and stamps say on disk what the released format does."""

import json
from pathlib import Path

import pytest

from tern.index.manifest import read_manifest, write_manifest
from tern.index.stamps import FeatureStamp, PhotoStamp

RELEASED = Path(__file__).parents[1] / "fixtures/v2"


@pytest.mark.parametrize("name", ["photo-index", "teran-index", "heads-index"])
def test_a_released_manifest_is_written_as_it_was_read(name, tmp_path):
    write_manifest(tmp_path, read_manifest(RELEASED / name))
    released = json.loads((RELEASED / name / "index.json").read_text())
    written = json.loads((tmp_path / "index.json").read_text())
    assert written["state"] != released["state"]
    assert (released["version"], written["version"]) == (2, 3)
    for key in released.keys() - {"state", "tern", "version"}:
        if key == "source":
            assert released[key].items() <= written[key].items()
        else:
            assert written[key] == released[key]


@pytest.mark.parametrize(
    ("text", "photo", "features"),
    [
        ("5120 17", PhotoStamp(5120, 17), None),
        ("5120 -17 5120 -17 0123456789ab", PhotoStamp(5120, -17, "0123456789ab"), None),
        ("00112233445566ff", None, FeatureStamp("00112233445566ff")),
        ("00112233445566ff 5120 17", None, FeatureStamp("00112233445566ff", "5120 17")),
        ("missing", None, None),
        (None, None, None),
    ],
)
def test_each_kind_of_stamp_reads_only_its_text(text, photo, features):
    assert PhotoStamp.parse(text) == photo
    assert FeatureStamp.parse(text) == features
    if features:
        assert str(features) == text
