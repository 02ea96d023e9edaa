"""How the time of a dry run grows with a table's columns. Ten times the columns should take ten times as long.

Usage: python benchmarks/wide_tables.py

The commands run in this process, since Python's start would hide the growth.
"""

import contextlib
import csv
import io
import json
import tempfile
from functools import partial
from pathlib import Path

from measure import print_table, race
from PIL import Image

from tern.cli.app import app

ROWS = 4
NARROW, WIDE = 2_000, 20_000
ROUNDS = 3


def cell(row: int, column: int) -> str:
    """The columns hold numbers, prices, dates and texts in turn."""
    return (f"{row}.5", f"{row},50 €", f"{row + 13}/05/2024", f"colour {row}")[column % 4]


def save_table(file: Path, columns: int) -> None:
    records = [
        {"image": f"{row}.jpg", "caption": f"Photo {row}"} | {f"x{n}": cell(row, n) for n in range(columns)}
        for row in range(ROWS)
    ]
    with file.open("w", encoding="utf-8", newline="") as stream:
        if file.suffix == ".json":
            json.dump(records, stream)
        else:
            csv.writer(stream).writerows([records[0], *(record.values() for record in records)])


def dry_run(command: str, file: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()) as summary:
        app([command, str(file), "--dry-run"], standalone_mode=False)
    if "x1 (number)" not in summary.getvalue():
        raise SystemExit(f"tern {command} did not read {file.name}.")


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for row in range(ROWS):
            Image.new("RGB", (8, 8), (10 * row, 0, 0)).save(folder / f"{row}.jpg")
        for command, suffix in ("prepare", "csv"), ("index", "json"):
            runs = {}
            for columns in NARROW, WIDE:
                file = folder / f"{columns}.{suffix}"
                save_table(file, columns)
                runs[file.name] = partial(dry_run, command, file)
            narrow, wide = (cost.core_seconds for cost in race(runs, ROUNDS).values())
            rows.append([f"{command}, {suffix}", f"{narrow:.2f}", f"{wide:.2f}", f"{wide / narrow:.1f}"])
    print_table(["dry run", f"core-seconds, {NARROW:,} columns", f"{WIDE:,}", "ratio"], rows)


if __name__ == "__main__":
    main()
