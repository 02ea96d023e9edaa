"""Finds and loads the model that encoded a collection. A database holds no copy of it, as a local index does."""

from pathlib import Path

from tern.errors import TernError
from tern.index.databases.record import CollectionRecord
from tern.index.format import INDEX, MODEL_FOLDER
from tern.index.location import CollectionAddress
from tern.models.dual_encoder import DualEncoder
from tern.models.run import SavedRun, find_model
from tern.models.saving import load_model, model_identity
from tern.runtime.devices import default_device
from tern.runtime.targets import foreign_targets


def load_collection_model(address: CollectionAddress, record: CollectionRecord, trust_code: bool) -> DualEncoder:
    """The model that the address names, or else the one in a place that the collection records."""
    if address.model is not None:
        path = address.model / MODEL_FOLDER if INDEX.holds(address.model) else address.model
        return _load_if_same(path, record, trust_code)

    cause = "It records no place."
    for place in filter(None, (record.model_copy, record.model.path)):
        try:
            run = find_model(Path(place))
            # Whoever can write to the database chooses these places, so `trust_code` does not extend to them.
            if not (isinstance(run, SavedRun) and foreign_targets(run.model)):
                return _load_if_same(Path(place), record, trust_code=False)
            cause = f"{place} names code outside tern, which also needs `trust_code=True`."
        except (TernError, OSError) as error:
            cause = str(error)
    raise TernError(
        f"The model of the collection {address.name} cannot be loaded from where the collection says. {cause} "
        f"Say where it lies with `{address.model_argument}`."
    )


def _load_if_same(path: Path, record: CollectionRecord, trust_code: bool) -> DualEncoder:
    run = find_model(path)
    if isinstance(run, SavedRun):
        # An index's copy of a model is a file with another hash, and records that of the original.
        if run.origin.get("copied_from", {}).get("sha256") != record.model.sha256:
            _check_hash(path, run.weights_hash(), record)
        return load_model(path, default_device(), trust_code=trust_code, dimensions=record.width)
    model = load_model(path, default_device())
    _check_hash(path, model_identity(path, model)["sha256"], record)
    return model.cut_to(record.width)


def _check_hash(path: Path, sha256: str, record: CollectionRecord) -> None:
    if sha256 != record.model.sha256:
        raise TernError(
            f"{path} ({sha256:.12}) is another model than the one that encoded the collection, which was "
            f"{record.model.path or 'one'} with the hash {record.model.sha256:.12}."
        )
