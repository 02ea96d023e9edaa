"""`tern serve`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tern.cli.options import (
    TrustCode,
)


def serve(
    index: Path,
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    host: Annotated[
        str, Option(help="The address to listen on. There is no login, so widen it with care.")
    ] = "127.0.0.1",
    trust_code: TrustCode = False,
) -> None:
    """Search an index from the browser, or over HTTP."""
    from tern.index.format import INDEX

    INDEX.check(index)

    from tern.web.server import serve

    serve(index, host, port, trust_code)
