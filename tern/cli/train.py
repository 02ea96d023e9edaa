"""`tern train`."""

import signal
import sys
from typing import Any

from tern.cli.hydra_program import structured
from tern.cli.terminal import is_follower, log, printable
from tern.training.config import TrainConfig
from tern.training.fit import fit


def run(settings: dict[str, Any]) -> None:
    config = structured(TrainConfig, settings)
    outcome = fit(config)
    if outcome.stopped:
        log.info("Stopped by SIGTERM, with a checkpoint. The same command continues.")
        # Lightning kills the first rank as soon as another exits with an error.
        sys.exit(0 if is_follower() else 128 + signal.SIGTERM)
    if outcome.kept_start:
        log.warning("No epoch beat the pretrained model on validation, so the run scores just as that model does.")
    if outcome.best and not is_follower():
        print(f"{printable(config.out)} holds the best weights, with a validation rsum of {outcome.best['rsum']:.1f}.")
