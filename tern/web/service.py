"""The state behind all routes: the index, the settings, and a pool of threads for each kind of work."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Annotated, TypeVar

from fastapi import APIRouter, Depends, HTTPException, Request
from PIL import Image
from starlette.datastructures import UploadFile

from tern.errors import TernError
from tern.index.format import WRITE_PATIENCE_SECONDS
from tern.index.search import Searcher
from tern.io.locks import LockTimeout
from tern.web.access import Access, AccessPolicy
from tern.web.batching import Batcher
from tern.web.errors import KEY_REFUSAL
from tern.web.live import LiveIndex
from tern.web.photos import Thumbnails, read_upload
from tern.web.schema import Problem
from tern.web.settings import ServerSettings
from tern.web.views import IndexView

log = logging.getLogger(__name__)

T = TypeVar("T")

NO_PHOTO_MODEL = "The model that reads photos cannot be run. The server's log has the cause."
_BUSY = (
    503,
    "Other writers have had the index for a minute, so nothing was changed. Try again.",
    {"Retry-After": "10"},
)


class Service:
    """The routes' shared state. Its threads start on first use and end with it, so it needs no ASGI lifespan."""

    def __init__(self, index: LiveIndex, settings: ServerSettings) -> None:
        self.index = index
        self.settings = settings
        self.policy = AccessPolicy(settings)
        self.batcher = Batcher()
        self.thumbnails = Thumbnails()
        self._slow = ThreadPoolExecutor(2, "slow")  # each thread may hold a decoded photo, so two bound the memory
        self._writer = ThreadPoolExecutor(1, "writer")  # it may wait long for `tern index` to finish
        self._warming: Future[bool] | None = None

    def start_warming(self) -> None:
        """Start warming up the image tower in the background, or retry if the last attempt failed."""
        if not self.index.is_warm and (self._warming is None or self._warming.done()):
            self._warming = self._slow.submit(self.index.warm_photos, self.index.searcher)

    async def run_slow(self, work: Callable[[], T]) -> T:
        """Run `work` on a separate pool. Uploads, reranking and bulk encoding would delay a batch of plain queries."""
        return await asyncio.wrap_future(self._slow.submit(work))

    async def write(self, work: Callable[[Searcher, float], object]) -> Searcher:
        """Change the index. The searcher that is returned sees the change, as does every request after this one.

        `work` also gets the seconds that it may wait for another writer. Its time in the queue here counts as waiting.
        """
        deadline = time.monotonic() + WRITE_PATIENCE_SECONDS

        def write_and_follow() -> Searcher:
            work(self.index.newest(wait=True), max(deadline - time.monotonic(), 0))
            return self.index.newest(wait=True)

        queued = self._writer.submit(write_and_follow)
        outcome = asyncio.wrap_future(queued)
        await asyncio.wait([outcome], timeout=WRITE_PATIENCE_SECONDS)
        if queued.cancel():  # which fails once the change has begun
            raise HTTPException(*_BUSY)
        try:
            return await outcome
        except LockTimeout as error:
            log.warning("%s", error)
            raise HTTPException(*_BUSY) from error

    def decode_upload(self, searcher: Searcher, upload: UploadFile) -> Image.Image:
        """Decode an upload, and check that the model can read photos."""
        if not searcher.model.reads_photos:
            raise TernError("This index's model was trained on ready features, so it cannot read photos. Give a text.")
        photo = read_upload(upload.file)
        if not self.index.warm_photos(searcher):
            raise HTTPException(503, NO_PHOTO_MODEL)
        return photo


def api_router() -> APIRouter:
    return APIRouter(
        prefix="/api",
        responses={
            "4XX": {"model": Problem, "description": "The request is refused."},
            "5XX": {"model": Problem, "description": "The index or its model cannot be used."},
        },
        generate_unique_id_function=lambda route: route.name,
    )


async def _service(request: Request) -> Service:
    return request.app.state.service


async def _access(request: Request) -> Access:
    access = request.app.state.service.policy.access_of(request)
    if access is None:
        raise HTTPException(*KEY_REFUSAL)
    return access


def _newest_view(request: Request, access: Annotated[Access, Depends(_access)]) -> IndexView:
    return IndexView(request.app.state.service.index.newest(), access)


# FastAPI dependencies, which routes declare as the types of their arguments.
AppService = Annotated[Service, Depends(_service)]
RequestAccess = Annotated[Access, Depends(_access)]
NewestView = Annotated[IndexView, Depends(_newest_view)]
