import logging
from types import SimpleNamespace

from tern.runtime import progress as module


def test_a_log_gets_a_line_every_half_minute_with_the_time_left_and_the_note(monkeypatch, caplog):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(module.log, "handlers", [caplog.handler])
    monkeypatch.setattr(module.log, "propagate", False)
    caplog.set_level(logging.INFO, module.log.name)
    with module.progress("Training", 10, note=lambda: "loss 1.5") as advance:
        for clock.seconds in (20, 30, 40, 50, 60, 70, 80):  # the first step also loads the model
            advance(1)
    assert caplog.messages == [
        "Training: 3 of 10, 0:01:10 left, loss 1.5.",
        "Training: 7 of 10, 0:00:30 left, loss 1.5.",
    ]
