"""The HTTP API. Ids travel in the query string, where slashes and dots mean nothing."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response, UploadFile

from tern.errors import TernError
from tern.evaluation.relevance import ParserUnavailable
from tern.index import search
from tern.io.packed import holder
from tern.web.photos import as_jpeg, read_upload
from tern.web.schema import Hit, Info, PhotoRequest, PhotoSearch, Problem, Results, SimilarSearch, TextSearch, WordMatch

log = logging.getLogger(__name__)

router = APIRouter(
    prefix="/api",
    responses={
        "4XX": {"model": Problem, "description": "The request is refused."},
        "5XX": {"model": Problem, "description": "The index or its model cannot be read."},
    },
    generate_unique_id_function=lambda route: route.name,
)


def _newest_searcher(request: Request) -> search.Searcher:
    state = request.app.state
    with state.refreshing, _logged_as(503, "The index cannot be read."):
        state.searcher = state.searcher.refreshed()
        return state.searcher


Searcher = Annotated[search.Searcher, Depends(_newest_searcher)]


@router.get("/info")
def info(searcher: Searcher) -> Info:
    """What the index holds and can do, and the limits on requests."""
    return Info(
        images=len(searcher),
        captions=len(searcher.galleries.get("captions", ())),
        has_photos=searcher.photo_folder is not None,
        reads_photos=searcher.model.reads_photos,
        matches_words=searcher.matches_words,
        has_graphs=searcher.galleries["images"].graphs is not None,
    )


@router.get("/search", response_model_exclude_none=True)
def search_by_text(searcher: Searcher, asked: Annotated[TextSearch, Query()]) -> Results:
    """The images that best match a sentence."""
    if asked.words and not info(searcher).matches_words:
        raise TernError("Only a TERAN index with boxes matches words to regions. Leave out `words`.")
    request = _request(searcher, asked)
    with _logged_as(503, "The parser that reranks by a text cannot be run.", ParserUnavailable):
        (hits,) = searcher.search([asked.q], request)
    results = _results(hits)
    if asked.words:
        for hit, matches in zip(results.hits, searcher.word_matches(asked.q, [hit.id for hit in hits]), strict=True):
            hit.words = [WordMatch.model_validate(match) for match in matches]
    return results


@router.post("/search", response_model_exclude_none=True)
def search_by_photo(searcher: Searcher, asked: Annotated[PhotoSearch, Query()], photo: UploadFile) -> Results:
    """The images, or the captions, that best match an uploaded photo. The photo is not kept."""
    request = _request(searcher, asked)
    if not info(searcher).reads_photos:
        raise TernError("This index's model was trained on ready features, so it cannot read photos. Search by text.")
    query = read_upload(photo.file)
    with _logged_as(503, "The model that reads photos cannot be run."):
        (hits,) = searcher.search([query], request)
    return _results(hits)


@router.get("/similar", response_model_exclude_none=True)
def similar(searcher: Searcher, asked: Annotated[SimilarSearch, Query()]) -> Results:
    """The other images, or the captions, that best match an indexed image."""
    return _results(searcher.similar(asked.id, _request(searcher, asked)))


@router.get("/photo", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
def photo(searcher: Searcher, asked: Annotated[PhotoRequest, Query()], request: Request) -> Response:
    """An indexed image's photo, upright and scaled down."""
    if (path := searcher.photo(asked.id)) is None:
        raise search.NotIndexed(f"There is no photo of {asked.id!r} in the index.")
    with _logged_as(404, f"The photo of {asked.id!r} was removed or damaged after it was indexed."):
        status = holder(path).stat()
        version = f'"{status.st_size:x}-{status.st_mtime_ns:x}"'
        if request.headers.get("if-none-match") == version:
            return Response(status_code=304, headers={"ETag": version})
        return Response(as_jpeg(path, asked.size), media_type="image/jpeg", headers={"ETag": version})


def _results(hits: Sequence[search.Hit]) -> Results:
    return Results(hits=[Hit.model_validate(hit, from_attributes=True) for hit in hits])


def _request(searcher: search.Searcher, asked: TextSearch | PhotoSearch) -> search.Request:
    """What the index cannot do is refused here, since the searcher's own messages name its folder."""
    captions = isinstance(asked, PhotoSearch) and asked.captions
    if captions and not info(searcher).captions:
        raise TernError("This index holds no captions. Index a store to search them.")
    if asked.rerank and not info(searcher).has_graphs:
        raise TernError("This index holds no graphs. Index with --graphs to rerank by them.")
    return search.Request(k=asked.k, captions=captions, rerank=asked.rerank)


@contextmanager
def _logged_as(status: int, summary: str, kind: type[TernError] = TernError) -> Iterator[None]:
    """For failures whose messages name the server's files: those go to the log, and the client gets `summary`."""
    try:
        yield
    except (kind, OSError) as error:
        log.warning("%s", error)
        raise HTTPException(status, f"{summary} The server's log has the cause.") from error
