"""`tern serve` under eight concurrent clients, beside one client: errors, changed answers, throughput and latency.

Usage: python benchmarks/serving.py INDEX

It starts its own server on a loopback port. Each client sends its next request as soon as it has an answer, and
every answer is compared, byte for byte, with the one that a lone client got. The clients share the server's cores.
"""

import argparse
import random
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
from measure import print_table

from tern.index.sentences import stock_sentences

TEXTS, SIMILAR, THUMBNAILS, UPLOADS = 40, 18, 40, 2  # of a hundred requests
K, THUMBNAIL_SIDE = 40, 512  # as the page asks


class Call(NamedTuple):
    kind: str
    request: httpx.Request
    expected: bytes


class Outcome(NamedTuple):
    kind: str
    seconds: float
    failed: bool
    differs: bool


@contextmanager
def serving(index: Path) -> Iterator[str]:
    """Yield the URL of a new server, whose log goes to standard error."""
    command = [sys.executable, "-m", "tern", "serve", str(index), "--port", "0"]
    server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    assert server.stderr is not None
    try:
        for line in server.stderr:
            sys.stderr.write(line)
            if url := re.search(r"http://127\.0\.0\.1:\d+", line):
                threading.Thread(target=sys.stderr.writelines, args=(server.stderr,), daemon=True).start()
                yield url[0]
                return
        sys.exit("tern serve failed")
    finally:
        server.kill()
        server.wait()


def connect(url: str) -> httpx.Client:
    return httpx.Client(base_url=f"{url}/api", timeout=60, trust_env=False)


def record_calls(client: httpx.Client) -> list[Call]:
    """The mix of requests that this index can answer, each with a lone client's answer. It also warms the server."""
    calls = []

    def call(kind: str, route: str, photo: bytes | None = None, **parameters: str | int) -> httpx.Response:
        method, files = ("POST", {"photo": photo}) if photo else ("GET", None)
        request = client.build_request(method, route, params=parameters, files=files)
        request.read()  # so that threads can send it again
        response = client.send(request).raise_for_status()
        calls.append(Call(kind, request, response.content))
        return response

    info = client.get("info").raise_for_status().json()
    answers = [call("text", "search", q=text, k=K, words=info["matches_words"]) for text in stock_sentences(TEXTS)]
    ids = [answer.json()["hits"][0]["id"] for answer in answers]
    for image_id in ids[:SIMILAR]:
        call("more like this", "similar", id=image_id, k=K)
    if info["has_photos"]:
        thumbnails = [call("thumbnail", "photo", id=image_id, size=THUMBNAIL_SIDE) for image_id in ids[:THUMBNAILS]]
        for thumbnail in thumbnails[:UPLOADS] if info["reads_photos"] else []:
            call("upload", "search", thumbnail.content, k=K)
    return calls


def run_client(url: str, calls: list[Call], seed: int, deadline: float) -> list[Outcome]:
    outcomes, order = [], cycle(random.Random(seed).sample(calls, len(calls)))
    with connect(url) as client:
        while (start := time.perf_counter()) < deadline:
            kind, request, expected = next(order)
            try:
                failed, differs = False, client.send(request).raise_for_status().content != expected
            except httpx.HTTPError as error:
                print(f"{kind}: {error!r}", file=sys.stderr)
                failed, differs = True, False
            outcomes.append(Outcome(kind, time.perf_counter() - start, failed, differs))
    return outcomes


def run_clients(url: str, calls: list[Call], clients: int, seconds: float) -> tuple[list[Outcome], float]:
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        each = list(pool.map(lambda seed: run_client(url, calls, seed, start + seconds), range(clients)))
    return [outcome for own in each for outcome in own], time.perf_counter() - start


def summary(outcomes: list[Outcome], seconds: float) -> list[str]:
    _, latencies, failed, differs = zip(*outcomes, strict=True)
    counts = (f"{count:,}" for count in (len(outcomes), sum(failed), sum(differs)))
    return [*counts, f"{len(outcomes) / seconds:.1f}", *(f"{1e3 * p:,.0f}" for p in np.percentile(latencies, [50, 99]))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("index", type=Path)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=60, help="the lone client gets a third of this")
    arguments = parser.parse_args()
    rows, faults = [], 0
    with serving(arguments.index) as url, connect(url) as client:
        calls = record_calls(client)
        for clients, seconds in ((1, arguments.seconds / 3), (arguments.clients, arguments.seconds)):
            outcomes, elapsed = run_clients(url, calls, clients, seconds)
            faults += sum(outcome.failed or outcome.differs for outcome in outcomes)
            for kind in ("all", *dict.fromkeys(call.kind for call in calls)):
                if own := [outcome for outcome in outcomes if kind in ("all", outcome.kind)]:
                    rows.append([str(clients), kind, *summary(own, elapsed)])
    print_table(["clients", "request", "sent", "errors", "different answers", "a second", "p50 ms", "p99 ms"], rows)
    if faults:
        sys.exit(f"{faults:,} requests failed or got another answer than a lone client's")


if __name__ == "__main__":
    main()
