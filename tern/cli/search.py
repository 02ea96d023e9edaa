"""What `tern index` and `tern search` print."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tern.cli.terminal import printable
from tern.errors import TernError
from tern.io.text import read_lines
from tern.runtime.placement import is_follower

if TYPE_CHECKING:
    from tern.index.search import Hit


def print_index(out: Path, manifest: dict[str, Any]) -> None:
    for side in () if is_follower() else ("images", "captions"):
        if facts := manifest.get(side):
            tuned = "in {factory} {parameters}: recall@{depth} is {recall:.3f}, with {queries} as queries"
            how = tuned.format(**facts) if "recall" in facts else "searched exactly"
            print(f"{printable(str(out))} holds {facts['count']:,} {side}, {how}.")


def read_queries(file: Path) -> list[str]:
    lines = [line for line in read_lines(file) if line]
    if not lines:
        raise TernError(f"{file} is empty. Write one query a line.")
    return lines


def graph_settings(assignments: list[str] | None) -> dict[str, float | str]:
    settings: dict[str, float | str] = {}
    for key, _, value in (assignment.partition("=") for assignment in assignments or ()):
        try:
            settings[key] = float(value)
        except ValueError:
            settings[key] = value.strip("[]")
    return settings


def print_hits(queries: Sequence[object], results: list[list["Hit"]], *, as_json: bool, batched: bool) -> None:
    if as_json:
        lists = [[_fields(hit) for hit in hits] for hits in results]
        print(json.dumps(lists if batched else lists[0], indent=2))
        return
    for query, hits in zip(queries, results, strict=True):
        if batched:
            print(printable(str(query)))
        for hit in hits:
            found = " ".join(hit.caption.split()) if hit.caption else str(hit.path or hit.id)
            print(f"{hit.score:8.3f}  {printable(found)}")


def _fields(hit: "Hit") -> dict[str, Any]:
    fields = {"id": hit.id, "score": hit.score, "path": hit.path and str(hit.path)}
    return fields | {key: value for key, value in (("caption", hit.caption), ("graph", hit.graph)) if value}
