"""A run's length in steps, its validations on the way, early stopping, and what the command says of them."""

import itertools
import math
import random
import shlex
import signal

import pytest
import pytorch_lightning as pl
import torch
import yaml

from tern.data.captions import read_captions
from tern.data.scenes import draw_scenes
from tern.models.history import HISTORY, LOSS, read_history
from tern.models.run import SavedRun
from tern.models.saving import is_stopped, step_of
from tern.runtime.composition import compose_config
from tern.training import module
from tern.training.api import training_settings
from tern.training.module import RetrievalModule
from tern.training.plan import RunPlan
from tests.support import finish, logged, start, tiny_overrides, weights_of

SHORT_EPOCHS = ["trainer.max_epochs=null", "+trainer.limit_train_batches=3"]


@pytest.fixture
def settings_of(store, text_model, tmp_path):
    def compose(*overrides):
        overrides = [f"data.path={store.folder}", f"out={tmp_path / 'run'}", *overrides]
        if "experiment=finetune" not in overrides:
            overrides.append(f"model.text_model={text_model}")
        return training_settings(compose_config("train", overrides, None), overrides)

    return compose


@pytest.fixture
def rsums(monkeypatch):
    """Fill this with the rsum that validation is to find at each step."""
    by_step, measure = {}, RetrievalModule._measure

    def scripted(self, *arguments):
        return measure(self, *arguments) | {"rsum": by_step[self.global_step]}

    monkeypatch.setattr(RetrievalModule, "_measure", scripted)
    return by_step


def validated_steps(run):
    return [point.step for point in read_history(run) if point.metric == "rsum"]


def test_a_plan_by_hand(settings_of):
    given = ["trainer.steps=102", "validation.times=5", "optim.warmup_steps=0.1", "trainer.log_every_n_steps=auto"]
    plan = RunPlan.of(settings_of(*given), 52)
    assert plan == RunPlan(
        102, steps_per_epoch=52, batches=102, warmup_steps=10, validation_interval=21, log_interval=2
    )
    assert plan.epochs == 2
    # An epoch takes 5 of 52 batches, in 3 steps. The seventh step takes batches 104 and 105.
    limited = settings_of("trainer.steps=7", "+trainer.limit_train_batches=5", "+trainer.accumulate_grad_batches=2")
    plan = RunPlan.of(limited, 52)
    assert (plan.steps_per_epoch, plan.epochs, plan.batches) == (3, 3, 106)


def test_what_the_user_gives_decides_over_the_recipe(settings_of):
    assert RunPlan.of(settings_of("experiment=finetune", "trainer.max_epochs=3"), 7).steps == 21
    assert RunPlan.of(settings_of("experiment=finetune", "model.unfrozen_layers=4"), 52).steps == 100
    assert RunPlan.of(settings_of("experiment=finetune", "model.unfrozen_layers=0"), 52).steps == 600
    assert RunPlan.of(settings_of("experiment=small", "trainer.steps=9"), 7).steps == 9
    assert settings_of("experiment=finetune").validation.times
    assert settings_of("experiment=finetune", "+trainer.val_check_interval=0.5").validation.times is None


@pytest.mark.slow
def test_the_planned_steps_are_those_that_lightning_takes(train_here, tmp_path):
    choose = random.Random(0).choice
    for trial in range(6):
        limit, accumulated = choose([2, 5, 0.4, 1.0]), choose([1, 2, 3])
        plans = []

        class Compare(pl.Callback):
            def on_train_start(self, trainer, module, plans=plans):
                plans.append((module.plan.steps, trainer.estimated_stepping_batches))

        arguments = [f"+trainer.limit_train_batches={limit}", f"+trainer.accumulate_grad_batches={accumulated}"]
        run = train_here(*arguments, callbacks=[Compare()], out=str(trial))
        assert plans == [(max(logged(run, "val/rsum")),) * 2]


def test_a_run_ends_within_an_epoch_and_can_be_extended(train, tmp_path):
    run = tmp_path / "run"
    settings = [*SHORT_EPOCHS, "validation.times=2", "optim.warmup_steps=0.25", "trainer.log_every_n_steps=auto"]
    err = train(*settings, "trainer.steps=8").err
    rates = {step: 5e-3 * min((step + 1) / 2, 1) * (1 + math.cos(math.pi * step / 8)) / 2 for step in range(1, 9)}
    assert logged(run, "train/lr") == pytest.approx(rates)
    assert validated_steps(run) == [4, 8]
    assert f"Step 8 of 8, epoch 2.67, loss {logged(run, 'train/loss')[8]:.4g} at" in err
    assert not is_stopped(SavedRun.open(run))
    assert "already taken its 8 steps. Raise trainer.steps to go on" in train(*settings, "trainer.steps=8").err

    err = train(*settings, "trainer.steps=11", "trainer.max_steps=9").err
    assert "Continuing after step 8 of 11." in err and "Paused after step 9 of 11" in err
    assert is_stopped(SavedRun.open(run))
    train(*settings, "trainer.steps=11")
    assert validated_steps(run) == [4, 8, 9, 11]
    assert {point.step: point.value for point in read_history(run) if point.metric == LOSS} == pytest.approx(
        logged(run, "train/loss")
    )


def test_a_run_that_stops_early_is_finished_and_says_why(train, rsums, tmp_path):
    run, settings = tmp_path / "run", [*SHORT_EPOCHS, "trainer.steps=14", "validation.times=7"]
    rsums |= {2: 10.0, 4: 5.0, 6: 20.0, 7: 1.0, 8: 20.0, 10: 15.0, 12: 30.0, 14: 25.0}
    train(*settings, "validation.patience=2", "trainer.max_steps=7")  # the validation at a pause does not count
    err = train(*settings, "validation.patience=2").err
    assert "Stopping early, after step 10 of 14: its last 2 validations did not improve rsum" in err
    assert (step_of(SavedRun.open(run)), is_stopped(SavedRun.open(run))) == (6, False)
    assert "Raise validation.patience to go on" in train(*settings, "validation.patience=2", "trainer.devices=1").err
    train(*settings, "validation.patience=3")
    assert validated_steps(run) == sorted(rsums)
    assert step_of(SavedRun.open(run)) == 12


def test_a_run_that_began_in_epochs_stays_finished_when_its_recipe_changes(tern, text_model, store, tmp_path):
    recipe = tmp_path / "conf/experiment/mine.yaml"
    recipe.parent.mkdir(parents=True)
    overrides = tiny_overrides(text_model, store.folder, tmp_path / "run", "experiment=mine")
    overrides = [given for given in overrides if "max_epochs" not in given and "warmup_steps" not in given]

    def train_with(**values):
        recipe.write_text("# @package _global_\n" + yaml.safe_dump({"defaults": ["small"], **values}))
        return tern("train", *overrides, f"--config-dir={tmp_path / 'conf'}").err

    train_with(trainer={"max_epochs": 1})
    changed = {"trainer": {"max_epochs": None, "steps": "auto"}, "optim": {"warmup_steps": 0.1}}
    assert "Raise trainer.max_epochs to go on" in train_with(**changed, validation={"times": 5})


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_validation_start", "on_validation_end"])
@pytest.mark.parametrize("more", [["validation.times=5"], ["validation.times=3", "validation.patience=1"]])
def test_a_run_that_dies_around_each_validation_ends_alike(hook, more, train_here, rsums, tmp_path):
    """With five validations it ends within an epoch. With three, each ends an epoch, and the second stops it."""
    rsums |= {2: 1.0, 3: 2.0, 4: 3.0, 6: 2.0, 8: 2.5}
    settings = [*SHORT_EPOCHS, "trainer.steps=8", "trainer.checkpoint_every_n_steps=5", *more]
    deaths = set()

    def die_once_at_each_step(self, trainer, *_):
        if trainer.global_step not in deaths:
            deaths.add(trainer.global_step)
            raise ZeroDivisionError

    whole, run = train_here(*settings, out="whole").path, tmp_path / "run"
    for attempts in itertools.count():
        try:
            train_here(*settings, callbacks=[type("Dies", (pl.Callback,), {hook: die_once_at_each_step})()])
            break
        except ZeroDivisionError:
            assert attempts < 8
    assert attempts >= 2
    torch.testing.assert_close(weights_of(run), weights_of(whole), atol=0, rtol=0)
    for file in ("model.safetensors", HISTORY):
        assert (run / file).read_bytes() == (whole / file).read_bytes()
    assert validated_steps(run) == ([2, 4, 6, 8] if len(more) == 1 else [3, 6])


@pytest.mark.slow
def test_two_ranks_stop_early_together(text_model, store, tmp_path):
    settings = [*SHORT_EPOCHS, "trainer.steps=20", "validation.times=10", "validation.patience=1", "optim.lr=0"]
    overrides = tiny_overrides(text_model, store.folder, tmp_path / "run", *settings, "trainer.devices=2")
    _, err = finish(start("train.py", *overrides))
    assert err.count("Stopping early, after step 4 of 20") == 1
    assert validated_steps(tmp_path / "run") == [2, 4]


@pytest.mark.parametrize(
    ("step", "advice"),
    [(4, "continues from the checkpoint after step 3."), pytest.param(1, "no checkpoint yet", marks=pytest.mark.slow)],
)
def test_ctrl_c_says_where_the_run_continues(step, advice, train, monkeypatch):
    batch_loss = module.batch_loss

    def interrupted(model, batch, *more):
        if batch.step == step:
            raise KeyboardInterrupt
        return batch_loss(model, batch, *more)

    monkeypatch.setattr(module, "batch_loss", interrupted)
    handler = signal.getsignal(signal.SIGINT)
    last_line = train("trainer.checkpoint_every_n_steps=3", status=130).err.splitlines()[-1]
    assert last_line.startswith("Stopped by Ctrl-C.")
    assert advice in last_line
    assert signal.getsignal(signal.SIGINT) == handler  # Lightning ignores Ctrl-C while it shuts down


@pytest.mark.slow
def test_the_command_that_training_suggests_runs_as_it_stands(tern, siglip, tmp_path):
    draw_scenes(tmp_path / "scenes", {"train": 12, "val": 3, "test": 3})
    rows = [f"{image.id},{image.captions[0]},a,{image.split}" for image in read_captions(tmp_path / "scenes").images]
    (tmp_path / "my table.csv").write_text("\n".join(["image,title,caption,split", *rows]))
    data = [f"data.path={tmp_path / 'my table.csv'}", f"data.images={tmp_path / 'scenes'}", "data.caption_field=title"]
    model = ["experiment=finetune", f"model.pretrained={siglip}", "model.unfrozen_layers=1", "trainer.steps=2"]
    err = tern("train", *data, *model, f"out={tmp_path / 'my run'}").err
    program, *arguments = shlex.split(err.splitlines()[-1])
    assert program == "tern" and set(data) < set(arguments)
    tern(*arguments, "relevance=[]")
    assert "<h2>Training" in (tmp_path / "my run/results/report.html").read_text()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trainer.steps=5", "trainer.max_epochs=2"], "either trainer.steps or trainer.max_epochs"),
        (["trainer.max_epochs=null"], "either trainer.steps or trainer.max_epochs"),
        (["trainer.steps=0"], "trainer.steps must be auto or a whole number"),
        (["optim.warmup_steps=1.5"], "or a fraction below 1"),
        (["validation.times=2", "+trainer.val_check_interval=2"], "both say when to validate"),
    ],
)
def test_a_plan_that_makes_no_sense_is_refused(overrides, message, settings_of):
    with pytest.raises(ValueError, match=message):
        settings_of(*overrides)
