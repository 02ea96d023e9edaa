"""An index while `tern index` works on it: what it holds, and the new rows, which outlast an interruption."""

import json
import logging
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from tern.data.reranker_data import RerankerOrigins, origin_fields
from tern.errors import TernError
from tern.index.changes import apply_changes, sweep
from tern.index.format import DRAFT_FOLDER, INDEX
from tern.index.gallery_update import GalleryUpdate
from tern.index.manifest import Manifest, ModelRecord, has_whole_segments, read_manifest
from tern.index.model_copy import adopt_model
from tern.index.options import IndexOptions
from tern.index.segments import SegmentList
from tern.index.shortlist_building import empty_index
from tern.index.version_1.migration import migrate
from tern.io.folder_contents import remove_contents
from tern.models.dual_encoder import DualEncoder

log = logging.getLogger(__name__)


class IndexDraft:
    """Opens the index or creates an empty one. Only rank 0 uses it, and must hold the write lock (`sole_writer`)."""

    def __init__(
        self,
        out: Path,
        model: DualEncoder,
        identity: ModelRecord,
        options: IndexOptions,
        stack: ExitStack,
        *,
        precision: str | None,
        reranker_origins: RerankerOrigins,
        kinds: Mapping[str, str],
    ) -> None:
        """The last three arguments describe the new rows. `stack` closes the files."""
        if options.factory not in (None, "auto"):
            empty_index(str(options.factory), model.width)  # reject a bad factory string before encoding
        self._out = out
        self._model = model
        self._options = options
        is_new = not INDEX.holds(out)
        self.manifest = adopt_model(out, model, identity, precision, options.trust_code)
        if is_new:
            stack.push(self._discard_if_refused)
        sweep(out)
        images = self._open_segments("images")
        captions = self._open_segments("captions")
        self.new_kinds = {name: kind for name, kind in kinds.items() if self.manifest.fields.get(name, kind) != kind}

        folder = self._prepare_folder(precision, reranker_origins)
        has_tokens = model.scorer.uses_tokens
        self._files = stack.enter_context(ExitStack())
        self.images = GalleryUpdate(images, folder / "images", has_tokens, self._files, self.new_kinds)
        self.captions = GalleryUpdate(captions, folder / "captions", has_tokens, self._files, self.new_kinds)

    def save(self) -> None:
        """Write the new rows out, so that the next draft finds them."""
        self.images.save()
        self.captions.save()

    def is_current(self) -> bool:
        """False if another writer has changed the index, or a backup has taken its place."""
        return read_manifest(self._out).state == self.manifest.state and (self._out / DRAFT_FOLDER).is_dir()

    def commit(self, manifest: Manifest) -> Manifest:
        """Apply the planned changes. `manifest` is `self.manifest` with all else that is to change."""
        rewrites_all = manifest.generation is None or _structures(manifest) != _structures(self.manifest)
        image_change = self.images.finish(rewrites_all)
        caption_change = self.captions.finish(rewrites_all)
        self._files.close()
        manifest = apply_changes(self._out, manifest, image_change, caption_change, self._model)
        shutil.rmtree(self._out / DRAFT_FOLDER, ignore_errors=True)
        return manifest

    def _open_segments(self, gallery: str) -> SegmentList:
        """A damaged gallery is rebuilt from the source, unless that would lose what was given by id."""
        try:
            with INDEX.opening(self._out, RuntimeError):  # FAISS raises RuntimeError for a damaged file
                if not has_whole_segments(self._out, self.manifest, gallery):
                    raise ValueError("a file is cut short or gone")
                self.manifest = migrate(self._out, self.manifest, self._model)
                return SegmentList.open(self._out, gallery, self.manifest, self._model.scorer.uses_tokens)
        except TernError as error:
            has_edits = self.manifest.has_added or self.manifest.has_overrides
            if has_edits and gallery == "images" and not self._options.allow_removal:
                raise TernError(
                    f"The index {self._out} is damaged, and holds photos or fields that were given by id, which its "
                    "source does not have. Restore it from a backup. If there is none, `allow_removal=True` makes it "
                    "again without them."
                ) from error
        log.warning("The %s of %s are damaged, so they are encoded again.", gallery, self._out)
        self.manifest = replace(self.manifest, version=INDEX.version)  # what is damaged cannot be migrated
        return SegmentList()

    def _prepare_folder(self, precision: str | None, reranker_origins: RerankerOrigins) -> Path:
        """Discard an interrupted update's rows if they were made with other rerankers or another precision."""
        folder = self._out / DRAFT_FOLDER
        origin_file = folder / "origin.json"
        origin = json.dumps([*origin_fields(reranker_origins).values(), precision]).encode()
        if not origin_file.exists() or origin_file.read_bytes() != origin:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            origin_file.write_bytes(origin)
        return folder

    def _discard_if_refused(self, failure: type[BaseException] | None, *_: object) -> None:
        """Remove a newly created index if bad input was refused before any row was written."""
        if failure is TernError and not any(self._out.glob(f"{DRAFT_FOLDER}/*/")):
            remove_contents(self._out)


def _structures(manifest: Manifest) -> tuple[object, ...]:
    """The settings by which each segment is made searchable."""
    return manifest.factory, manifest.recall, manifest.text_fields
