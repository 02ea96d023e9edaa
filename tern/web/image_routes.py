"""The HTTP routes that read one image: its fields, its thumbnail and its original.

An id is only ever looked up in the index, and never made into a path.
"""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from os import SEEK_END
from pathlib import Path, PureWindowsPath
from typing import IO, Annotated, Any
from urllib.parse import quote

from fastapi import HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from PIL import Image

from tern.index.snapshot_base import NotIndexed, Snapshot
from tern.io.packed import open_bytes
from tern.io.photos import PHOTO_FORMATS, PHOTO_SUFFIXES
from tern.web.bodies import openapi_body, reading_form
from tern.web.errors import logged_as
from tern.web.photos import version_of
from tern.web.schema import ImageDetails, ImageRequest, PhotoForm, PhotoRequest, StrictModel
from tern.web.service import AppService, NewestView, api_router
from tern.web.views import IndexView, relative_file

router = api_router()

ById = Annotated[ImageRequest, Query()]
_JPEG: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {"image/jpeg": {}}}}}
_GONE = "The photo of {!r} was removed or damaged after it was indexed."


@router.get("/image", response_model_exclude_none=True)
def image(view: NewestView, params: ById) -> ImageDetails:
    """An indexed image's file, fields and captions."""
    return view.image(params.id)


@router.get("/photo", **_JPEG)
async def photo(
    service: AppService, view: NewestView, params: Annotated[PhotoRequest, Query()], request: Request
) -> Response:
    """An indexed image's photo, upright and scaled down."""
    path = await run_in_threadpool(_photo_path, view, params.id)
    with logged_as(404, _GONE.format(params.id)):
        version = await run_in_threadpool(version_of, path)
        headers = {"ETag": f'"{version[:32]}"'}
        if headers["ETag"] in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        jpeg = service.thumbnails.cached(version, params.size)
        if jpeg is None:
            jpeg = await asyncio.wrap_future(service.thumbnails.make(path, version, params.size))
    return Response(jpeg, media_type="image/jpeg", headers=headers)


@router.get("/original", response_class=Response, responses={200: {"content": {"image/*": {}}}})
def original(view: NewestView, params: ById) -> Response:
    """An indexed image's own file, with all its metadata, as a download."""
    if not view.access.originals:
        remedy = "Start the server with originals allowed." if view.access.is_full else "They need the full key."
        raise HTTPException(403, f"Original files are not given. {remedy}")
    path = _photo_path(view, params.id)
    with logged_as(404, _GONE.format(params.id), Exception), ExitStack() as close_on_failure:
        stream = close_on_failure.enter_context(open_bytes(path))
        # Check that this is still a photo: it may have been replaced, such as by a link to another kind of file.
        media_type = Image.open(stream, formats=PHOTO_FORMATS).get_format_mimetype()
        name = quote(_download_name(view.snapshot, params.id, path), safe="", errors="replace")
        headers = {
            "Content-Disposition": f"attachment; filename*=UTF-8''{name}",
            "Content-Length": str(stream.seek(0, SEEK_END)),
        }
        close_on_failure.pop_all()
    return StreamingResponse(_chunks(stream), headers=headers, media_type=media_type)


@router.post("/preview", **_JPEG, openapi_extra=openapi_body(PhotoForm))
async def preview(service: AppService, _: Annotated[StrictModel, Query()], request: Request) -> Response:
    """An uploaded photo as a small JPEG, for formats that browsers cannot show. It is not kept."""
    async with reading_form(request, PhotoForm) as form:
        jpeg = await asyncio.wrap_future(service.thumbnails.preview(form.photo.file))
    return Response(jpeg, media_type="image/jpeg")


def _photo_path(view: IndexView, image_id: str) -> Path:
    path = None
    with suppress(NotIndexed):
        path = view.snapshot.path(view.snapshot.image(view.resolve(image_id)))
    if path is None:
        raise NotIndexed(f"There is no photo of {image_id!r} in the index.")
    return path


def _download_name(snapshot: Snapshot, image_id: str, path: Path) -> str:
    """The index's copy of an upload has only a number as its file name, so the download is named after the id."""
    if relative_file(snapshot, path):
        return path.name
    name = PureWindowsPath(image_id).name or "photo"  # a Windows path splits at either kind of slash
    return name if Path(name).suffix.lower() in PHOTO_SUFFIXES else name + path.suffix


def _chunks(stream: IO[bytes]) -> Iterator[bytes]:
    with stream:
        stream.seek(0)
        yield from iter(partial(stream.read, 2**18), b"")
