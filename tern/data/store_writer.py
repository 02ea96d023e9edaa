"""Writes a store in constant memory, continuing where an interrupted run stopped."""

import hashlib
import json
import logging
import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tern.data.collection import CaptionedImage, Collection
from tern.data.regions import Regions, RegionSource, Unreadable
from tern.data.store import STORE, FeatureSpec, record_folder, write_images
from tern.errors import TernError, abridge
from tern.io.arrays import ArrayWriter
from tern.io.files import replacing_file
from tern.runtime.batching import batches_of
from tern.runtime.distributed import from_leader, sharded_map
from tern.runtime.progress import progress

log = logging.getLogger(__name__)

_BATCH = 8
_SECONDS_BETWEEN_COMMITS = 5.0
_FP16_MAX = float(np.finfo(np.float16).max)


def write_store(
    collection: Collection, source: RegionSource, out: Path, graph_origin: dict[str, Any] | None = None
) -> None:
    """Store the regions that `source` gives for each image. Images that it cannot read are listed and left out.

    `graph_origin` says what made the graphs, where the regions come with them.
    """
    with ExitStack() as stack:
        draft = _Draft(stack, source.extractor)
        done = from_leader(lambda: draft.open(out, _fingerprint(collection, source)))
        if done:
            log.info("Continuing after %d of %d images.", done, len(collection))
        batches = batches_of(collection.images[done:], _BATCH)
        with progress("Preparing", len(collection), done) as advance:
            for images, results in zip(batches, sharded_map(source.read, batches), strict=True):
                from_leader(partial(draft.add, images, results))
                advance(len(images))
        from_leader(partial(draft.finish, collection, graph_origin))


def _fingerprint(collection: Collection, source: RegionSource) -> str:
    """A hash of the extractor and each image's input. It omits captions, so editing them costs no extraction."""
    digest = hashlib.sha256(source.extractor.encode())
    for image in collection.images:
        digest.update(json.dumps([image.id, source.stamp(image)]).encode())
    return digest.hexdigest()


@dataclass
class _State:
    """An unfinished store's progress. After a crash, only the rows counted here are kept."""

    fingerprint: str
    done: int = 0
    spec: FeatureSpec | None = None
    rows: dict[str, int] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)


class _Draft:
    """A store that is not finished yet."""

    def __init__(self, stack: ExitStack, extractor: str) -> None:
        self.stack, self.extractor = stack, extractor
        self.last_commit = time.monotonic()

    def open(self, out: Path, fingerprint: str) -> int:
        """Resume an unfinished store with this fingerprint, or start anew. Returns how many images are done."""
        self.out = out
        self.folder = self.stack.enter_context(STORE.replacing(out, resumable=True))
        self.journal = self.folder / "progress.json"
        saved = json.loads(self.journal.read_bytes()) if self.journal.exists() else {}
        if saved.get("fingerprint") == fingerprint and saved["spec"]:
            self.state = _State(**saved | {"spec": FeatureSpec(**saved["spec"])})
        else:
            self.state = _State(fingerprint)
            shutil.rmtree(self.folder)
            self.folder.mkdir()
        self.arrays = ArrayWriter(self.folder, self.stack, self.state.rows)
        return self.state.done

    def add(self, images: Sequence[CaptionedImage], results: Sequence[Regions | Unreadable]) -> None:
        for image, result in zip(images, results, strict=True):
            if isinstance(result, Unreadable):
                self.state.skipped[image.id] = result.reason
            else:
                self._append(image, result)
        self.state.done += len(images)
        if time.monotonic() - self.last_commit > _SECONDS_BETWEEN_COMMITS:
            self._commit()

    def finish(self, collection: Collection, graph_origin: dict[str, Any] | None) -> None:
        spec, skipped = self.state.spec, self.state.skipped
        if spec is None:
            shutil.rmtree(self.folder)
            raise TernError(
                f"None of the {len(collection):,} images could be read. The first: {next(iter(skipped.values()))} "
                "Point --images or --features at them."
            )
        self._commit()
        kept = [image for image in collection.images if image.id not in skipped]
        write_images(self.folder / "images.jsonl", kept)
        captions = sum(len(image.captions) for image in kept)
        photo_folder = record_folder(collection.photo_folder, self.folder)
        fields = {"images": len(kept), "captions": captions, "photo_folder": photo_folder}
        STORE.write(self.folder, {"features": asdict(spec), "graphs": graph_origin, **fields, "skipped": skipped})
        self.journal.unlink()
        self.stack.close()
        log.info("Wrote %s: %d images and %d captions.", self.out, len(kept), captions)
        if skipped:
            listed = abridge([f"{image_id} ({reason.rstrip('.')})" for image_id, reason in skipped.items()])
            log.warning("Skipped %d unreadable images, all listed in store.json: %s.", len(skipped), listed)
        if not spec.has_boxes:
            log.warning("These features have no boxes, so a model trained on them will not know positions.")

    def _append(self, image: CaptionedImage, regions: Regions) -> None:
        _check_values(image, regions)
        spec = FeatureSpec(
            extractor=self.extractor,
            width=regions.features.shape[1],
            has_boxes=regions.boxes is not None,
            has_whole=regions.whole is not None,
        )
        self.state.spec = self.state.spec or spec
        if spec != self.state.spec:
            raise TernError(
                f"Image {image.id} has {_describe(spec)}, but those before it have {_describe(self.state.spec)}. "
                "Take all features from one extractor."
            )
        self.arrays.append("counts", np.array([len(regions.features)], dtype=np.int64))
        self.arrays.append("features", regions.features.astype(np.float16))
        if regions.boxes is not None:
            self.arrays.append("boxes", regions.boxes.astype(np.float32))
        if regions.whole is not None:
            self.arrays.append("whole", regions.whole[None].astype(np.float16))
        for name, rows in regions.graph.files().items() if regions.graph else ():
            self.arrays.append(name, rows)

    def _commit(self) -> None:
        self.arrays.commit()
        self.state.rows |= self.arrays.rows
        with replacing_file(self.journal) as file:
            file.write_text(json.dumps(asdict(self.state)), encoding="utf-8")
        self.last_commit = time.monotonic()


def _describe(spec: FeatureSpec) -> str:
    return f"features of width {spec.width} {'with' if spec.has_boxes else 'without'} boxes"


def _check_values(image: CaptionedImage, regions: Regions) -> None:
    features, boxes = regions.features, regions.boxes
    if features.ndim != 2 or not features.size:
        problem = f"features of shape {features.shape}, not [regions, width]"
    elif boxes is not None and boxes.shape != (len(features), 4):
        problem = f"{len(features)} regions but boxes of shape {boxes.shape}"
    elif not all(np.isfinite(part).all() for part in (features, boxes, regions.whole) if part is not None):
        problem = "a NaN or an infinity in its features or boxes"
    elif np.abs(features).max() > _FP16_MAX:
        problem = f"a feature beyond {_FP16_MAX:,.0f}, the most that fp16 holds"
    else:
        return
    raise TernError(f"Image {image.id} has {problem}. Mend its features, or remove its captions.")
