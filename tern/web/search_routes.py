"""The routes that search and encode. Ids travel in the query string, where slashes and dots mean nothing."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np
from fastapi import HTTPException, Query, Request
from PIL import Image

from tern.errors import TernError
from tern.evaluation.relevance import ParserUnavailable
from tern.index import queries, search
from tern.web import schema
from tern.web.bodies import described, is_json, read_json, reading_form
from tern.web.image_routes import file_of
from tern.web.problems import logged_as
from tern.web.schema import MAX_DEPTH, PhotoSearch, Results, SimilarSearch, TextSearch
from tern.web.service import Searcher, Service, Shared, api_router

router = api_router()


@router.get("/search", response_model_exclude_none=True)
async def search_by_text(service: Shared, searcher: Searcher, asked: Annotated[TextSearch, Query()]) -> Results:
    """The images that best match a sentence."""
    return await _search(service, searcher, asked)


@router.post("/search", response_model_exclude_none=True, openapi_extra=described(schema.PhotoForm, schema.VectorBody))
async def search_by_photo(
    service: Shared, searcher: Searcher, asked: Annotated[PhotoSearch, Query()], request: Request
) -> Results:
    """The images, or the captions, that best match an uploaded photo or a vector. The photo is not kept."""
    if is_json(request):
        body = await read_json(request, schema.VectorBody)
        return await _search(service, searcher, asked, vector=np.array(body.vector))
    async with reading_form(request, schema.PhotoForm) as form:
        return await _search(service, searcher, asked, partial(service.photo_for, searcher, form.photo))


@router.get("/similar", response_model_exclude_none=True)
async def similar(service: Shared, searcher: Searcher, asked: Annotated[SimilarSearch, Query()]) -> Results:
    """The other images, or the captions, that best match an indexed image."""
    return await _search(service, searcher, asked, like=asked.id)


@router.post("/encode", openapi_extra=described(schema.EncodeForm, schema.EncodeBody))
async def encode(
    service: Shared, searcher: Searcher, _: Annotated[schema.Asked, Query()], request: Request
) -> schema.Vectors:
    """The vectors of texts and photos, by which the index shortlists."""

    def vectors(*asked: queries.Query) -> list[list[float]]:
        return searcher.encode(asked).vectors.tolist() if asked else []

    def encode_all(texts: list[str], uploads: list[Any]) -> schema.Vectors:
        if not texts and not uploads:
            raise TernError("There is nothing to encode. Give at least one text or photo.")
        photos = (queries.Query(photo=service.photo_for(searcher, upload)) for upload in uploads)
        return schema.Vectors(
            texts=vectors(*(queries.Query(text=text) for text in texts)),
            photos=[vectors(photo)[0] for photo in photos],  # one at a time, since a decoded photo is large
            model=searcher.identity["sha256"],
        )

    if is_json(request):
        return await service.slowly(partial(encode_all, (await read_json(request, schema.EncodeBody)).texts, []))
    async with reading_form(request, schema.EncodeForm) as form:
        return await service.slowly(partial(encode_all, form.text, form.photo))


async def _search(
    service: Service,
    searcher: search.Searcher,
    asked: TextSearch | PhotoSearch,
    photo: Callable[[], Image.Image] | None = None,
    **parts: Any,
) -> Results:
    request, query = _request(searcher, asked), partial(queries.Query, text=asked.q, without=tuple(asked.not_), **parts)

    def search_alone() -> list[search.Hit]:
        with logged_as(503, "The parser that reranks by a text cannot be run.", ParserUnavailable):
            return searcher.search([query(photo=photo() if photo else None)], request)[0]

    if photo or asked.rerank:
        hits = await service.slowly(search_alone)
    else:
        hits = await asyncio.wrap_future(service.batcher.submit(searcher, query(), request))
    return Results(hits=[schema.Hit.model_validate(vars(hit) | {"file": file_of(searcher, hit)}) for hit in hits])


def _request(searcher: search.Searcher, asked: TextSearch | PhotoSearch) -> queries.Request:
    captions, words = isinstance(asked, PhotoSearch) and asked.captions, isinstance(asked, TextSearch) and asked.words
    if asked.offset + asked.k > MAX_DEPTH:
        raise HTTPException(422, f"`offset` and `k` may add up to {MAX_DEPTH:,} at most. Narrow the search instead.")
    if words and not searcher.matches_words:
        raise TernError("Only a TERAN index with boxes matches words to regions. Leave out `words`.")
    shared = asked.model_dump(include={"k", "offset", "min_score", "where", "group_by", "rerank"})
    return queries.Request(captions=captions, words=words, **shared)
