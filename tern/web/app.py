"""Assembles the API, the page and the middleware, and turns every failure into a JSON `detail`."""

import mimetypes
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from anyio.to_thread import current_default_thread_limiter
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from tern import __version__
from tern.errors import TernError
from tern.index.search import NotIndexed, Searcher
from tern.web.guards import BodyLimit, BrowserRules
from tern.web.routes import router
from tern.web.schema import MAX_UPLOAD_BYTES

_PAGE = Path(__file__).with_name("page")
_REQUESTS_AT_ONCE = 8  # each may hold a decoded photo, so this bounds the memory; the others wait


def create_app(searcher: Searcher, hosts: Sequence[str]) -> FastAPI:
    """The HTTP API and page for `searcher`. `hosts` are the names that a request's Host header may give, or `*`."""
    # The interactive documentation is off because it loads scripts from another site.
    app = FastAPI(title="tern", version=__version__, docs_url=None, redoc_url=None, lifespan=_few_threads)
    app.state.searcher, app.state.refreshing = searcher, threading.Lock()
    app.include_router(router)

    mimetypes.add_type("text/javascript", ".js")  # Windows' registry may say text/plain, which browsers do not run
    app.add_api_route("/", lambda: FileResponse(_PAGE / "index.html"), include_in_schema=False)
    app.mount("/page", StaticFiles(directory=_PAGE))

    app.add_middleware(BodyLimit, most=MAX_UPLOAD_BYTES)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=hosts)
    app.add_middleware(BrowserRules)
    for kind in (TernError, RequestValidationError, Exception):
        app.add_exception_handler(kind, _problem)
    return app


@asynccontextmanager
async def _few_threads(_: FastAPI) -> AsyncIterator[None]:
    current_default_thread_limiter().total_tokens = _REQUESTS_AT_ONCE
    yield


async def _problem(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        status, detail = 422, " ".join(f"{fault['loc'][-1]}: {fault['msg']}." for fault in error.errors())
    elif isinstance(error, TernError):
        status, detail = 404 if isinstance(error, NotIndexed) else 400, str(error)
    else:
        status, detail = 500, "The request failed. The server's log has the cause."
    return JSONResponse({"detail": detail}, status)
