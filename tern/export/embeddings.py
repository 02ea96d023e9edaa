"""Writes a source's vectors to a file, batch by batch, and says what they are worth."""

import logging
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from tern.errors import TernError, counted
from tern.export.npz import NpzWriter
from tern.export.parquet import ParquetWriter
from tern.export.sample import Sample
from tern.export.sources import Source
from tern.index.gallery import Entries, item_digests
from tern.models.formulas import FORMULAS, floors_regions, pooling_of
from tern.runtime.distributed import from_leader

log = logging.getLogger(__name__)


def export_embeddings(source: Source, out: Path, tokens: bool) -> None:
    """Every rank takes its share of the encoding, and the first writes."""
    if tokens and not source.model.scorer.uses_tokens:
        raise TernError("This model ranks by single vectors, and has no regions or words. Leave out --tokens.")
    with ExitStack() as stack:
        export = _Export(source, out, tokens, stack)
        from_leader(export.open)
        for kind, batches in (("image", source.images), ("caption", source.captions)):
            for entries in batches:
                export.add(kind, entries)
        from_leader(export.finish)


class _Export:
    def __init__(self, source: Source, out: Path, tokens: bool, stack: ExitStack) -> None:
        self.source, self.out, self.tokens, self.stack = source, out, tokens, stack
        self.pooling, self.counts, self.sample = (
            pooling_of(source.model.scorer),
            Counter[str](),
            Sample(source.group_field),
        )
        self.writer: NpzWriter | ParquetWriter | None = None

    def open(self) -> None:
        settings: dict[str, Any] = {"model_sha256": self.source.identity["sha256"]}
        if self.tokens:
            settings |= {"pooling": self.pooling, "floor_regions": int(floors_regions(self.source.model.scorer))}
        if self.out.suffix == ".npz":
            self.writer = NpzWriter(self.out, settings, self.tokens, self.stack)
        else:
            self.writer = ParquetWriter(self.out, {"pooling": "cls"} | settings, self.tokens, self.stack, self.source)

    def add(self, kind: str, entries: Entries) -> None:
        encoding = entries.encoding
        if not (encoding.vectors.isfinite().all() and (not encoding.tokens or encoding.tokens.values.isfinite().all())):
            raise TernError(f"The model gives vectors that are not finite, near {entries.items[0].id}.")
        if self.writer:
            self.writer.add(kind, entries)
            self.sample.add(kind, entries)
            self.counts[kind] += len(entries.items)

    def finish(self) -> None:
        assert self.writer is not None
        files = self.writer.finish()
        self.stack.close()
        images, captions = self.counts["image"], self.counts["caption"]
        log.info(
            "Wrote %s: %s and %s, from %s.",
            " and ".join(map(str, files)),
            counted(images, "image"),
            counted(captions, "caption"),
            self.source.name,
        )
        if left_out := self.source.count - images:
            log.info("Left out %s: %s.", counted(left_out, "image"), self.source.why_left_out)
        self._tell_scores()

    def _tell_scores(self) -> None:
        scorer = self.source.model.scorer
        if compared := self.sample.compare(None if self.pooling == "cls" else scorer, self.source.model.device):
            images, single, full = compared
            which = f"{'all' if images == self.counts['image'] else 'the first'} {counted(images, 'image')}"
            log.info("On %s, the single vectors score rsum %.1f, and the full model %.1f.", which, single, full)
            seen = self.source.model.run and self.source.model.run.seen_photos()
            if seen and (trained := np.sum(seen.splits(item_digests(self.sample.images)) == "train")):
                log.warning("The run trained on %s of these photos, so the figures flatter it.", f"{trained:,}")
        elif self.pooling != "cls":
            log.info("There are no captions by which to compare the single vectors with the full model.")
        if self.pooling not in FORMULAS:
            log.warning(
                "The model's scorer, %s, is your own, and a file cannot name its formula. "
                "For the model's own scores, evaluate with checkpoint=RUN.",
                self.pooling,
            )
        elif scorer.uses_tokens and not self.tokens:
            log.warning("The single vectors only shortlist. The model ranks by regions and words, which --tokens adds.")
