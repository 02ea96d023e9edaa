"""The routes that give, add and delete one image. An id is only ever looked up in the index, never made a path."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from os import SEEK_END
from pathlib import Path, PureWindowsPath
from typing import IO, Annotated, Any
from urllib.parse import quote

from fastapi import Depends, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from PIL import Image

from tern.index import search
from tern.index.api import Index
from tern.io.packed import open_bytes
from tern.io.photos import PHOTO_FORMATS, PHOTO_SUFFIXES
from tern.web.bodies import described, reading_form
from tern.web.photos import version_of
from tern.web.problems import logged_as
from tern.web.schema import AddForm, Asked, ImageRequest, Indexed, PhotoForm, PhotoRequest
from tern.web.service import Searcher, Shared, api_router

router = api_router()

ById = Annotated[ImageRequest, Query()]
_JPEG: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {"image/jpeg": {}}}}}
_GONE = "The photo of {!r} was removed or damaged after it was indexed."


async def _check_writable(service: Shared) -> None:
    if not service.settings.writable:
        raise HTTPException(403, "This server does not change its index. Start it with --writable and a key.")


def file_of(searcher: search.Searcher, hit: search.Hit) -> str | None:
    """The photo's path within the photo folder. One that lies elsewhere has none that a client may know."""
    folder = searcher.photo_folder
    if hit.path is None or folder is None or not hit.path.is_relative_to(folder):
        return None
    return None if ".." in (within := hit.path.relative_to(folder)).parts else within.as_posix()


@router.get("/image", response_model_exclude_none=True)
def image(searcher: Searcher, asked: ById) -> Indexed:
    """An indexed image's file and fields."""
    hit = searcher.image(asked.id)
    return Indexed(id=hit.id, file=file_of(searcher, hit), fields=hit.fields)


@router.put(
    "/image",
    response_model_exclude_none=True,
    dependencies=[Depends(_check_writable)],
    openapi_extra=described(AddForm),
)
async def add(service: Shared, asked: ById, request: Request) -> Indexed:
    """Add a photo to the index under this id, in place of any image that has it."""

    def add_to(searcher: search.Searcher) -> None:
        service.photo_for(searcher, form.photo)  # which holds it to the limits on uploads
        form.photo.file.seek(0)
        Index(searcher).add([form.photo.file.read()], ids=[asked.id], fields=[form.fields or {}])

    async with reading_form(request, AddForm) as form:
        await service.write(add_to)
    return await run_in_threadpool(image, service.index.searcher, asked)


@router.delete("/image", status_code=204, dependencies=[Depends(_check_writable)])
async def delete(service: Shared, asked: ById) -> None:
    """Take an image out of the index. A file in the photo folder stays where it is."""
    await service.write(lambda searcher: Index(searcher).delete([asked.id]))


@router.get("/photo", **_JPEG)
async def photo(
    service: Shared, searcher: Searcher, asked: Annotated[PhotoRequest, Query()], request: Request
) -> Response:
    """An indexed image's photo, upright and scaled down."""
    path = await run_in_threadpool(_listed, searcher, asked.id)
    with logged_as(404, _GONE.format(asked.id)):
        version = await run_in_threadpool(version_of, path)
        headers = {"ETag": f'"{version[:32]}"'}
        if headers["ETag"] in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        if (jpeg := service.thumbnails.kept(version, asked.size)) is None:
            jpeg = await asyncio.wrap_future(service.thumbnails.make(path, version, asked.size))
    return Response(jpeg, media_type="image/jpeg", headers=headers)


@router.get("/original", response_class=Response, responses={200: {"content": {"image/*": {}}}})
def original(service: Shared, searcher: Searcher, asked: ById) -> Response:
    """An indexed image's own file, with all its metadata, as a download."""
    if not service.settings.originals:
        raise HTTPException(403, "This server gives no original files. Start it with --originals.")
    path = _listed(searcher, asked.id)
    with logged_as(404, _GONE.format(asked.id), Exception), ExitStack() as unless_sent:
        stream = unless_sent.enter_context(open_bytes(path))
        # What has since taken the photo's place, such as a link to another kind of file, is not served.
        kind = Image.open(stream, formats=PHOTO_FORMATS).get_format_mimetype()
        name = quote(_download_name(searcher, asked.id, path), safe="", errors="replace")
        headers = {
            "Content-Disposition": f"attachment; filename*=UTF-8''{name}",
            "Content-Length": str(stream.seek(0, SEEK_END)),
        }
        unless_sent.pop_all()
    return StreamingResponse(_chunks(stream), headers=headers, media_type=kind)


@router.post("/preview", **_JPEG, openapi_extra=described(PhotoForm))
async def preview(service: Shared, _: Annotated[Asked, Query()], request: Request) -> Response:
    """An uploaded photo as a small JPEG, for formats that browsers cannot show. It is not kept."""
    async with reading_form(request, PhotoForm) as form:
        jpeg = await asyncio.wrap_future(service.thumbnails.preview(form.photo.file))
    return Response(jpeg, media_type="image/jpeg")


def _listed(searcher: search.Searcher, image_id: str) -> Path:
    if (path := searcher.photo(image_id)) is None:
        raise search.NotIndexed(f"There is no photo of {image_id!r} in the index.")
    return path


def _download_name(searcher: search.Searcher, image_id: str, path: Path) -> str:
    """The index's own copy of an upload has only a number, so it is called after its id."""
    if file_of(searcher, searcher.image(image_id)):
        return path.name
    name = PureWindowsPath(image_id).name or "photo"  # which splits at either kind of slash
    return name if Path(name).suffix.lower() in PHOTO_SUFFIXES else name + path.suffix


def _chunks(stream: IO[bytes]) -> Iterator[bytes]:
    with stream:
        stream.seek(0)
        yield from iter(partial(stream.read, 2**18), b"")
