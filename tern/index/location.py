"""Where an index lies: in a folder, or as a collection in a database. This imports nothing slow."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from tern.errors import TernError
from tern.index.databases.errors import NotInDatabase
from tern.index.format import INDEX
from tern.io.urls import is_url, printable_url, was_url

EDITING = "be edited, except by another upload"


@dataclass(frozen=True)
class CollectionAddress:
    """A collection in a database. As a string it has no password."""

    url: str = field(repr=False)
    name: str
    model: Path | None = None  # where its model lies, if not where the collection records
    model_argument: str = "model"  # how messages name the argument that gives `model`

    def __str__(self) -> str:
        return f"{printable_url(self.url)}#{self.name}"


IndexLocation = Path | CollectionAddress


def locate_index(
    index: str | os.PathLike[str], collection: str | None = None, model: str | os.PathLike[str] | None = None
) -> IndexLocation:
    """Check that `index` is an index's folder, or else a database's URL that comes with a `collection`."""
    if is_url(index):
        if not isinstance(collection, str) or not collection:
            raise TernError(f"Give `collection`: the name of the collection in {printable_url(str(index))}.")
        return CollectionAddress(str(index), collection, None if model is None else Path(model))
    if was_url(Path(index)):
        raise TernError("Give the database's URL as a str, and with both slashes. A Path drops one.")
    if collection is not None:
        raise TernError(
            "`collection` goes with a database's URL, such as postgresql://HOST/DATABASE. For a folder, leave it out."
        )
    if model is not None:
        raise TernError("A local index has its own copy of its model. Leave out `model`.")
    INDEX.check(Path(index))
    return Path(index)


def only_local(action: str) -> NotInDatabase:
    """The error for an `action`, such as "search captions", that needs a local index."""
    return NotInDatabase(f"A collection in a database cannot {action}. Use a local index for that.")


def refuse_urls(source: Path, out: Path | None) -> None:
    """For building an index. Call this before a message can show either path, which may hold a URL's password."""
    if was_url(source):
        raise only_local("be the source of an index")
    if out is not None and was_url(out):
        raise TernError("An index is built in a folder. To fill a database, run `tern export` with --url.")
