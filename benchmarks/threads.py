"""Two threads against one, on two quiet cores and while another program uses one of them.

Usage: python benchmarks/threads.py [--steps 20] [--photos 32] [--rounds 3]

Each entrant is a fresh process, since OpenMP reads its settings once. It trains `experiment=small` on made-up regions,
which is many small operations, and encodes photos with four blocks of SigLIP base, which is few large ones. It needs
Linux, and an otherwise idle machine.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median

from measure import print_table

ENTRANTS = {
    "one thread": {"OMP_NUM_THREADS": "1"},
    "two that spin": {"OMP_NUM_THREADS": "2", "GOMP_SPINCOUNT": "300000"},  # OpenMP's own default
    "two, as tern sets them": {"OMP_NUM_THREADS": "2"},
}
MINILM = {"hidden_size": 384, "intermediate_size": 1536}


def make_inputs(folder: Path) -> None:
    from made_up import Things, save_bert, save_siglip

    Things({"train": 200, "val": 20}, 768).store(folder / "store")
    save_bert(folder / "bert", **MINILM)
    save_siglip(folder / "siglip", num_hidden_layers=4)


def time_work(folder: Path, steps: int, photos: int) -> dict[str, float]:
    """The seconds that each kind of work takes in this process, after a short run that does the imports."""
    from PIL import Image

    import tern

    def train(steps: int) -> None:
        settings = [f"model.text_model={folder / 'bert'}", f"trainer.max_steps={steps}", "trainer.accelerator=cpu"]
        with tempfile.TemporaryDirectory() as out:
            tern.train(folder / "store", Path(out, "run"), "experiment=small", "optim.warmup_steps=1", *settings)

    model = tern.load(folder / "siglip", "cpu")

    def encode(photos: int) -> None:
        model.encode_images([Image.new("RGB", (224, 224), "grey")] * photos)

    seconds = {}
    for name, work, amount in (("training", train, steps), ("encoding", encode, photos)):
        work(1)
        started = time.perf_counter()
        work(amount)
        seconds[name] = time.perf_counter() - started
    return seconds


def run_entrant(folder: Path, settings: dict[str, str]) -> dict[str, float]:
    others = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_", "KMP_"))}
    environment = others | settings | {"TERN_CACHE": str(folder / "cache")}
    command = [sys.executable, *sys.argv, "--entrant-in", str(folder)]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


@contextmanager
def another_program() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--photos", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--entrant-in", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.entrant_in:
        print(json.dumps(time_work(arguments.entrant_in, arguments.steps, arguments.photos)))
        return

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # the processes that it starts inherit this
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        make_inputs(Path(scratch))
        for case, neighbour in (("quiet", nullcontext), ("one core taken", another_program)):
            with neighbour():
                rounds = [
                    {name: run_entrant(Path(scratch), settings) for name, settings in ENTRANTS.items()}
                    for _ in range(arguments.rounds)
                ]
            for work in ("training", "encoding"):
                alone, *others = (median(each[name][work] for each in rounds) for name in ENTRANTS)
                rows.append([case, work, f"{alone:.1f} s", *(f"{seconds / alone:.2f}x" for seconds in others)])
    print("The ratios are to the time of one thread, so less is better.\n")
    print_table(["cores", "work", *ENTRANTS], rows)


if __name__ == "__main__":
    main()
