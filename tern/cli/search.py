"""What `tern index`, `tern search` and `tern duplicates` read and print."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tern.cli.terminal import log, printable
from tern.errors import TernError, check_exists, counted
from tern.io.packed import holder
from tern.io.text import read_lines, read_text
from tern.runtime.placement import is_follower

if TYPE_CHECKING:
    from tern.index.queries import Hit


def print_index(out: Path, manifest: dict[str, Any]) -> None:
    for side in () if is_follower() else ("images", "captions"):
        if facts := manifest.get(side):
            tuned = "in {factory} {parameters}: recall@{depth} is {recall:.3f}, with {queries} as queries"
            how = tuned.format(**facts) if "recall" in facts else "searched exactly"
            print(f"{printable(str(out))} holds {counted(facts['count'], side.removesuffix('s'))}, {how}.")


def asked_queries(
    texts: list[str], photos: list[Path], like: str | None, vectors: Path | None, lines: Path | None
) -> tuple[list[Any], str | None]:
    """The batch of queries, and the text that goes with each of its photos or vectors."""
    if not (texts or photos or like is not None or vectors or lines):
        raise TernError("Give either a sentence or --image FILE, --like ID, --vector FILE or --queries FILE.")
    if (lines and texts) or sum(map(bool, (photos, vectors, lines))) > 1:
        raise TernError("Give either a sentence or --queries FILE, and only one of --image, --vector and --queries.")
    for photo in photos:
        check_exists("--image", holder(photo))
    check_exists("--vector", vectors)
    if not (photos or vectors):
        return _read_queries(lines) if lines else [*texts] or [None], None
    if len(texts) > 1:
        raise TernError("A photo or a vector goes with one sentence. Put all its words within one pair of quotes.")
    return _read_vectors(vectors) if vectors else photos, texts[0] if texts else None


def _read_queries(file: Path) -> list[str]:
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


def print_groups(groups: list[list["Hit"]], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps([[_fields(hit) for hit in hits] for hits in groups], indent=2))
        return
    for number, hits in enumerate(groups, 1):
        print_hits([f"Group {number}"], [hits], as_json=False, batched=True)
    log.info("%d photos in %d groups.", sum(map(len, groups)), len(groups))


def _read_vectors(file: Path) -> list[Any]:
    """One vector or several, from a .npy file or as JSON."""
    import numpy as np

    try:
        vectors = np.load(file) if file.suffix == ".npy" else np.array(json.loads(read_text(file)), np.float64)
    except (ValueError, TypeError, EOFError) as error:
        raise TernError(f"{file} holds no vector. Give a .npy file, or a list of numbers in JSON.") from error
    return list(np.atleast_2d(vectors))


def _fields(hit: "Hit") -> dict[str, Any]:
    fields = {"id": hit.id, "score": hit.score, "path": hit.path and str(hit.path)}
    more = {"fields": hit.fields, "caption": hit.caption, "image": hit.image, "graph": hit.graph}
    return fields | {key: value for key, value in more.items() if value}
