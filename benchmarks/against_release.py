"""`tern train` of the working tree beside that of an earlier release: the time of a step, and the loss.

Usage: python benchmarks/against_release.py STORE [--release ab59281] [--rounds 3] [OVERRIDE ...]

The two take turns, with the same overrides. A step's time is `data.batch_size` over the logged pairs a second, so
where batches are not full, both sides' times read too long by the same factor.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from measure import print_table, run_tern
from omegaconf import OmegaConf

ROOT = Path(__file__).resolve().parents[1]
SHORT_RUN = ["trainer.max_steps=20", "trainer.log_every_n_steps=1", "validation.images=20"]
UNTIMED_STEPS = 3


def unpack(revision: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", revision], cwd=ROOT, stdout=subprocess.PIPE, check=False)
    if archive.returncode:
        sys.exit(f"git cannot unpack {revision}")
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def importing_from(tree: Path) -> dict[str, str]:
    """The environment in which Python takes tern from `tree`, and neither from the current folder nor as installed."""
    environment = {"PYTHONPATH": str(tree), "PYTHONSAFEPATH": "1"}
    command = [sys.executable, "-c", "import tern; print(tern.__file__)"]
    found = subprocess.check_output(command, env=os.environ | environment, text=True).strip()
    if Path(found).resolve().parent != (tree / "tern").resolve():
        sys.exit(f"Python imports tern from {found}, not from {tree}")
    return environment


def logged(run: Path, column: str) -> dict[int, float]:
    rows = (row for file in run.glob("logs/*/metrics.csv") for row in csv.DictReader(file.read_text().splitlines()))
    return {int(row["step"]): float(row[column]) for row in rows if row.get(column)}


def train(environment: dict[str, str], overrides: list[str]) -> tuple[list[float], dict[int, float]]:
    """The seconds of each timed step, and the loss by step."""
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        run_tern("train", *SHORT_RUN, *overrides, f"out={run}", **environment)
        size, rates = OmegaConf.load(run / "config.yaml").data.batch_size, logged(run, "train/pairs_per_second")
        if not (seconds := [size / rate for step, rate in rates.items() if step > UNTIMED_STEPS]):
            sys.exit(f"The CSV log holds no step after the first {UNTIMED_STEPS}, which are not timed")
        return seconds, logged(run, "train/loss")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("--release", default="ab59281", help="any git revision")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_intermixed_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    with tempfile.TemporaryDirectory() as release:
        sides = [importing_from(unpack(arguments.release, Path(release))), importing_from(ROOT)]
        overrides = [f"data.path={arguments.store}", *arguments.overrides]
        rounds = [[train(side, overrides) for side in sides] for _ in range(arguments.rounds)]
    if any(old.keys() != new.keys() for (_, old), (_, new) in rounds):
        sys.exit("The two sides logged different steps")
    difference = max(abs(old[step] - new[step]) for (_, old), (_, new) in rounds for step in old)
    before, now = (median(took for seconds, _ in side for took in seconds) for side in zip(*rounds, strict=True))
    headings = [f"{arguments.release}: seconds a step", "working tree", "working tree / release"]
    row = [f"{before:.4g}", f"{now:.4g}", f"{now / before:.3f}", f"{difference:.1e}"]
    print_table([*headings, "largest difference in train/loss"], [row])


if __name__ == "__main__":
    main()
