"""WiSE-FT after a run with several validations, on a tiny SigLIP."""

import pytest
import safetensors.torch
import torch

from tern.data.captions import read_captions
from tern.data.scenes import draw_scenes
from tern.data.store_writer import write_store
from tern.models.history import read_history
from tern.models.run import SavedRun
from tern.models.saving import step_of
from tern.preparation import PhotoSource
from tern.training.module import RetrievalModule
from tests.support import weights_of

SETTINGS = ["experiment=finetune", "model.unfrozen_layers=1", "model.lora_rank=2", "data.batch_size=20"]
SETTINGS += ["data.similar_images=2", "optim.lr=3e-3", "trainer.precision=32-true", "trainer.steps=6"]
SETTINGS += ["validation.times=3", "validation.patience=null", "validation.shares=[0.5,0]"]
# Of the start, of steps 2, 4 and 6, and of alpha 0.5. No step beats the start, and the best is not the last.
RSUMS = [100.0, 80.0, 90.0, 70.0, 110.0]


@pytest.fixture(scope="module")
def scenes(siglip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    draw_scenes(folder / "scenes", {"train": 12, "val": 5})
    collection = read_captions(folder / "scenes")
    write_store(collection, PhotoSource(collection, str(siglip), torch.device("cpu")), folder / "store")
    return folder / "store"


@pytest.fixture
def tune(tern, scenes, tmp_path, monkeypatch):
    """Trains with these results of validation, in order. It must ask for all of them, and is killed if for more."""
    measure = RetrievalModule._measure

    def run(rsums, *overrides, out="run"):
        left = list(rsums)
        monkeypatch.setattr(RetrievalModule, "_measure", lambda *given: measure(*given) | {"rsum": left.pop(0)})
        result = tern("train", f"data.path={scenes}", f"out={tmp_path / out}", *SETTINGS, *overrides)
        assert not left
        return result

    return run


def test_it_interpolates_the_best_step_and_does_not_validate_the_start_again(tune, tmp_path):
    run = tmp_path / "run"
    with pytest.raises(IndexError):
        tune(RSUMS[:3])
    at_the_best_step = weights_of(run)
    assert "Before training it was 100.0, a gain of 10.0" in tune(RSUMS[3:]).out

    best = safetensors.torch.load_file(run / "model.safetensors")
    adapters = [name for name in best if "lora_B" in name]
    assert all(best[name].any() for name in adapters) and adapters
    for name in adapters:
        torch.testing.assert_close(best[name], at_the_best_step[f"model.{name}"] / 2)
        assert not torch.equal(weights_of(run)[f"model.{name}"], at_the_best_step[f"model.{name}"])
    assert step_of(SavedRun.open(run)) == 4

    tune([60.0], "trainer.steps=7")  # a further step that is no better leaves nothing to interpolate
    validations = [(point.step, point.alpha) for point in read_history(run) if point.metric == "rsum"]
    assert validations == [(0, 1), (2, 1), (4, 1), (6, 1), (4, 0.5), (7, 1)]


@pytest.mark.slow
def test_a_run_that_dies_between_interpolations_ends_alike(tune, tmp_path):
    shares = "validation.shares=[0.5,0.25]"
    tune([*RSUMS, 105.0], shares, out="whole")
    with pytest.raises(IndexError):
        tune(RSUMS, shares)
    tune([*RSUMS[3:], 105.0], shares)
    run, whole = tmp_path / "run", tmp_path / "whole"
    torch.testing.assert_close(weights_of(run), weights_of(whole), atol=0, rtol=0)
    assert (run / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    assert sorted(read_history(run)) == sorted(read_history(whole))
