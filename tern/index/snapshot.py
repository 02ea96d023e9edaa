"""Opens a local index as it is at one moment: its manifest, its model, and its images and captions."""

from functools import cached_property
from pathlib import Path

from tern.backbones.deferred import copy_tuned_weights
from tern.errors import TernError
from tern.index.candidates import Candidates
from tern.index.fields import FieldSummary
from tern.index.file_stamps import FileStamps
from tern.index.format import INDEX, MODEL_FOLDER, file_sizes, segment_folder
from tern.index.gallery import Gallery
from tern.index.items import Item, photo_of
from tern.index.manifest import read_manifest
from tern.index.model_copy import load_model_copy
from tern.index.segment_gallery import SegmentGallery
from tern.index.segments import SegmentList
from tern.index.snapshot_base import Snapshot
from tern.index.version_1.captions import with_image_ids
from tern.io.files import locate_path
from tern.models.dual_encoder import DualEncoder
from tern.runtime.config_groups import named_config
from tern.runtime.devices import default_device
from tern.runtime.targets import make


class IndexSnapshot(Snapshot):
    """What a local index holds. It stays the same while the index is updated."""

    is_isolated = True

    images: SegmentGallery

    def __init__(
        self, folder: Path, *, trust_code: bool = False, private: bool = False, earlier: "IndexSnapshot | None" = None
    ) -> None:
        """The model and the segments of an `earlier` snapshot are reused where they have not changed.

        A `private` snapshot, and any that follows it, reads copies of the segments, so their files may be overwritten.
        """
        self.location = self.folder = folder
        self.trust_code = trust_code
        self._is_private: bool = private or (earlier is not None and earlier._is_private)
        loaded_models = {earlier.manifest.model: earlier.model} if earlier else {}
        # An update may remove files while they are being opened. There are newer ones then, so try again.
        while True:
            self.manifest = read_manifest(folder)
            if self.manifest.generation is None:
                raise TernError(f"{folder} is not finished. Run `tern index` again; it continues.")
            self._stamps: FileStamps = FileStamps(self._files())
            if earlier is not None and earlier._stamps.has_changes():
                earlier = None
                loaded_models = {}
            if self.manifest.model not in loaded_models:
                loaded_models[self.manifest.model] = self._load_model()
            self.model = loaded_models[self.manifest.model]
            try:
                self._open_galleries(earlier)
            except TernError:
                if self._has_newest_manifest():
                    raise
            if self._has_newest_manifest():
                return

    def is_current(self) -> bool:
        return self._has_newest_manifest() and not self._stamps.has_changes()

    def why_unreadable(self) -> str | None:
        """Reading a mapped file that has been overwritten could end the process."""
        segments = [*self.images.segments.segments, *self.captions.segments.segments]
        mapped_in_place = {segment.files.folder for segment in segments if not segment.is_private}
        if mapped_in_place and mapped_in_place & self._stamps.overwritten_folders():
            return "The index's files have been overwritten. It is served again as soon as they are whole."
        return None

    def refreshed(self) -> "IndexSnapshot":
        """A new snapshot if the index has changed, else this one."""
        return self if self.is_current() else IndexSnapshot(self.folder, trust_code=self.trust_code, earlier=self)

    def candidates(self, gallery: Gallery, name: str) -> Candidates:
        return make(Candidates, named_config("candidates", name), "candidates", gallery)

    @property
    def has_photos(self) -> bool:
        return self.photo_folder is not None or self.manifest.has_added

    @cached_property
    def fields(self) -> list[FieldSummary]:
        summaries = [self.images.segments.summarize(name, kind) for name, kind in self.manifest.fields.items()]
        return [summary for summary in summaries if summary is not None]

    def path(self, item: Item) -> Path | None:
        return photo_of(item, self.folder, self.photo_folder)

    def _has_newest_manifest(self) -> bool:
        return read_manifest(self.folder).state == self.manifest.state

    def _files(self) -> list[Path]:
        """Those of the model and of the segments."""
        files = [self.folder / MODEL_FOLDER / name for name in self.manifest.model_sizes]
        for gallery, record in self.manifest.galleries.items():
            for segment in record.segments:
                folder = segment_folder(self.folder, gallery, segment.generation)
                files += [folder / name for name in segment.sizes or file_sizes(folder)]
                if segment.deleted:
                    files.append(folder / segment.deleted)
        return files

    def _load_model(self) -> DualEncoder:
        model = load_model_copy(self.folder, self.manifest, default_device(), self.trust_code)
        if self._is_private:
            copy_tuned_weights(model)
        return model

    def _open_galleries(self, earlier: "IndexSnapshot | None") -> None:
        has_tokens = self.model.scorer.uses_tokens
        earlier_images = earlier.images.segments if earlier else None
        earlier_captions = earlier.captions.segments if earlier else None
        with INDEX.opening(self.folder, RuntimeError):  # FAISS raises RuntimeError for a damaged file
            self.photo_folder = locate_path(self.manifest.photo_folder, self.folder)
            images = SegmentList.open(
                self.folder, "images", self.manifest, has_tokens, earlier_images, private=self._is_private
            )
            captions = SegmentList.open(
                self.folder, "captions", self.manifest, has_tokens, earlier_captions, private=self._is_private
            )
            for segment in images.segments:
                missing = self.manifest.reranker_origins.keys() - segment.files.reranker_data.arrays.keys()
                if missing:
                    raise ValueError(f"its data for the reranker {min(missing)} is missing")
        self.images = SegmentGallery("images", images)
        self.captions = SegmentGallery("captions", with_image_ids(captions, images, self.manifest))
