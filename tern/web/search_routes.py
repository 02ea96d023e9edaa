"""The HTTP routes that search and encode. Ids go in the query string, where slashes and dots are not special."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Annotated

import numpy as np
from fastapi import HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool
from PIL import Image
from starlette.datastructures import UploadFile

from tern.errors import TernError
from tern.index import queries
from tern.language.spacy_model import ParserUnavailable
from tern.rerank.reranking import load_reranker
from tern.runtime.config_groups import config_files
from tern.web import schema
from tern.web.bodies import is_json, openapi_body, read_json, reading_form
from tern.web.errors import logged_as
from tern.web.schema import MAX_DEPTH, PhotoSearchParameters, Results, SimilarSearchParameters, TextSearchParameters
from tern.web.service import AppService, NewestView, Service, api_router
from tern.web.views import IndexView

router = api_router()


@router.get("/search", response_model_exclude_none=True)
async def search_by_text(
    service: AppService, view: NewestView, params: Annotated[TextSearchParameters, Query()]
) -> Results:
    """The images that best match a sentence."""
    return await _search(service, view, params)


@router.post(
    "/search", response_model_exclude_none=True, openapi_extra=openapi_body(schema.PhotoForm, schema.VectorBody)
)
async def search_by_photo(
    service: AppService, view: NewestView, params: Annotated[PhotoSearchParameters, Query()], request: Request
) -> Results:
    """The images, or the captions, that best match an uploaded photo or a vector. The photo is not kept."""
    if is_json(request):
        body = await read_json(request, schema.VectorBody)
        return await _search(service, view, params, vector=np.array(body.vector))
    async with reading_form(request, schema.PhotoForm) as form:
        return await _search(service, view, params, partial(service.decode_upload, view.searcher, form.photo))


@router.get("/similar", response_model_exclude_none=True)
async def similar(
    service: AppService, view: NewestView, params: Annotated[SimilarSearchParameters, Query()]
) -> Results:
    """The other images, or the captions, that best match an indexed image."""
    return await _search(service, view, params, like=await run_in_threadpool(view.resolve, params.id))


@router.post("/encode", openapi_extra=openapi_body(schema.EncodeForm, schema.EncodeBody))
async def encode(
    service: AppService, view: NewestView, _: Annotated[schema.StrictModel, Query()], request: Request
) -> schema.Vectors:
    """The vectors of texts and photos, by which the index shortlists."""
    searcher = view.searcher

    def vectors(batch: list[queries.Query]) -> list[list[float]]:
        return searcher.encode(batch).vectors.tolist() if batch else []

    def encode_all(texts: list[str], uploads: list[UploadFile]) -> schema.Vectors:
        if not texts and not uploads:
            raise TernError("There is nothing to encode. Give at least one text or photo.")
        text_vectors = vectors([queries.Query(text=text) for text in texts])
        photo_vectors = []
        for upload in uploads:  # one at a time, since a decoded photo is large
            photo_vectors += vectors([queries.Query(photo=service.decode_upload(searcher, upload))])
        return schema.Vectors(texts=text_vectors, photos=photo_vectors, model=searcher.snapshot.manifest.model.sha256)

    if is_json(request):
        body = await read_json(request, schema.EncodeBody)
        return await service.run_slow(partial(encode_all, body.texts, []))
    async with reading_form(request, schema.EncodeForm) as form:
        return await service.run_slow(partial(encode_all, form.text, form.photo))


async def _search(
    service: Service,
    view: IndexView,
    params: TextSearchParameters | PhotoSearchParameters,
    decode_photo: Callable[[], Image.Image] | None = None,
    *,
    like: str | None = None,
    vector: np.ndarray | None = None,
) -> Results:
    """A plain search joins a batch. One that decodes a photo or reranks would delay the batch, so it runs alone."""
    searcher = view.searcher
    options = _search_options(view, params)

    def make_query() -> queries.Query:
        photo = decode_photo() if decode_photo else None
        return queries.Query(text=params.q, photo=photo, like=like, vector=vector, without=tuple(params.not_))

    def search_alone() -> list[queries.Hit]:
        with logged_as(503, "The parser that reranks by a text cannot be run.", ParserUnavailable):
            return searcher.search([make_query()], options)[0]

    if decode_photo or params.rerank:
        hits = await service.run_slow(search_alone)
    else:
        hits = await asyncio.wrap_future(service.batcher.submit(searcher, make_query(), options))
    return Results(hits=[view.hit(hit) for hit in hits])


def _search_options(view: IndexView, params: TextSearchParameters | PhotoSearchParameters) -> queries.SearchOptions:
    if params.offset + params.k > MAX_DEPTH:
        raise HTTPException(422, f"`offset` and `k` may add up to {MAX_DEPTH:,} at most. Narrow the search instead.")
    if params.rerank is not None:
        _check_is_offered(params.rerank)
    words = isinstance(params, TextSearchParameters) and params.words
    if words and not view.snapshot.matches_words:
        raise TernError("Only a TERAN index with boxes matches words to regions. Leave out `words`.")
    if params.match == "words" and not view.text_fields and not view.access.is_full:
        raise TernError("No text field is public. Leave out `match`, or send the full key.")
    captions = isinstance(params, PhotoSearchParameters) and params.captions
    if captions and not view.sees_captions:  # even their scores would confirm a guess
        raise TernError("No captions are public. Leave out `captions`, or send the full key.")
    view.check_fields(params.where, params.group_by)
    return queries.SearchOptions(
        k=params.k,
        offset=params.offset,
        min_score=params.min_score,
        where=params.where,
        group_by=params.group_by,
        match=params.match,
        text_fields=view.text_fields,
        captions=captions,
        words=words,
        rerank=params.rerank,
    )


def _check_is_offered(reranker: str) -> None:
    """A reranker that scores every image is not offered, since one request could then occupy the server."""
    configured = config_files("rerank")
    if reranker not in configured or load_reranker(reranker).ranks_alone:
        offered = [repr(name) for name in sorted(configured) if not load_reranker(name).ranks_alone]
        raise HTTPException(422, f"`rerank` must be {' or '.join(offered)}.")
