"""Exports image and caption embeddings to a `.npz` or Parquet file, and logs how well they rank."""

import logging
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from tern.errors import counted
from tern.export.npz import NpzWriter
from tern.export.parquet import ParquetPair, check_finite
from tern.export.sample import Sample
from tern.export.sources import ExportSource
from tern.index.items import Entries, item_digests
from tern.models.formulas import FORMULAS
from tern.runtime.distributed import from_leader

log = logging.getLogger(__name__)


def export_embeddings(source: ExportSource, out: Path, tokens: bool) -> None:
    """`tokens` adds each image's regions and each caption's words. Every rank encodes a shard, and rank 0 writes."""
    with ExitStack() as stack:
        export = _FileExport(source, out, tokens, stack)
        from_leader(export.open)
        for kind, batches in (("image", source.images), ("caption", source.captions)):
            for entries in batches:
                export.add(kind, entries)
        from_leader(export.finish)


class _FileExport:
    """One export in progress. Only rank 0 opens it, so only that has a writer."""

    def __init__(self, source: ExportSource, out: Path, tokens: bool, stack: ExitStack) -> None:
        self.source = source
        self.out = out
        self.tokens = tokens
        self.stack = stack
        self.record = source.record(tokens)
        self.pooling = source.pooling  # the score's formula; "cls" is any cosine of single vectors
        self.counts = Counter[str]()  # of the images and of the captions written
        self.sample = Sample(source.group_field)
        self.writer: NpzWriter | ParquetPair | None = None

    def open(self) -> None:
        if self.out.suffix == ".parquet":
            self.writer = ParquetPair(self.out, self.record, self.stack)
            return
        settings: dict[str, Any] = {"model_sha256": self.record.model_sha256}
        if self.tokens:
            settings |= {"pooling": self.record.pooling, "floor_regions": self.record.floor_regions}
        self.writer = NpzWriter(self.out, settings, self.tokens, self.stack)

    def add(self, kind: str, entries: Entries) -> None:
        check_finite(entries)  # on every rank, so that all stop
        if self.writer:
            self.writer.add(kind, self.source.with_portable_files(entries))
            self.sample.add(kind, entries)
            self.counts[kind] += len(entries.items)

    def finish(self) -> None:
        assert self.writer is not None
        files = self.writer.finish()
        self.stack.close()
        log.info(
            "Wrote %s: %s and %s, from %s.",
            " and ".join(map(str, files)),
            counted(self.counts["image"], "image"),
            counted(self.counts["caption"], "caption"),
            self.source.name,
        )
        left_out = self.source.image_count - self.counts["image"]
        if left_out:
            log.info("Left out %s: %s.", counted(left_out, "image"), self.source.why_left_out)
        self._log_rsums()
        self._warn_of_missing_scores()

    def _log_rsums(self) -> None:
        model = self.source.model
        if model is None:
            return
        rsums = self.sample.rsums(None if self.pooling == "cls" else model.scorer, model.device)
        if rsums is None:
            if self.pooling != "cls":
                log.info("There are no captions by which to compare the single vectors with the full model.")
            return
        log.info(
            "On %s %s, the single vectors score rsum %.1f, and the full model %.1f.",
            "all" if rsums.images == self.counts["image"] else "the first",
            counted(rsums.images, "image"),
            rsums.single_vectors,
            rsums.full_model,
        )
        seen = model.run.seen_photos() if model.run else None
        trained = np.sum(seen.splits(item_digests(self.sample.images)) == "train") if seen else 0
        if trained:
            log.warning("The run trained on %s of these photos, so the figures flatter it.", f"{trained:,}")

    def _warn_of_missing_scores(self) -> None:
        """For a file from which the model's scores cannot be computed."""
        if self.pooling not in FORMULAS:
            log.warning(
                "The model's scorer, %s, is your own, and a file cannot name its formula. "
                "For the model's own scores, evaluate the run's folder rather than this file.",
                self.pooling,
            )
        elif len(self.source.widths) > 1 and not self.tokens:
            log.warning(
                "The single vectors only shortlist. The model ranks by regions and words, which `tokens=True` adds."
            )
