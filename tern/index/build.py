"""`tern index`: loads the model, opens the source, and synchronises the index with it."""

from contextlib import ExitStack
from pathlib import Path

import torch

from tern.backbones.pretrained import DEFAULT_MODEL
from tern.data.collection import CaptionedImage, Collection
from tern.data.embeddings import EmbeddingsFile, open_embeddings
from tern.data.field_roles import with_default_roles
from tern.data.kinds.reading import kinds_in
from tern.errors import TernError
from tern.index.copying import copy_index
from tern.index.format import INDEX, WRITE_PATIENCE_SECONDS
from tern.index.listing import Listing, chosen_kinds, list_source
from tern.index.manifest import Manifest, ModelRecord, mend_manifest, read_manifest_if_any
from tern.index.model_copy import load_model_copy
from tern.index.reencoding import check_can_reencode_into, reencode_index
from tern.index.source_checks import check_store_matches_photos
from tern.index.sources.base import IndexSource
from tern.index.sources.embeddings import EmbeddingsSource
from tern.index.sources.photos import PhotoFilesSource
from tern.index.sources.store import StoreIndexSource
from tern.index.update_lock import UpdateLock
from tern.index.updating import update_from_source
from tern.models.dual_encoder import DualEncoder
from tern.models.saving import load_model, model_identity
from tern.rerank.extraction import RerankerExtraction, extractors_to_run
from tern.rerank.regions import REGIONS
from tern.runtime.distributed import from_leader

_REENCODING_OPTIONS = ("factory", "recall", "text_fields", "precision", "dimensions", "regions", "allow_removal")


def build_index(listing: Listing, out: Path, run: Path | None, device: torch.device) -> Manifest:
    """Build or update the index at `out`, on every rank. Without a `run`, an update takes the index's model."""
    if listing.kind == "index":
        return _build_from_index(listing, out, run, device)
    with ExitStack() as stack:
        lock = _lock(out, stack)
        earlier = from_leader(lambda: _earlier_manifest(out))
        if earlier and chosen_kinds(listing.path, out, listing.options, earlier) != listing.chosen_kinds:
            listing = list_source(listing.path, out, listing.options)  # the manifest was mended or changed meanwhile
        model, identity = _load_model(listing, out, run, earlier, device)
        source = _open_source(listing, out, model, identity, earlier)
        return update_from_source(source, listing, out, identity, lock)


def _build_from_index(listing: Listing, out: Path, run: Path | None, device: torch.device) -> Manifest:
    """Copy the index that is the source, or with a `run` encode it again."""
    index = listing.path
    if out.resolve().is_relative_to(index.resolve()):
        raise TernError(f"{index} is an index, so `out` must be a folder outside it. To update it, give its source.")
    usable = _REENCODING_OPTIONS if run else ()
    unused = [f"`{name}`" for name in listing.options.given if name not in (*usable, "trust_code")]
    if unused:
        action = "encoded again" if run else "copied, since no `model` is given"
        raise TernError(f"{index} is an index that is to be {action}. Leave out {' and '.join(unused)}.")
    if run is None:
        return from_leader(lambda: copy_index(index, out))
    with ExitStack() as stack:
        _lock(out, stack)
        earlier = from_leader(lambda: _earlier_manifest(out))
        from_leader(lambda: check_can_reencode_into(index, out))
        return reencode_index(listing, out, *_load_model(listing, out, run, earlier, device))


def _lock(out: Path, stack: ExitStack) -> UpdateLock:
    """Rank 0 holds it until `stack` closes."""
    lock = UpdateLock(out, WRITE_PATIENCE_SECONDS)
    from_leader(lambda: lock.acquire(stack))
    return lock


def _earlier_manifest(out: Path) -> Manifest | None:
    """None if there is no index yet."""
    mend_manifest(out)
    INDEX.check_replaceable(out)
    return read_manifest_if_any(out)


def _load_model(
    listing: Listing, out: Path, run: Path | None, earlier: Manifest | None, device: torch.device
) -> tuple[DualEncoder, ModelRecord]:
    options = listing.options
    if run is None and earlier is not None:
        model = load_model_copy(out, earlier, device, options.trust_code)
        model.cut_to(options.dimensions)
        return model, earlier.model
    dimensions = options.dimensions
    if listing.kind == "embeddings":
        file = open_embeddings(listing.path)
        run = run or _exporting_model(file)
        dimensions = dimensions or file.setting("dimensions")
    run = run or Path(DEFAULT_MODEL)
    if dimensions is None and earlier is not None:
        dimensions = earlier.model.dimensions
    model = load_model(run, device, trust_code=options.trust_code, dimensions=dimensions)
    return model, ModelRecord(**model_identity(run, model))


def _exporting_model(file: EmbeddingsFile) -> Path | None:
    """The model that made the file's vectors. None if only its hash is known, which may be the default model's."""
    if not file.setting("model_sha256"):
        raise TernError(f"{file.path} does not say which model made its vectors. Give that model with `model`.")
    if file.record is None:
        return None
    folder = file.record.model_folder
    if folder and not folder.exists():
        raise TernError(f"{file.path} was exported by the model {folder}, which is not there. Give it with `model`.")
    return file.record.model_path


def _open_source(
    listing: Listing, out: Path, model: DualEncoder, identity: ModelRecord, earlier: Manifest | None
) -> IndexSource:
    """New photos get the precision and the rerankers' data that the index has, unless the options say otherwise."""
    path = listing.path
    options = listing.options
    earlier_origins = earlier.reranker_origins if earlier else {}
    requested = dict(options.extractors)
    if model.scores_by_regions:  # so its index always has them
        requested.pop(REGIONS, None)
    recorded_precision = earlier.usual_precision if earlier else None
    is_encoded = listing.kind == "embeddings" or (listing.kind == "store" and model.reads_stored_regions)
    if options.precision and is_encoded:
        raise TernError(f"The photos of {path} are encoded already, so `precision` has no effect. Leave it out.")

    if listing.store is not None:
        store = listing.store
        if model.reads_stored_regions or store.reranker_origins:
            from_leader(lambda: check_store_matches_photos(store))
        extractors = extractors_to_run(requested, earlier_origins, out, supplied=store.reranker_origins)
        store_source = StoreIndexSource(
            store,
            with_default_roles(store.collection, model.run.roles if model.run else {}),
            model,
            extraction=RerankerExtraction(extractors, model.device, store.collection),
            precision=options.precision,
            recorded_precision=recorded_precision,
        )
        store_source.fields = listing.store_fields
        store_source.field_kinds = kinds_in(listing.store_fields.values(), listing.field_types)
        return store_source

    extractors = extractors_to_run(requested, earlier_origins, out)
    if listing.kind == "embeddings":
        if extractors:
            raise TernError(
                f"A reranker's data ({min(extractors)}) is made from photos, and {path} holds only vectors. "
                "Index the store or photos."
            )
        return EmbeddingsSource(open_embeddings(path), model, identity.sha256)

    table = listing.catalogue
    if table is None:
        images = tuple(CaptionedImage(id=file, file=file) for file in listing.file_stamps)
        collection = Collection(images=images, photo_folder=path)
    else:
        collection = table.collection
    source = PhotoFilesSource(
        collection,
        model,
        listing.file_stamps,
        extraction=RerankerExtraction(extractors, model.device, collection, earlier_origins),
        precision=options.precision,
        recorded_precision=recorded_precision,
        fields_from_files=table is None,
    )
    if table is not None:
        source.fields = table.fields
        source.field_kinds = table.kinds
    return source
