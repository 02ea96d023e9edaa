from collections import Counter

import pytest

from tern.backbones.tunable_image import TunableImageBackbone
from tern.backbones.tuning import Tunable
from tests.support import save_dual_encoder
from tests.training.sources.tables import TINY, write_source


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return save_dual_encoder(tmp_path_factory.mktemp("model"), layers=2)


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("TERN_CACHE", str(tmp_path / "cache"))
    return write_source(tmp_path / "data")


@pytest.fixture
def tune(tern, table, pretrained, tmp_path):
    def run(*overrides, data=table, out="run", status=0):
        arguments = [f"data.path={data}", f"model.pretrained={pretrained}", f"out={tmp_path / out}"]
        return tern("train", *arguments, *TINY, *overrides, status=status)

    return run


@pytest.fixture
def prepare(tern, pretrained, tmp_path):
    def run(source, *options):
        tern("prepare", source, "--extractor", pretrained, "--out", tmp_path / "store", *options)
        return tmp_path / "store"

    return run


@pytest.fixture
def frozen_reads(monkeypatch):
    """Counts the photos and the texts that go through the frozen blocks."""
    counts, run = Counter(), Tunable._run_frozen_blocks

    def counting(self, states, *more):
        counts["photos" if isinstance(self, TunableImageBackbone) else "texts"] += len(states)
        return run(self, states, *more)

    monkeypatch.setattr(Tunable, "_run_frozen_blocks", counting)
    return counts
