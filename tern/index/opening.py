"""Opens a local index or a collection. Only this file asks which of the two a search has."""

from pathlib import Path

from tern.index.databases.snapshot import CollectionSnapshot
from tern.index.location import IndexLocation, only_local
from tern.index.reranking import LocalReranking, Reranking
from tern.index.snapshot import IndexSnapshot
from tern.index.snapshot_base import Snapshot


def open_snapshot(
    location: IndexLocation, *, trust_code: bool = False, for_server: bool = False, earlier: Snapshot | None = None
) -> Snapshot:
    """What has not changed since an `earlier` snapshot is reused. A server reads its own copies of an index's files."""
    if isinstance(location, Path):
        assert isinstance(earlier, IndexSnapshot | None)
        folder = location.absolute() if for_server else location
        return IndexSnapshot(folder, trust_code=trust_code, private=for_server, earlier=earlier)
    assert isinstance(earlier, CollectionSnapshot | None)
    return CollectionSnapshot(location, trust_code=trust_code, earlier=earlier)


def reranking_of(snapshot: Snapshot) -> Reranking:
    if isinstance(snapshot, IndexSnapshot):
        return LocalReranking(snapshot.images, snapshot.model, snapshot.manifest)
    return Reranking(snapshot.model)


def require_local(snapshot: Snapshot, action: str) -> IndexSnapshot:
    """The snapshot, for an `action` that only a local index can do, such as "search captions"."""
    if not isinstance(snapshot, IndexSnapshot):
        raise only_local(action)
    return snapshot
