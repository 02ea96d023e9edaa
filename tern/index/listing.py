"""What a source holds, read without a model: an update that finds no change ends here."""

import hashlib
import json
import logging
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tern.data.precision import check_precision
from tern.errors import TernError, abridge
from tern.index.format import INDEX, SIDES, has_sizes, has_whole_model, read_manifest, segment_folder
from tern.io.files import locate_path, record_path
from tern.io.photo_files import walk_photos
from tern.io.photos import load_photo
from tern.models.run import SavedRun, find_model

if TYPE_CHECKING:
    from tern.data.catalogue import Catalogue

log = logging.getLogger(__name__)

_READING = ("id_field", "image_field", "caption_field")


@dataclass(frozen=True, kw_only=True)
class IndexOptions:
    """The options of `tern index`. In an update, one that is None is as it was."""

    factory: str | None = None  # a FAISS factory string, or "auto" to choose by size
    recall: float | None = None
    images: Path | None = None
    id_field: str | None = None
    image_field: str | None = None
    caption_field: str | None = None
    graphs: bool = False
    boxes: Path | None = None  # true boxes for the graphs
    precision: str | None = None
    dimensions: int | None = None
    replace: bool = False
    trust_code: bool = False

    def __post_init__(self) -> None:
        check_precision(self.precision)
        if self.recall is not None and not (isinstance(self.recall, int | float) and 0 < self.recall <= 1):
            raise TernError(f"recall must be above 0 and at most 1; got {self.recall!r}.")

    @property
    def reading(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _READING}

    def structure(self, manifest: Mapping[str, Any]) -> dict[str, Any]:
        """The manifest's `factory` and `recall` after an update with these options."""
        factory = None if self.factory == "auto" else self.factory or manifest["factory"]
        return {"factory": factory, "recall": self.recall or manifest["recall"]}


@dataclass(frozen=True)
class Listing:
    kind: str  # folder, table, store or embeddings
    path: Path
    options: IndexOptions
    stamps: dict[str, str] = field(default_factory=dict)  # of a folder's or a table's photos, by id
    unreachable: dict[str, str] = field(default_factory=dict)  # within a folder, with the reason
    catalogue: "Catalogue | None" = None

    @cached_property
    def digest(self) -> str | None:
        """Changes with any photo, field or caption. None where that cannot be told without the model."""
        if self.kind not in ("folder", "table") or self.options.boxes:
            return None
        table = self.catalogue
        more = table and [table.fields, [(own.file, own.captions) for own in table.collection.images]]
        places = [str(self.path.resolve()), str(table and table.collection.photo_folder)]
        text = "\0".join([*self.stamps, *self.stamps.values(), *self.unreachable, *places, json.dumps(more)])
        return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()

    def record(self, index: Path, unread: list[str]) -> dict[str, Any]:
        """The manifest's `source`. `unread` are the files of the photos that were skipped."""
        places = {"path": record_path(self.path, index), "images": record_path(self.options.images, index)}
        return {"kind": self.kind, **places, **self.options.reading, "digest": self.digest, "unread": unread}


def list_source(path: Path, out: Path, options: IndexOptions) -> Listing:
    """A folder counts as photos alone, unless options for a table are given or it has no photos."""
    if not path.exists():
        raise TernError(f"{path} does not exist. Give a folder of photos, a table, a store or an exported file.")
    manifest = read_manifest(out) if INDEX.holds(out) else None
    before = manifest and manifest["source"]
    may_have_moved = path.is_file() and not options.replace
    if before and before["kind"] == "table" and (may_have_moved or locate_path(before["path"], out) == path.resolve()):
        images = locate_path(before["images"], out)
        remembered = {name: getattr(options, name) or before[name] for name in _READING}
        options = replace(
            options, images=options.images or (images if images and images.is_dir() else None), **remembered
        )
    is_table = options.images is not None or any(options.reading.values())
    if kind := "store" if (path / "store.json").is_file() else "embeddings" if _holds_vectors(path) else None:
        if is_table:
            raise TernError(f"{path} is no table, so --images and the names of fields have no effect. Leave them out.")
        return Listing(kind, path, options)
    if path.is_dir() and not is_table:
        walk = walk_photos(path)
        has_shards = any(kind.startswith((".tar", ".parquet", ".pq", ".tgz", ".gz", ".xls")) for kind in walk.others)
        if walk.stamps or walk.unreachable or not has_shards:
            for reason, names in walk.others.items():
                log.warning("Skipped %s (%s): %s.", reason, f"{len(names):,}", abridge(names))
            if not walk.stamps:
                cause = "".join(f" {name} cannot be reached: {why}." for name, why in [*walk.unreachable.items()][:3])
                raise TernError(f"{path} holds no photos.{cause} For a data set, give its table, or add --images.")
            return Listing("folder", path, options, walk.stamps, walk.unreachable)
    from tern.data.catalogue import read_catalogue
    from tern.data.photos import photo_stamp

    kinds = manifest["fields"] if manifest and not options.replace else {}
    catalogue = read_catalogue(path, options.images, kinds=kinds, **options.reading)
    stamps = {image.id: photo_stamp(catalogue.collection, image) for image in catalogue.collection.images}
    return Listing("table", path, options, stamps, catalogue=catalogue)


def unchanged_manifest(listing: Listing, out: Path, run: Path | None) -> dict[str, Any] | None:
    """The index's manifest, if it is whole and already holds just this."""
    if not (INDEX.holds(out) and listing.digest) or listing.options.replace:
        return None
    manifest, options = read_manifest(out), listing.options
    if not manifest["source"] or manifest["source"]["digest"] != listing.digest:
        return None
    if options.precision not in (None, manifest["precision"]):
        return None
    if options.dimensions not in (None, manifest["model"].get("dimensions")):
        return None
    lacks_graphs = options.graphs and not manifest["graphs"]
    if lacks_graphs or not options.structure(manifest).items() <= manifest.items():
        return None
    if not (_is_whole(out, manifest) and _is_own_model(run, manifest)):
        return None
    reasons, photos = [], locate_path(manifest["photo_folder"], out) or out
    for file in manifest["source"]["unread"]:
        try:
            load_photo(photos / file)
        except TernError as error:
            reasons.append(str(error))
        else:
            return None
    for reason in reasons:
        log.warning("Skipped: %s", reason)
    warn_of_unreachable(listing)
    log.info("Nothing has changed.")
    return manifest


def warn_of_unreachable(listing: Listing) -> None:
    for name, reason in listing.unreachable.items():
        log.warning("Cannot reach %s (%s). Whatever the index holds of it is kept.", listing.path / name, reason)


def _is_whole(index: Path, manifest: dict[str, Any]) -> bool:
    segments = ((side, own) for side in SIDES for own in manifest.get(side, {}).get("segments", ()))
    sound = (has_sizes(segment_folder(index, side, own), own["sizes"]) for side, own in segments)
    return has_whole_model(index, manifest) and all(sound)


def _is_own_model(run: Path | None, manifest: dict[str, Any]) -> bool:
    if run is None:
        return True
    found = find_model(run)
    if isinstance(found, SavedRun):
        return bool(found.weights_hash() == manifest["model"]["sha256"])
    return found == manifest["model"]["path"] and not Path(found).exists()  # a folder's weights may have changed


def _holds_vectors(path: Path) -> bool:
    if path.suffix == ".parquet" and path.is_file():
        from tern.data.embeddings_parquet import METADATA_KEY
        from tern.io.packed import open_parquet, reading_container

        with reading_container(path):
            return METADATA_KEY in (open_parquet(path).schema_arrow.metadata or {})
    is_workbook = path.suffix.lower().startswith((".xls", ".ods"))
    return path.is_file() and (path.suffix == ".npz" or (zipfile.is_zipfile(path) and not is_workbook))
