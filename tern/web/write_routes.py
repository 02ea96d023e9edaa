"""The HTTP routes that change the index. Each needs a writable server, and the full key in the request's header."""

from fastapi import Depends, HTTPException, Request
from fastapi.concurrency import run_in_threadpool

from tern.index.editing import add_photos, delete_images
from tern.index.search import Searcher
from tern.web.bodies import openapi_body, reading_form
from tern.web.image_routes import ById
from tern.web.schema import AddForm, ImageDetails
from tern.web.service import AppService, RequestAccess, api_router
from tern.web.views import IndexView


async def _check_may_write(service: AppService, access: RequestAccess) -> None:
    if not access.writing:
        raise HTTPException(
            403, "This request may only read. Send the full key in the header `Authorization: Bearer KEY`."
        )
    if not service.settings.writable:
        raise HTTPException(403, "This server does not change its index. Start it as writable, with a key.")


router = api_router()
router.dependencies.append(Depends(_check_may_write))


@router.put("/image", response_model_exclude_none=True, openapi_extra=openapi_body(AddForm))
async def add(service: AppService, access: RequestAccess, params: ById, request: Request) -> ImageDetails:
    """Add a photo to the index under this id, in place of any image that has it."""

    def add_to(searcher: Searcher) -> None:
        service.decode_upload(searcher, form.photo)  # only to enforce the limits on uploads
        form.photo.file.seek(0)
        add_photos(searcher.snapshot, [form.photo.file.read()], ids=[params.id], fields=[form.fields or {}])

    async with reading_form(request, AddForm) as form:
        await service.write(add_to)
    return await run_in_threadpool(IndexView(service.index.searcher, access).image, params.id)


@router.delete("/image", status_code=204)
async def delete(service: AppService, params: ById) -> None:
    """Take an image out of the index. A file in the photo folder stays where it is."""
    await service.write(lambda searcher: delete_images(searcher.snapshot, [params.id]))
