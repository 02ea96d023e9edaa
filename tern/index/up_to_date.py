"""Tells whether an update would change nothing, so that it can end before torch or a model is loaded."""

import logging
from pathlib import Path

from tern.errors import TernError
from tern.index.format import GALLERIES
from tern.index.listing import Listing
from tern.index.manifest import Manifest, has_whole_model, has_whole_segments, read_manifest_if_any
from tern.index.options import IndexOptions
from tern.io.files import locate_path
from tern.io.photos import load_photo
from tern.models.run import SavedRun, find_model

log = logging.getLogger(__name__)


def manifest_if_up_to_date(listing: Listing, index: Path, model: Path | None) -> Manifest | None:
    """The index's manifest, if the index is undamaged and already matches its source."""
    manifest = read_manifest_if_any(index)
    if manifest is None or manifest.source is None or listing.options.replace:
        return None
    if listing.digest is None or listing.digest != manifest.source.digest:
        return None
    if not (_has_options(manifest, listing.options) and _is_whole(index, manifest) and _has_model(manifest, model)):
        return None
    if not _has_kinds(manifest, listing):
        return None

    # A photo that was skipped may have become readable with the same size and time, such as after a chmod.
    photo_folder = locate_path(manifest.photo_folder, index) or index
    errors = []
    for file in manifest.source.unread:
        try:
            load_photo(photo_folder / file)
        except TernError as error:
            errors.append(str(error))
        else:
            return None
    for message in errors:
        log.warning("Skipped: %s", message)
    listing.warn_of_unreachable()
    log.info("Nothing has changed.")
    return manifest


def _has_options(manifest: Manifest, options: IndexOptions) -> bool:
    return (
        options.precision in (None, manifest.precision)
        and options.dimensions in (None, manifest.model.dimensions)
        and (options.text_fields is None or list(options.text_fields) == manifest.text_fields)
        and not options.rerankers  # naming one again asks whether its extractor has changed
        and options.extractors.keys() <= manifest.reranker_origins.keys()
        and options.with_faiss_choices(manifest) == manifest
    )


def _has_kinds(manifest: Manifest, listing: Listing) -> bool:
    """A kind may change while the values stay, as where texts in ISO's form become dates."""
    kinds = listing.catalogue.kinds if listing.catalogue else {}
    has_new_kinds = any(manifest.fields.get(name, kind) != kind for name, kind in kinds.items())
    return listing.chosen_kinds == manifest.chosen_kinds and not has_new_kinds


def _is_whole(index: Path, manifest: Manifest) -> bool:
    return has_whole_model(index, manifest) and all(has_whole_segments(index, manifest, name) for name in GALLERIES)


def _has_model(manifest: Manifest, model: Path | None) -> bool:
    if model is None:
        return True
    found = find_model(model)
    if isinstance(found, SavedRun):
        return found.weights_hash() == manifest.model.sha256
    return found == manifest.model.path and not Path(found).exists()  # the weights in a folder may have changed
