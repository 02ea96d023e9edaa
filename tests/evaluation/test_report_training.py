"""The curves of a run in report.html."""

import random
import re
import shutil
from types import SimpleNamespace

import pytest

from tern.evaluation.report_training import Axis, TrainingCurves
from tern.models.history import HISTORY, LOSS, Point, append_history, read_history, start_history
from tests.support import logged


def test_an_axis_by_hand():
    assert Axis.of_values([271.3, 336.0], 180, 20).ticks == {"260": 180, "280": 140, "300": 100, "320": 60, "340": 20}
    assert Axis.of_steps(3, 0, 30).ticks == {"0": 0, "1": 10, "2": 20, "3": 30}
    assert list(Axis.of_steps(2500, 0, 1).ticks) == ["0", "500", "1,000", "1,500", "2,000", "2,500"]


def test_an_axis_encloses_any_values_with_a_few_true_ticks():
    generator = random.Random(0)
    for _ in range(500):
        scale, offset = 10 ** generator.uniform(-4, 3), generator.choice([0, -3, 600])
        values = [offset + scale * generator.randint(0, 9) for _ in range(generator.randint(1, 4))]
        axis = Axis.of_values(values, 0, 100)
        assert all(0 <= axis.place(value) <= 100 for value in values)
        assert 2 <= len(axis.ticks) <= 7
        for label, place in axis.ticks.items():
            assert axis.place(float(label.replace(",", ""))) == pytest.approx(place, abs=0.11)


@pytest.mark.parametrize(("weights", "alpha"), [("model.safetensors", 0.75), ("last.ckpt", 1)])
def test_a_long_run_shows_means_and_the_weights_that_were_evaluated(weights, alpha):
    history = [Point(0, "rsum", 5.0), *(Point(step, LOSS, step) for step in range(1, 302))]
    history += [Point(301, "rsum", 7.0), Point(301, "rsum", 9.0, 0.75), Point(301, "rsum", 8.0, 0.5)]
    curves = TrainingCurves.of(SimpleNamespace(history=history, origin={"step": 301, "weights": weights}))
    assert [(point.step, point.value) for point in curves.losses[:2] + curves.losses[-1:]] == [
        (3, 2),
        (6, 5),
        (301, 301),
    ]
    assert (curves.start.value, curves.chosen.alpha) == (5, alpha)


def test_a_history_drops_what_a_kill_cut_short_and_the_steps_that_are_retaken(tmp_path):
    start_history(tmp_path, 0)
    append_history(tmp_path, [Point(1, LOSS, 0.5), Point(2, LOSS, 0.25)])
    with (tmp_path / HISTORY).open("a") as stream:
        stream.write("2,rsum,400.0,0.7")  # of 0.75
    assert read_history(tmp_path) == [Point(1, LOSS, 0.5), Point(2, LOSS, 0.25)]
    start_history(tmp_path, 1)
    append_history(tmp_path, [Point(2, LOSS, 0.125)])
    assert (tmp_path / HISTORY).read_text() == "step,metric,value,alpha\n1,loss,0.5,1.0\n2,loss,0.125,1.0\n"


def test_the_report_draws_a_resumed_run_whatever_its_logger(train, tern, store, tmp_path):
    run = tmp_path / "run"

    def report():
        tern("evaluate", f"checkpoint={run}", f"data.path={store.folder}", f"out={tmp_path / 'out'}", "relevance=[]")
        return (tmp_path / "out/report.html").read_text()

    train("trainer.max_steps=3", "logger=tensorboard")
    train()
    page = report()
    section = page[page.index("<h2>Training") : page.index("<h2>Over k")]
    losses, validations = (points.split() for points in re.findall(r'<polyline[^>]* points="([^"]*)"', section))
    assert [float(point.split(",")[0]) for point in losses] == [48 + 16.5 * step for step in range(1, 17)]
    assert len(validations) == 3  # at the pause, and after each epoch
    rsums = logged(run, "val/rsum")
    best = max(rsums, key=rsums.get)
    assert f"the evaluated weights: step {best}, at {rsums[best]:.1f}." in section

    shutil.rmtree(run / "logs")
    assert "<h2>Training" not in report()
