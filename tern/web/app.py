"""Assembles the API, the page and the middleware."""

import mimetypes
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from tern import __version__
from tern.web import image_routes, search_routes
from tern.web.guards import BodyLimit, BrowserRules, Gate, HeadAsGet, Prefix
from tern.web.live import LiveIndex
from tern.web.problems import FAILURES, explain
from tern.web.schema import MAX_UPLOAD_BYTES, FieldSummary, Info, Problem
from tern.web.service import NO_PHOTO_MODEL, Searcher, Service, Shared, api_router
from tern.web.settings import Settings, key_in_environment

_PAGE = Path(__file__).with_name("page")

router = api_router()


def create_app(
    index: str | os.PathLike[str],
    *,
    key: str | None = None,
    writable: bool = False,
    originals: bool = False,
    allow_origins: Sequence[str] = (),
    allowed_hosts: Sequence[str] = (),
    prefix: str = "",
    trust_code: bool = False,
) -> FastAPI:
    """The HTTP API and the search page of an index, as an ASGI app to mount or to run in several workers.

    Args:
        key: what clients must send as `Authorization: Bearer KEY`. By default `TERN_API_KEY`; without that, none.
        writable: let clients with the key add and delete images.
        originals: give the photos' own files, with their EXIF data.
        allow_origins: the sites whose scripts may call the API, such as `https://shop.example`.
        allowed_hosts: the names that a request may address, besides loopback's. By default any.
        prefix: the path below which a proxy shows the app. A mounted app needs none.
        trust_code: let a run that names classes outside tern import them.
    """
    settings = Settings(
        key=key_in_environment() if key is None else key,
        writable=writable,
        originals=originals,
        allow_origins=allow_origins,
        allowed_hosts=allowed_hosts,
        prefix=prefix,
    )
    return assemble(Service(LiveIndex(Path(index), trust_code), settings))


def assemble(service: Service) -> FastAPI:
    # The interactive documentation is off because it loads scripts from another site.
    app = FastAPI(title="tern", version=__version__, docs_url=None, redoc_url=None, lifespan=_warming)
    app.state.service, settings = service, service.settings
    for routes in (router, search_routes.router, image_routes.router):
        app.include_router(routes)
    app.add_api_route("/health", health, operation_id="health", responses={503: {"model": Problem}})

    mimetypes.add_type("text/javascript", ".js")  # Windows' registry may say text/plain, which browsers do not run
    app.add_api_route("/", lambda: FileResponse(_PAGE / "index.html"), include_in_schema=False)
    app.mount("/page", StaticFiles(directory=_PAGE))

    # A request passes these from the last to the first.
    app.add_middleware(BodyLimit, most=MAX_UPLOAD_BYTES)
    app.add_middleware(Gate, hosts=settings.allowed_hosts, key=service.key)
    app.add_middleware(HeadAsGet)
    if settings.allow_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allow_origins,
            allow_methods=["GET", "HEAD", "POST", "PUT", "DELETE"],
            allow_headers=["Authorization", "If-None-Match"],
            expose_headers=["Content-Disposition", "ETag"],
        )
    if settings.root:
        app.add_middleware(Prefix, prefix=settings.root)
    app.add_middleware(BrowserRules)
    for kind in FAILURES:
        app.add_exception_handler(kind, explain)
    return app


@asynccontextmanager
async def _warming(app: FastAPI) -> AsyncIterator[None]:
    app.state.service.start_warming()
    yield


async def health(service: Shared) -> dict[str, str]:
    """Whether the models are warm. It needs no key."""
    service.start_warming()  # a mounted app gets no lifespan
    if not service.index.is_warm:
        raise HTTPException(503, NO_PHOTO_MODEL if service.index.photo_trouble else "The models are still loading.")
    return {"status": "ready"}


@router.get("/info")
def info(service: Shared, searcher: Searcher) -> Info:
    """What the index holds and can do, and the limits on requests."""
    return Info(
        images=len(searcher),
        captions=searcher.caption_count,
        has_photos=searcher.has_photos,
        reads_photos=searcher.model.reads_photos,
        matches_words=searcher.matches_words,
        has_graphs=searcher.has_graphs,
        has_originals=searcher.has_photos and bool(service.settings.originals),
        writable=service.settings.writable,
        fields=list(map(FieldSummary.model_validate, searcher.fields())),
    )


@router.post("/session", status_code=204)
async def session(service: Shared, request: Request, response: Response) -> None:
    """Trade the key for a cookie that allows reading, so that a browser can load the photos."""
    if service.key:
        service.key.start_session(request, response)
