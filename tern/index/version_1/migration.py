"""Rewrites a format 1 index in the present format, in place, without encoding anything again."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from tern.index.changes import Change, apply_changes, temporary_edit_folder
from tern.index.format import MODEL_FOLDER, file_sizes, segment_folder
from tern.index.manifest import Manifest, SourceRecord
from tern.index.segment_files import SegmentWriter, open_draft
from tern.index.segments import SegmentList
from tern.index.shortlist_building import default_factory
from tern.index.version_1.captions import with_image_ids
from tern.models.dual_encoder import DualEncoder


def migrate(index: Path, manifest: Manifest, model: DualEncoder) -> Manifest:
    """Leave the images in place, and rewrite the captions. The caller must hold the write lock (`sole_writer`)."""
    if manifest.version != 1 or not manifest.images.segments:
        return manifest
    has_tokens = model.scorer.uses_tokens
    (segment,) = manifest.images.segments
    segment = replace(segment, sizes=file_sizes(segment_folder(index, "images", segment.generation)))
    manifest = replace(manifest, images=replace(manifest.images, segments=(segment,)))
    images = SegmentList.open(index, "images", manifest, has_tokens)
    captions = with_image_ids(SegmentList.open(index, "captions", manifest, has_tokens), images, manifest)

    factory_for_size = default_factory(len(images), model.width).replace("x4fsr", "x4fs")  # format 1 had no residuals
    faiss_was_chosen_by_size = manifest.images.factory == factory_for_size
    manifest = replace(
        manifest,
        source=_guess_source(manifest, images),
        factory=None if faiss_was_chosen_by_size else manifest.images.factory,
        model_sizes=file_sizes(index / MODEL_FOLDER),
    )
    with temporary_edit_folder(index) as folder:
        if len(captions):
            with ExitStack() as stack:
                writer = SegmentWriter(folder / "captions", stack)
                for entries in captions.batches(captions.live_rows):
                    writer.add(entries)
                writer.commit()
        rewritten = Change(
            captions, deleted=captions.live_rows.tolist(), added=open_draft(folder / "captions", has_tokens)
        )
        return apply_changes(index, manifest, Change(images), rewritten, model)


def _guess_source(manifest: Manifest, images: SegmentList) -> SourceRecord:
    """Format 1 did not record its source. But its images have stamps only if the source was a folder of photos."""
    (first,) = images.items(images.live_rows[:1])
    if first.stamp is not None:
        return SourceRecord(kind="folder", path=manifest.photo_folder)
    if manifest.photo_folder:
        return SourceRecord(kind="store", path=None)
    return SourceRecord(kind=None, path=None)  # exported vectors, or a store of features without photos
