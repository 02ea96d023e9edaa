"""`tern train` and `tern evaluate`, once Hydra has composed their settings. Checks come before slow imports."""

import signal
import sys
from typing import Any

from tern.cli.terminal import is_follower, log, printable


def train(config: Any, overrides: list[str]) -> None:
    from tern.training.api import training_settings

    settings = training_settings(config, overrides)

    from tern.training.checkpoints import Interrupted
    from tern.training.fit import fit

    try:
        run = fit(settings)
    except Interrupted:
        log.info("Stopped by SIGTERM, with a checkpoint. The same command continues.")
        # Lightning kills the first rank as soon as another exits with an error.
        sys.exit(0 if is_follower() else 128 + signal.SIGTERM)
    if run.metrics and not is_follower():
        print(f"{printable(settings.out)} holds the best weights, with a validation rsum of {run.metrics['rsum']:.1f}.")


def evaluate(config: Any, _: list[str]) -> None:
    from tern.evaluation.settings import EvaluateSettings
    from tern.runtime.composition import resolved

    settings = EvaluateSettings.of(resolved(config))

    from tern.cli.metrics_table import print_metrics
    from tern.evaluation.pipeline import run_evaluation

    if summary := run_evaluation(settings):
        print_metrics(summary)
        log.info("Wrote metrics.json and report.html in %s.", settings.out)
