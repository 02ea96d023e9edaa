"""Answers the queries that arrive together in one pass of the model."""

from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from queue import SimpleQueue
from typing import NamedTuple

from tern.errors import TernError
from tern.index.queries import Query, Request
from tern.index.search import Hit, Searcher

_MOST_AT_ONCE = 32


class _Job(NamedTuple):
    searcher: Searcher
    query: Query
    request: Request
    answer: Future[list[Hit]]


class Batcher:
    """One thread takes all that came while it was busy. So a lone query never waits for company."""

    def __init__(self) -> None:
        self._waiting: SimpleQueue[_Job] = SimpleQueue()
        self._worker = ThreadPoolExecutor(1, "search")

    def submit(self, searcher: Searcher, query: Query, request: Request) -> Future[list[Hit]]:
        self._waiting.put(job := _Job(searcher, query, request, Future()))
        self._worker.submit(self._drain)
        return job.answer

    def _drain(self) -> None:
        jobs = [self._waiting.get() for _ in range(min(self._waiting.qsize(), _MOST_AT_ONCE))]
        wanted = [job for job in jobs if job.answer.set_running_or_notify_cancel()]
        for _, together in groupby(wanted, lambda job: id(job.searcher)):  # an update may fall within a batch
            _answer(list(together))


def _answer(jobs: list[_Job]) -> None:
    try:
        results = jobs[0].searcher.search_each([(job.query, job.request) for job in jobs])
    except Exception as error:
        if len(jobs) == 1:
            jobs[0].answer.set_exception(error)
        else:  # so that only the query at fault fails
            for job in jobs:
                _answer([job])
        return
    for job, result in zip(jobs, results, strict=True):
        if isinstance(result, TernError):
            job.answer.set_exception(result)
        else:
            job.answer.set_result(result)
