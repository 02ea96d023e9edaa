"""The FastAPI application of an index: its routes, the search page and the middleware, put together."""

import logging
import mimetypes
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from tern.errors import abridge
from tern.index.candidates import DEFAULT_CANDIDATES
from tern.index.location import locate_index
from tern.version import __version__
from tern.web import image_routes, search_routes, write_routes
from tern.web.errors import HANDLED_ERRORS, KEY_REFUSAL, error_response
from tern.web.live import LiveIndex
from tern.web.middleware import AccessControl, BodyLimit, HeadAsGet, PathPrefix, SecurityHeaders
from tern.web.schema import MAX_UPLOAD_BYTES, Info, Problem
from tern.web.service import NO_PHOTO_MODEL, AppService, NewestView, Service, api_router
from tern.web.settings import KEY_VARIABLE, READ_KEY_VARIABLE, ServerSettings

log = logging.getLogger(__name__)

_PAGE = Path(__file__).with_name("page")

router = api_router()


def create_app(
    index: str | os.PathLike[str],
    *,
    collection: str | None = None,
    model: str | os.PathLike[str] | None = None,
    key: str | None = None,
    read_key: str | None = None,
    public_fields: Sequence[str] = (),
    writable: bool = False,
    originals: bool | None = None,
    allow_origins: Sequence[str] = (),
    allowed_hosts: Sequence[str] = (),
    prefix: str = "",
    candidates: str = DEFAULT_CANDIDATES,
    trust_code: bool = False,
) -> FastAPI:
    """The HTTP API and the search page of an index, as an ASGI app to mount or to run in several workers.

    Clients send a key as `Authorization: Bearer KEY`. If neither key is set, all requests get the public view.

    Args:
        index, collection, model: an index's folder, or a database's URL with a collection, as for `Index.open`.
        key: the full key, which alone gets all fields and the originals. By default `TERN_API_KEY`, if that is set.
        read_key: a key for the public view: hits, thumbnails and `public_fields`. By default `TERN_READ_KEY`.
        public_fields: the fields that a request without the full key may see, filter by, group by and search.
        writable: let clients with the full key add, change and delete images.
        originals: who gets the photos' own files, with their EXIF data: everyone if True, nobody if False, and by
            default the full key.
        allow_origins: the sites whose scripts may call the API, such as `https://shop.example`.
        allowed_hosts: the accepted values of the Host header, besides loopback names. By default, any host.
        prefix: the URL path under which a reverse proxy serves the app. A mounted app needs none.
        candidates: the source of candidates, as for `Index.open`.
        trust_code: let a run that names classes outside tern import them.
    """
    settings = ServerSettings(
        key=os.environ.get(KEY_VARIABLE) if key is None else key,
        read_key=os.environ.get(READ_KEY_VARIABLE) if read_key is None else read_key,
        public_fields=public_fields,
        writable=writable,
        originals=originals,
        allow_origins=allow_origins,
        allowed_hosts=allowed_hosts,
        prefix=prefix,
        candidates=candidates,
        trust_code=trust_code,
    )
    service = Service(LiveIndex(locate_index(index, collection, model), settings), settings)
    log_public_fields(service)
    return assemble(service)


def log_public_fields(service: Service) -> None:
    """Say where the public view may lack something. An unknown field is no error, since an update may bring it."""
    manifest = service.index.searcher.snapshot.manifest
    public_fields = service.settings.public_fields
    for name in public_fields:
        if name not in manifest.fields:
            fields = abridge(sorted(manifest.fields), 20) or "no fields"
            log.warning("The public field %r is not in the index, which has %s.", name, fields)
    if private := [name for name in manifest.text_fields if name not in public_fields]:
        log.info("Only the full key searches the words of text fields that are not public: %s.", abridge(private))


def assemble(service: Service) -> FastAPI:
    # The interactive documentation is off because it loads scripts from another site.
    app = FastAPI(title="tern", version=__version__, docs_url=None, redoc_url=None, lifespan=_warming)
    app.state.service = service
    settings = service.settings
    for routes in (router, search_routes.router, image_routes.router, write_routes.router):
        app.include_router(routes)
    app.add_api_route("/health", health, operation_id="health", responses={503: {"model": Problem}})

    mimetypes.add_type("text/javascript", ".js")  # Windows' registry may say text/plain, which browsers do not run
    app.add_api_route("/", lambda: FileResponse(_PAGE / "index.html"), include_in_schema=False)
    app.mount("/page", StaticFiles(directory=_PAGE))

    # A request passes through the middleware in reverse order: the last one added runs first.
    app.add_middleware(BodyLimit, max_bytes=MAX_UPLOAD_BYTES)
    app.add_middleware(AccessControl, hosts=settings.allowed_hosts, policy=service.policy)
    app.add_middleware(HeadAsGet)
    if settings.allow_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allow_origins,
            allow_methods=["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"],
            allow_headers=["Authorization", "If-None-Match"],
            expose_headers=["Content-Disposition", "ETag"],
        )
    if settings.root:
        app.add_middleware(PathPrefix, prefix=settings.root)
    app.add_middleware(SecurityHeaders)
    for error_type in HANDLED_ERRORS:
        app.add_exception_handler(error_type, error_response)
    return app


@asynccontextmanager
async def _warming(app: FastAPI) -> AsyncIterator[None]:
    app.state.service.start_warming()
    yield


async def health(service: AppService) -> dict[str, str]:
    """Whether the index can be read, and the models are warm. It needs no key."""
    await run_in_threadpool(service.index.newest)
    service.start_warming()  # a mounted app gets no lifespan
    if not service.index.is_warm:
        raise HTTPException(503, NO_PHOTO_MODEL if service.index.photo_model_error else "The models are still loading.")
    return {"status": "ready"}


@router.get("/info")
def info(service: AppService, view: NewestView) -> Info:
    """What the index holds and can do, and the limits on requests."""
    return view.info(is_writable=service.settings.writable)


@router.post("/session", status_code=204)
async def session(service: AppService, request: Request, response: Response) -> None:
    """Trade a key for a cookie that reads as the key does, so that a browser can load the photos."""
    key = service.policy.key_sent_by(request)
    if key is None:  # a cookie cannot renew itself
        raise HTTPException(*KEY_REFUSAL)
    key.start_session(request, response)


@router.delete("/session", status_code=204)
async def end_session(service: AppService, request: Request, response: Response) -> None:
    """Make the browser drop its cookie."""
    for key in service.policy.keys:
        if key.has_session(request):
            key.end_session(response)
