"""The bodies of `tern train` and `tern evaluate`: check the config that Hydra composed, run, and print the result.

Imports are late, so that a mistake in the settings is refused before the slow ones.
"""

import shlex
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tern.cli.passwords import with_password
from tern.cli.terminal import log
from tern.errors import Interrupted
from tern.io.unicode import printable
from tern.runtime.placement import is_follower
from tern.training.result import TrainedRun

if TYPE_CHECKING:
    from tern.training.settings import TrainSettings


def train(config: Any, overrides: list[str]) -> None:
    from tern.training.api import training_settings

    settings = training_settings(config, overrides)

    from tern.runtime.launch import hand_over_to_ranks

    # A process that has to start the ranks waits for them here and exits, so it need not import Lightning.
    hand_over_to_ranks(settings.trainer)

    from tern.training.fit import fit

    try:
        run = fit(settings)
    except Interrupted as stop:
        log.info("Stopped by %s. %s", signal.Signals(stop.signal).name, _how_to_continue(settings.out))
        if callable(signal.getsignal(stop.signal)):  # a handler such as submitit's, which requeues the job
            signal.raise_signal(stop.signal)
        raise
    except KeyboardInterrupt:
        log.info("Stopped by Ctrl-C. %s", _how_to_continue(settings.out))
        sys.exit(128 + signal.SIGINT)
    if is_follower():
        return
    if run.metrics:
        _print_gain(run)
        _suggest_evaluation(settings)
    elif not settings.trainer.validates:
        print(f"{printable(str(run))} holds the last weights.")
    if settings.data.hard_captions:
        log.info("Recall hardly sees what hard captions teach. To measure that, evaluate with protocol=contrast.")


def _how_to_continue(out: str) -> str:
    from tern.models.saving import step_of
    from tern.training.starting_run import continued_run

    run = continued_run(out)
    if run is None:
        return "There is no checkpoint yet, so the same command starts from the first step."
    return f"The same command continues from the checkpoint after step {step_of(run)}."


def _print_gain(run: TrainedRun) -> None:
    best, start = run.metrics, run.start
    print(f"{printable(str(run))} holds the best weights, with a validation rsum of {best['rsum']:.1f}.")
    if not start:
        return
    gain = round(best["rsum"], 1) - round(start["rsum"], 1)
    verdict = f"a gain of {gain:.1f}" if gain > 0 else "so training gained nothing in rsum"
    print(f"Before training it was {start['rsum']:.1f}, {verdict}.")
    if best != start:
        t2i, i2t = (f"from {start[key]:.1f} to {best[key]:.1f}" for key in ("t2i/r1", "i2t/r1"))
        print(f"R@1 went {t2i} for text queries, and {i2t} for image queries.")


def _suggest_evaluation(settings: "TrainSettings") -> None:
    """Log the command that scores the run on its own data, where that is one path which tern reads itself."""
    from tern.data.settings import SourceSettings
    from tern.training.settings import BUILT_IN_SOURCE

    data = settings.data
    if data.target != BUILT_IN_SOURCE or len(data.path) != 1:
        return
    options: dict[str, Any] = {"path": data.path[0]}
    options |= data.model_dump(include=set(SourceSettings.model_fields), exclude_none=True)
    if "fields" in options:  # Hydra takes no quoted keys in a dict
        options["fields"] = [f"{name}={kind}" for name, kind in options["fields"].items()]
    arguments = [f"checkpoint={settings.out}", *(f"data.{key}={value}" for key, value in options.items())]
    command = shlex.join(["tern", "evaluate", *arguments, f"out={Path(settings.out, 'results')}"])
    log.info("Next, score it on the test images, or add split=val if there are none:\n  %s", command)


def evaluate(config: Any, _: list[str]) -> None:
    from tern.evaluation.settings import EvaluateSettings
    from tern.runtime.composition import resolved

    values = resolved(config)
    if isinstance(values["index"], str):
        values["index"] = with_password(values["index"])
    settings = EvaluateSettings.of(values)

    from tern.cli.metrics_table import print_metrics
    from tern.evaluation.pipeline import run_evaluation

    summary = run_evaluation(settings)
    if summary:
        print_metrics(summary)
        log.info("Wrote metrics.json, report.html and queries.csv in %s.", settings.out)
