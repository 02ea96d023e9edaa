"""Recipes, and how soon a mistake in a setting is refused."""

import inspect
import json

import pytest
import pytorch_lightning as pl

import tern as library
from tern.runtime.settings import conf_folder
from tern.training.settings import _trainer_arguments
from tests.support import finish, start


@pytest.fixture
def configured(store, tmp_path, monkeypatch):
    """The checked settings of these overrides. `tmp_path` is the user's folder of configs."""
    monkeypatch.setattr("tern.training.fit.fit", lambda settings: settings)
    return lambda *overrides: library.train(store.folder, "out", *overrides, config_dir=tmp_path)


def write(file, text):
    file.parent.mkdir(exist_ok=True)
    file.write_text(text)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tern_coco", ("cls", True, 2e-6, 80, 1000, 30)),
        ("tern_flickr30k", ("cls", True, 2e-6, 80, 1000, 30)),
        ("teran_coco", ("MrSw", False, 1e-5, 40, 0, 20)),
        ("teran_flickr30k", ("MrSw", False, 1e-5, 30, 1000, 20)),
    ],
)
def test_published_experiments_hold_the_published_settings(name, expected, configured):
    settings = configured(f"experiment={name}")
    model, optim = settings.model, settings.optim
    found = optim.lr, settings.data.batch_size, optim.warmup_steps, optim.decay_epoch
    assert (model["pooling"], model["share_final"], *found) == expected
    sizes = ("width", "reasoning_layers", "final_layers", "text_layers", "heads", "feedforward", "dropout")
    assert [model[key] for key in sizes] == [1024, 4, 2, 6, 4, 2048, 0.1]
    assert (optim.clip, settings.loss["margin"]) == (2.0, 0.2)


@pytest.mark.parametrize("model", ["tern", "teran"])
@pytest.mark.parametrize("experiment", [path.stem for path in conf_folder().glob("experiment/*.yaml")])
def test_a_recipe_takes_either_model_and_is_inherited_whole(experiment, model, configured, tmp_path):
    write(tmp_path / "experiment/mine.yaml", f"# @package _global_\ndefaults:\n  - {experiment}\n")
    settings = configured(f"experiment={experiment}", f"model={model}")
    assert (settings.model["pooling"] == "cls") == (model == "tern")
    assert configured("experiment=mine", f"model={model}") == settings


@pytest.mark.parametrize(
    ("experiment", "expected"),
    [("small", (1.0, "MrSw", False)), ("demo", (1.0, "MrSw", False)), ("teran_plus_small", (1.0, "MrSw", True)),
     ("teran_plus", (0.2, "MrSw", True)), ("siglip2", (0.025, "fused", None))],
)  # fmt: skip
def test_what_a_recipe_sets_for_teran(experiment, expected, configured):
    settings = configured(f"experiment={experiment}")
    assert (settings.loss["margin"], settings.model["pooling"], settings.model.get("distill")) == expected
    assert configured(f"experiment={experiment}", "model=tern").loss["margin"] == min(expected[0], 0.2)


def test_each_loss_has_its_own_settings(configured, tmp_path, caplog):
    write(tmp_path / "loss/mine.yaml", "_target_: tests.own_parts.PlainHinge\nmargin: 0.7\n")
    assert configured("loss=infonce").loss.keys() == {"_target_", "temperature"}
    assert configured("~loss", "+loss._target_=tests.own_parts.Spread").loss.keys() == {"_target_"}
    assert configured("loss=mine").loss == {"_target_": "tests.own_parts.PlainHinge", "margin": 0.7}
    assert not caplog.text


def test_released_ways_to_choose_infonce_still_do(configured, caplog):
    expected = configured("loss=infonce", "loss.temperature=0.3").loss
    assert configured("loss=infonce", "loss.temperature=0.3", "loss.margin=0.2").loss == expected
    assert "loss.margin=0.2 has no effect" in caplog.text
    assert configured("+loss.temperature=0.3").loss == expected


def test_an_own_file_by_model_still_applies(configured, tmp_path):
    write(tmp_path / "experiment/mine.yaml", "# @package _global_\ndefaults:\n  - small\n")
    write(tmp_path / "experiment/by_model/mine_teran.yaml", "# @package _global_\nloss:\n  margin: 0.6\n")
    assert configured("experiment=mine").loss["margin"] == 0.6


def test_the_trainers_arguments_are_known_without_importing_it():
    assert _trainer_arguments() == set(inspect.signature(pl.Trainer).parameters)


REFUSING = """
import json, sys
from tern.cli.app import main
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as stop:
        assert stop.code == 1, arguments
    assert not {"torch", "transformers", "faiss", "spacy"} & sys.modules.keys(), arguments
"""


def test_mistakes_are_refused_before_the_heavy_imports(store, tmp_path):
    data, out = f"data.path={store.folder}", f"out={tmp_path / 'out'}"
    mistakes = ["optim.rate=1", "model.pooling=max", "loss.margin=-1", "data.path=nowhere", "init_from=nowhere"]
    mistakes += ["+trainer.limit_trian_batches=2", "+loss._target_=x", "+model.scorer._target_=nowhere.Scorer"]
    commands = [["train", data, out, mistake] for mistake in mistakes]
    commands += [["evaluate", data, out, "checkpoint=siglip2", own] for own in ("split=dev", "checkpoint=nowhere")]
    commands += [["prepare", "nowhere", "--out", "x"], ["export", store.folder, "--model", "nowhere", "--out", "x.npz"]]
    commands += [["index", "nowhere", "--out", "x"], ["search", "nowhere", "dog"], ["serve", "nowhere"]]
    _, err = finish(start("-c", REFUSING, json.dumps(commands, default=str)))
    assert "Traceback" not in err
