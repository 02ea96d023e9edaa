"""A second `tern search INDEX TEXT` of the working tree beside that of an earlier release: time, memory and hits.

Usage: python benchmarks/first_answer.py PHOTOS [--model siglip2] [--text "a dog"] [--release ab59281] [--rounds 3]

The release indexes PHOTOS, a folder, unless it is an index that both can read. Each side then searches once, from an
empty cache, and after that they take turns.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import astuple
from pathlib import Path
from statistics import median

from against_release import ROOT, importing_from, unpack
from measure import print_table, run_tern


def hits(search: list[str], environment: dict[str, str]) -> dict[str, float]:
    command = [sys.executable, "-m", "tern", *search, "--json"]
    found = json.loads(subprocess.check_output(command, env=os.environ | environment))
    return {hit["id"]: hit["score"] for hit in found}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", default="siglip2")
    parser.add_argument("--text", default="a dog")
    parser.add_argument("--release", default="ab59281", help="any git revision")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        trees = map(importing_from, (unpack(arguments.release, Path(scratch, "release")), ROOT))
        sides = [tree | {"TERN_CACHE": str(Path(scratch, f"cache-{n}"))} for n, tree in enumerate(trees)]
        index = arguments.photos
        if not (index / "index.json").is_file():
            run_tern("index", index, "--model", arguments.model, "--out", index := Path(scratch, "index"), **sides[0])
        search = ["search", str(index), arguments.text]
        old, new = (hits(search, side) for side in sides)
        if list(old) != list(new):
            sys.exit("The two sides found different images")
        rounds = [[astuple(run_tern(*search, **side)) for side in sides] for _ in range(arguments.rounds)]
    before, now = ([median(own) for own in zip(*side, strict=True)] for side in zip(*rounds, strict=True))
    names = ("seconds", "core-seconds", "peak MB")
    rows = [[name, f"{a:.4g}", f"{b:.4g}", f"{b / a:.3f}"] for name, a, b in zip(names, before, now, strict=True)]
    print_table(["", arguments.release, "working tree", "working tree / release"], rows)
    print(f"The hits are the same, and their scores within {max(abs(old[name] - new[name]) for name in old):.1e}.")


if __name__ == "__main__":
    main()
