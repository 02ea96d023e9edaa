"""Recipes, and how soon a mistake in a setting is refused."""

import json
import re

import pytest

import tern as library
from tern.runtime.settings import conf_folder
from tests.support import finish, start


@pytest.fixture
def configured(store, tmp_path, monkeypatch):
    """The checked settings of these overrides. `tmp_path` is the user's folder of configs."""
    monkeypatch.setattr("tern.training.fit.fit", lambda settings: settings)
    return lambda *overrides: library.train(store.folder, "out", *overrides, config_dir=tmp_path)


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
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
@pytest.mark.slow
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
    assert configured("loss=infonce").loss.keys() == {"_target_", "temperature", "hard_negative_weight"}
    assert configured("~loss", "+loss._target_=tests.own_parts.Spread").loss.keys() == {"_target_"}
    assert configured("loss=mine").loss == {"_target_": "tests.own_parts.PlainHinge", "margin": 0.7}
    assert not caplog.text


def test_infonce_warns_of_a_margin(configured, caplog):
    expected = configured("loss=infonce", "loss.temperature=0.3").loss
    assert configured("loss=infonce", "loss.temperature=0.3", "loss.margin=0.2").loss == expected
    assert "loss.margin=0.2 has no effect" in caplog.text


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("optim.warmup_step=1", "There is no setting optim.warmup_step. Did you mean optim.warmup_steps?"),
        ("lr=1", "Did you mean optim.lr?"),
        ("~optim.clipp", "Did you mean optim.clip?"),
        ("+data.batchsize=4", "Did you mean data.batch_size?"),
        ("experimnt=small", "Did you mean experiment?"),
        ("model.neighbors=3", "Did you mean model.neighbours?"),  # a key that only this experiment has
        ("loss=infoNCE", "There is no config loss=infoNCE. Did you mean loss=infonce?"),
    ],
)
def test_a_mistyped_key_or_config_gets_one_line_with_the_nearest(mistake, message, tern, configured, store):
    err = tern("train", f"data.path={store.folder}", "out=out", "experiment=siglip2", mistake, status=1).err
    assert message in err
    assert len(err.splitlines()) == 1
    with pytest.raises(library.TernError, match=re.escape(message)):
        configured("experiment=siglip2", mistake)


@pytest.mark.parametrize(
    ("arguments", "nearest"),
    [
        (["evaluate", "chekpoint=siglip2"], "checkpoint"),
        (["fetch", "model.text_modle=bert"], "model.text_model"),
        (["fetch", "experiment=smal"], "experiment=small"),
        (["train", "--multirun", "model=tern,teran", "sead=0,1"], "seed"),
    ],
)
def test_so_it_does_in_other_commands_and_in_sweeps(arguments, nearest, tern):
    err = tern(*arguments, status=1).err
    assert f"Did you mean {nearest}?" in err
    assert len(err.splitlines()) == 1


def test_the_environment_names_the_default_folder_of_configs(tern, configured, store, tmp_path, monkeypatch):
    for folder, seed in (("environment", 41), ("flag", 42)):
        write(tmp_path / folder / "experiment/mine.yaml", f"# @package _global_\nseed: {seed}\n")
    monkeypatch.setenv("TERN_CONFIG_DIR", str(tmp_path / "environment"))
    shown = ["train", "experiment=mine", "--cfg", "job"]
    assert "seed: 41" in tern(*shown).out
    assert "seed: 42" in tern(*shown, "--config-dir", tmp_path / "flag").out
    assert library.train(store.folder, "out", "experiment=mine").seed == 41
    assert library.train(store.folder, "out", "experiment=mine", config_dir=tmp_path / "flag").seed == 42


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


@pytest.mark.slow
def test_mistakes_are_refused_before_the_heavy_imports(store, tmp_path):
    data, out = f"data.path={store.folder}", f"out={tmp_path / 'out'}"
    mistakes = ["optim.rate=1", "model.pooling=max", "loss.margin=-1", "data.path=nowhere", "init_from=nowhere"]
    mistakes += ["+loss._target_=x", "+model.scorer._target_=nowhere.Scorer"]
    commands = [["train", data, out, mistake] for mistake in mistakes]
    commands += [["evaluate", data, out, "checkpoint=siglip2", key] for key in ("split=dev", "checkpoint=nowhere")]
    commands += [["prepare", "nowhere", "--out", "x"], ["export", store.folder, "--model", "nowhere", "--out", "x.npz"]]
    commands += [["index", "nowhere", "--out", "x"], ["search", "nowhere", "dog"], ["serve", "nowhere"]]
    _, err = finish(start("-c", REFUSING, json.dumps(commands, default=str)))
    assert "Traceback" not in err
