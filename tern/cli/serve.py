"""`tern serve`: the HTTP API and the search page of an index."""

import os
from typing import Annotated

from typer import Option

from tern.cli.options import TrustCode
from tern.cli.search import CandidatesName, CollectionModel, CollectionName, IndexOrUrl


def serve(
    index: IndexOrUrl,
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    host: Annotated[str, Option(help="The address to listen on. Beyond loopback, set TERN_API_KEY.")] = "127.0.0.1",
    allowed_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A name that requests may address; may be repeated.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="A site whose scripts may call the API; may be repeated.")
    ] = None,
    prefix: Annotated[str, Option(metavar="/PATH", help="The path below which a proxy shows the server.")] = "",
    public_field: Annotated[
        list[str] | None, Option(metavar="NAME", help="A field to show without the full key; may be repeated.")
    ] = None,
    originals: Annotated[
        bool | None,
        Option(help="Give the photos' own files, EXIF and all, to everyone or to nobody. By default, to the full key."),
    ] = None,
    writable: Annotated[bool, Option("--writable", help="Let TERN_API_KEY add, change and delete images.")] = False,
    access_log: Annotated[bool, Option(help="Print a line for each request on standard output.")] = True,
    collection: CollectionName = None,
    model: CollectionModel = None,
    candidates: CandidatesName = "faiss",
    trust_code: TrustCode = False,
) -> None:
    """Search an index from the browser, or over HTTP.

    TERN_API_KEY is the full key, and TERN_READ_KEY one for the public view. If either is set, clients need a key.
    """
    from tern.index.location import locate_index
    from tern.web.settings import KEY_VARIABLE, READ_KEY_VARIABLE, ServerSettings

    settings = ServerSettings(
        key=os.environ.get(KEY_VARIABLE),
        read_key=os.environ.get(READ_KEY_VARIABLE),
        public_fields=public_field or (),
        writable=writable,
        originals=originals,
        allow_origins=allow_origin or (),
        allowed_hosts=allowed_host or (),
        prefix=prefix,
        candidates=candidates,
        trust_code=trust_code,
    )
    location = locate_index(index, collection, model)

    from tern.web.server import serve

    serve(location, host, port, settings, access_log=access_log)
