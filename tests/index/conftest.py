import pytest

from tern.data.scenes import draw_scenes


@pytest.fixture
def trained(siglip, tern, train, tmp_path):
    """Fills `tmp_path` with 14 scenes, their store, and a run with these overrides."""

    def make(*overrides):
        draw_scenes(tmp_path / "scenes", {"train": 8, "val": 3, "test": 3})
        tern("prepare", tmp_path / "scenes", "--extractor", siglip, "--out", tmp_path / "store")
        train("trainer.max_steps=2", *overrides, data=tmp_path / "store")
        return (tmp_path / name for name in ("scenes", "store", "run", "index"))

    return make
