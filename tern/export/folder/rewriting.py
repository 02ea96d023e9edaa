"""Writes a part again with the vectors that it has, where only its fields or the columns' types have changed.

So a new price, or a late shard with a field that no other has, costs no encoding.
"""

import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from tern.data.embeddings_parquet import ParquetEmbeddings
from tern.export.folder.draft import PartWriter
from tern.export.folder.plan import Plan, Rewrite
from tern.export.folder.tasks import fields_of, tasks_of
from tern.index.items import Entries
from tern.index.sources.embeddings import encoding_of, items_of
from tern.runtime.work_queue import shared_work


def rewrite_parts(plan: Plan, out: Path) -> None:
    """Call it on every rank. It returns once all the plan's rewrites are in the draft of `out`."""
    with shared_work(plan.to_rewrite, "Renewing fields", len(plan.to_rewrite)) as (rewrites, advance):
        for rewrite in rewrites:
            _rewrite(plan, rewrite, out)
            advance(1)


def _rewrite(plan: Plan, rewrite: Rewrite, out: Path) -> None:
    part, earlier, files = rewrite
    # Two products may share a photo, and two shards' photos an id, so a row is known by both.
    fields = {(task.image_id, task.photo.file): fields_of(plan.listing, task.photo) for task in tasks_of(plan, part)}
    counts = {kind: {files[kind]: earlier.rows[kind]} for kind in ("image", "caption") if kind in files}
    vectors = ParquetEmbeddings(out, counts, {}, replace(plan.record, columns=()))
    with ExitStack() as stack:
        writer = PartWriter(out, plan.record, stack)
        for kind in counts:
            for rows in vectors.rows(kind):
                items = [item._replace(fields=fields[item.image or item.id, item.file]) for item in items_of(rows)]
                writer.add(kind, Entries(items, encoding_of(rows)))
        if "skipped" in files:
            for skipped in map(json.loads, files["skipped"].read_text(encoding="utf-8").splitlines()):
                writer.skip(skipped["id"], skipped["reason"])
        writer.commit(part.key, part.vectors_key, part.span)
