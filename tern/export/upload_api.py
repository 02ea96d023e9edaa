"""`tern.upload`, which is `tern export --to postgres` and `--to qdrant`."""

from contextlib import closing
from pathlib import Path

from tern.errors import check_exists
from tern.export.sources import open_encoded
from tern.export.upload import UploadCounts, upload_source
from tern.index.databases.connecting import open_writer


def upload(
    source: str | Path,
    url: str,
    collection: str,
    *,
    allow_removal: bool = False,
    replace: bool = False,
    trust_code: bool = False,
) -> UploadCounts:
    """Make a collection in PostgreSQL or Qdrant hold the images of an index or of an export's folder.

    Call it again to continue after a failure, or to follow a change of the source. `allow_removal` lets more than a
    fifth of the images go. `replace` takes over a collection that was uploaded from another place.
    """
    check_exists("`source`", source)
    with closing(open_writer(url, collection)) as writer:  # first, since opening the source may load a model
        encoded = open_encoded(Path(source), trust_code)
        return upload_source(encoded, writer, allow_removal=allow_removal, replace_source=replace)
