"""Prints the hits of `tern search` and the groups of `tern duplicates`, as lines or as JSON."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tern.cli.terminal import log
from tern.io.unicode import printable_line

if TYPE_CHECKING:  # imports torch, which takes seconds
    from tern.index.queries import Hit


def print_results(
    labels: Sequence[object], results: list[list["Hit"]], text_fields: Sequence[str], *, as_json: bool, batched: bool
) -> None:
    """The hits of each query. Those of a batch stand under their query's label, or in a JSON list of lists."""
    if as_json:
        lists = [[_as_json(hit) for hit in hits] for hits in results]
        print(json.dumps(lists if batched else lists[0], indent=2))
        return
    for label, hits in zip(labels, results, strict=True):
        if batched:
            print(printable_line(str(label)))
        for hit in hits:
            print(f"{hit.score:8.3f}  {printable_line(_describe(hit, text_fields) + _describe_phrases(hit))}")


def print_groups(groups: list[list["Hit"]], text_fields: Sequence[str], *, as_json: bool) -> None:
    labels = [f"Group {number}" for number in range(1, len(groups) + 1)]
    print_results(labels, groups, text_fields, as_json=as_json, batched=True)
    if not as_json:
        log.info("%d photos in %d groups.", sum(len(group) for group in groups), len(groups))


def _describe(hit: "Hit", text_fields: Sequence[str]) -> str:
    """A caption's text. For an image, its id and first text field, or without text fields its id and path."""
    from tern.data.field_roles import labels_of

    if hit.caption:
        return " ".join(hit.caption.split())
    if not text_fields:
        if hit.path is None:
            return hit.id
        path_shows_id = f"/{hit.path.as_posix()}".endswith(f"/{hit.id}")
        return str(hit.path) if path_shows_id else f"{hit.id}  {hit.path}"
    title = ", ".join(labels_of(hit.fields.get(text_fields[0])))
    return f"{hit.id}  {' '.join(title.split())}" if title else hit.id


def _describe_phrases(hit: "Hit") -> str:
    """Each phrase that the hit was reranked by, with its box where it has one."""
    described = ""
    for match in hit.phrases:
        box = ",".join(f"{edge:.2f}" for edge in match["box"] or [])
        described += f"  [{match['phrase']}: {box or 'no box'}]"
    return described


def _as_json(hit: "Hit") -> dict[str, Any]:
    always = {"id": hit.id, "score": hit.score, "path": str(hit.path) if hit.path else None}
    optional = {"matched": hit.matched, "fields": hit.fields, "caption": hit.caption, "image": hit.image}
    optional |= hit.reasons_as_json()
    return always | {key: value for key, value in optional.items() if value}
