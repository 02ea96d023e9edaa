"""Runs `train` and `evaluate` under Hydra."""

import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from tern.cli.terminal import reporting
from tern.runtime.composition import hydra_override
from tern.runtime.settings import conf_folder

_SWEEP_FLAGS = ("-m", "--multirun")


def run_program(
    name: str, program: Callable[[DictConfig, list[str]], None], arguments: list[str], command: list[str]
) -> None:
    """Run `program` with conf/<name>.yaml and these arguments. `command` is what came before them."""
    is_sweep = any(flag in arguments for flag in _SWEEP_FLAGS)
    arguments = [hydra_override(argument, is_sweep) for argument in arguments if argument not in _SWEEP_FLAGS]
    script, *original_arguments = sys.argv

    @hydra.main(str(conf_folder()), name, version_base="1.3")
    def job(config: DictConfig) -> None:
        with reporting():
            own = _sweep_job(config, arguments) if is_sweep else arguments
            sys.argv = [script, *command, *own]  # what Lightning starts the other ranks with
            program(config, own)

    with tempfile.TemporaryDirectory() as scratch:
        sweep = [hydra_override(f"hydra.sweep.dir={scratch}", False), "--multirun"] if is_sweep else []
        # Hydra wants its overrides in one run, before any flag that follows them.
        overrides = [argument for argument in arguments if _is_override(argument)]
        flags = [argument for argument in arguments if not _is_override(argument)]
        sys.argv = [script, *overrides, *sweep, *flags]
        try:
            job()
        finally:
            sys.argv = [script, *original_arguments]


def _is_override(argument: str) -> bool:
    return argument.startswith("~") or ("=" in argument and not argument.startswith("-"))


def _sweep_job(config: DictConfig, arguments: list[str]) -> list[str]:
    """Give one job of a sweep a folder of its own, named for its values. Returns the arguments that run it alone."""
    overrides = list(HydraConfig.get().overrides.task)
    parsed = OverridesParser.create().parse_overrides(list(filter(_is_override, arguments)))
    swept = {override.get_key_element() for override in parsed if override.is_sweep_override()}
    values = [override for override in overrides if override.partition("=")[0] in swept - {"out"}]
    if not OmegaConf.is_missing(config, "out") and not OmegaConf.is_interpolation(config, "out"):
        typed = ",".join(values).replace("++loss.", "loss.").replace("++optim.", "+optim.")
        name = re.sub(r"[/\\]", "_", typed.replace("'", ""))
        config.out = str(Path(config.out, name))
        overrides.append(hydra_override(f"out={config.out}", False))
    return overrides + [argument for argument in arguments if not _is_override(argument)]
