"""The HTTP routes that change the index. Each needs a writable server, and the full key in the request's header."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile

from tern.errors import abridge
from tern.index.editing import delete_images, edit_images
from tern.index.location import EDITING
from tern.index.opening import require_local
from tern.index.search import Searcher
from tern.index.snapshot import IndexSnapshot
from tern.web.bodies import is_json, openapi_body, read_json, reading_form
from tern.web.image_routes import ById
from tern.web.schema import (
    AddForm,
    EditCounts,
    EditsBody,
    EditsForm,
    ImageDetails,
    ImageEdit,
    StrictModel,
    UpdateBody,
    UpdateForm,
)
from tern.web.service import AppService, RequestAccess, Service, api_router
from tern.web.views import IndexView


class _Edit(NamedTuple):
    id: str
    photo: UploadFile | None  # None to change only these fields of an indexed image
    fields: dict[str, Any]


def _editable(searcher: Searcher) -> IndexSnapshot:
    return require_local(searcher.snapshot, EDITING)


async def _check_may_write(service: AppService, access: RequestAccess) -> None:
    if not access.writing:
        raise HTTPException(
            403, "This request may only read. Send the full key in the header `Authorization: Bearer KEY`."
        )
    _editable(service.index.searcher)
    if not service.settings.writable:
        raise HTTPException(403, "This server does not change its index. Start it as writable, with a key.")


router = api_router()
router.dependencies.append(Depends(_check_may_write))


@router.put("/image", response_model_exclude_none=True, openapi_extra=openapi_body(AddForm))
async def add(service: AppService, access: RequestAccess, params: ById, request: Request) -> ImageDetails:
    """Add a photo to the index under this id, in place of any image that has it."""
    async with reading_form(request, AddForm) as form:
        searcher = await _edit(service, [_Edit(params.id, form.photo, form.fields or {})])
    return await run_in_threadpool(IndexView(searcher, access).image, params.id)


@router.patch("/image", response_model_exclude_none=True, openapi_extra=openapi_body(UpdateForm, UpdateBody))
async def update(service: AppService, access: RequestAccess, params: ById, request: Request) -> ImageDetails:
    """Change some of an image's fields, and keep the others. A value of null removes its field."""
    if is_json(request):
        fields = (await read_json(request, UpdateBody)).fields
    else:
        async with reading_form(request, UpdateForm) as form:
            fields = form.fields
    searcher = await _edit(service, [_Edit(params.id, None, fields)])
    return await run_in_threadpool(IndexView(searcher, access).image, params.id)


@router.post("/images", openapi_extra=openapi_body(EditsForm, EditsBody))
async def add_or_update_many(service: AppService, _: Annotated[StrictModel, Query()], request: Request) -> EditCounts:
    """Add the images that have a photo, as PUT does, and update the others, as PATCH does. All change, or none."""
    if is_json(request):
        edits = _with_photos((await read_json(request, EditsBody)).images, [])
        await _edit(service, edits)
    else:
        async with reading_form(request, EditsForm) as form:
            edits = _with_photos(form.images, form.photo)
            await _edit(service, edits)
    added = sum(edit.photo is not None for edit in edits)
    return EditCounts(added=added, updated=len(edits) - added)


@router.delete("/image", status_code=204)
async def delete(service: AppService, params: ById) -> None:
    """Take an image out of the index. A file in the photo folder stays where it is."""
    await service.write(lambda searcher, patience: delete_images(_editable(searcher), [params.id], patience))


def _with_photos(images: Sequence[ImageEdit], uploads: Sequence[UploadFile]) -> list[_Edit]:
    """Give each image the upload whose file name it states."""
    upload_by_name: dict[str | None, UploadFile] = {}
    for upload in uploads:
        if upload.filename in upload_by_name:
            raise HTTPException(422, f"Two photos have the file name {upload.filename!r}. Give each its own.")
        upload_by_name[upload.filename] = upload
    wanted = {image.photo for image in images if image.photo is not None}
    if absent := sorted(map(repr, wanted - upload_by_name.keys())):
        raise HTTPException(422, f"No photo has the file name {abridge(absent)}. Send each as the form field `photo`.")
    if unused := sorted(map(repr, upload_by_name.keys() - wanted)):
        raise HTTPException(422, f"No image has {abridge(unused)} as its `photo`. Name each, or leave it out.")
    return [_Edit(image.id, upload_by_name[image.photo] if image.photo else None, image.fields) for image in images]


async def _edit(service: Service, edits: Sequence[_Edit]) -> Searcher:
    """Make the edits in one change. Returns a searcher that sees it."""
    for edit in edits:
        if edit.photo is None and not edit.fields:
            raise HTTPException(422, f"There is nothing to change in {edit.id!r}. Give at least one field.")

    def read_photo(searcher: Searcher, edit: _Edit) -> bytes | None:
        if edit.photo is None:
            return None
        try:
            service.decode_upload(searcher, edit.photo)  # only to enforce the limits on uploads
        except HTTPException as error:
            detail = f"Nothing was changed, because of {edit.id!r}. {error.detail}"
            raise HTTPException(error.status_code, detail) from None
        edit.photo.file.seek(0)
        return edit.photo.file.read()

    def apply(searcher: Searcher, patience_seconds: float) -> None:
        photos = [read_photo(searcher, edit) for edit in edits]
        ids, fields = [edit.id for edit in edits], [edit.fields for edit in edits]
        edit_images(_editable(searcher), photos, ids, fields, patience_seconds)

    return await service.write(apply)
