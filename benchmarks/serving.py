"""`tern serve` with eight clients beside one, and a lone client's searches beside a page of thumbnails that loads.

Usage: python benchmarks/serving.py FOLDER [--model siglip2]

FOLDER is an index. Otherwise 40 made-up JPEGs of 12 MP are written and indexed there, or reused from an earlier run.
The server listens on loopback and shares its cores with the clients, each of which sends its next query as soon as it
has an answer. Only the row that says so asks for a query twice. It fails if a request does, or if an answer under load
differs from a lone client's.
"""

import argparse
import io
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
from measure import print_table, run_tern
from PIL import Image

from tern.index.sentences import stock_sentences

K, THUMBNAIL_SIDE, CONNECTIONS = 40, 512, 6  # as the page and a browser ask
PHOTO_SIZE = (4000, 3000)
SENTENCES, NUMBERS = stock_sentences(1000), count()


class Answer(NamedTuple):
    text: str
    scores: list[float]
    seconds: float


class Spell(NamedTuple):
    answers: list[Answer]
    seconds: float


def made_up_index(folder: Path, model: str) -> Path:
    """Each photo is smooth colour under grain, which makes its file as large as a camera's, about 4 MB."""
    photos, index = folder / "photos", folder / f"index-{Path(model).name}"
    photos.mkdir(parents=True, exist_ok=True)
    for number in range(K):
        file = photos / f"{number:02}.jpg"
        if not file.exists():
            random = np.random.default_rng(number)
            colours = Image.fromarray(random.integers(0, 236, (6, 8, 3), np.uint8)).resize(PHOTO_SIZE)
            grain = random.integers(0, 20, (*PHOTO_SIZE[::-1], 1), np.uint8)
            jpeg = io.BytesIO()
            Image.fromarray(np.asarray(colours).clip(max=235) + grain).save(jpeg, "JPEG", quality=90)
            file.write_bytes(jpeg.getvalue())
    done = index.with_name(f"{index.name}.done")
    if not done.exists():
        run_tern("index", photos, "--model", model, "--out", index)
        done.touch()
    return index


@contextmanager
def serving(index: Path) -> Iterator[httpx.Client]:
    """Yield a client of a new server, once that is warm. The access log is written, and thrown away."""
    command = [sys.executable, "-m", "tern", "serve", str(index), "--port", "0"]
    environment = {name: value for name, value in os.environ.items() if name not in ("TERN_API_KEY", "TERN_READ_KEY")}
    server = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    assert server.stderr is not None
    try:
        line = server.stderr.readline()
        url = re.search(r"http://127\.0\.0\.1:\d+", line)
        if not url:
            sys.exit(line + "tern serve did not start")
        threading.Thread(target=sys.stderr.writelines, args=(server.stderr,), daemon=True).start()
        with httpx.Client(base_url=url[0], timeout=120, trust_env=False) as client:
            while "still loading" in (health := client.get("health")).text:
                time.sleep(0.2)
            health.raise_for_status()
            yield client
    finally:
        server.kill()
        server.wait()


def hits(client: httpx.Client, text: str) -> list[dict]:
    return client.get("api/search", params={"q": text, "k": K}).raise_for_status().json()["hits"]


def ask(client: httpx.Client, text: str) -> Answer:
    start = time.perf_counter()
    scores = [hit["score"] for hit in hits(client, text)]
    return Answer(text, scores, time.perf_counter() - start)


def repeat(client: httpx.Client, spell: Spell) -> Spell:
    answers = [ask(client, earlier.text) for earlier in spell.answers]
    return Spell(answers, sum(each.seconds for each in answers))


def search(client: httpx.Client, clients: int, goes_on: Callable[[], bool]) -> Spell:
    def keep_asking(_: int) -> list[Answer]:
        answers: list[Answer] = []
        while not answers or goes_on():
            lap, place = divmod(next(NUMBERS), len(SENTENCES))
            answers.append(ask(client, f"{SENTENCES[place]} {lap or ''}".strip()))
        return answers

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = [answer for each_client in pool.map(keep_asking, range(clients)) for answer in each_client]
    return Spell(answers, time.perf_counter() - start)


def search_for(client: httpx.Client, clients: int, seconds: float) -> Spell:
    deadline = time.perf_counter() + seconds
    return search(client, clients, lambda: time.perf_counter() < deadline)


def load_page(client: httpx.Client, ids: list[str], side: int) -> float:
    """The seconds until all thumbnails are there."""
    start = time.perf_counter()
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        for response in pool.map(lambda photo_id: client.get("api/photo", params={"id": photo_id, "size": side}), ids):
            response.raise_for_status()
    return time.perf_counter() - start


def figures(spells: list[Spell]) -> np.ndarray:
    """Searches, searches a second, and the median and 95th percentile of their milliseconds."""
    took = [1e3 * answer.seconds for spell in spells for answer in spell.answers]
    return np.array([len(took), len(took) / sum(spell.seconds for spell in spells), *np.percentile(took, [50, 95])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="siglip2", help="for the made-up photos")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3, help="the loads take turns, so that a slow spell hits all")
    parser.add_argument("--seconds", type=float, default=5, help="of each number of clients in a round")
    arguments = parser.parse_args()
    folder, seconds = arguments.folder, arguments.seconds
    index = folder if (folder / "index.json").exists() else made_up_index(folder, arguments.model)
    alone, repeated, together, beside = [], [], [], []
    with serving(index) as client, ThreadPoolExecutor(1) as browser:
        has_photos, ids = client.get("api/info").json()["has_photos"], [hit["id"] for hit in hits(client, "a photo")]
        for lap in range(arguments.rounds):
            alone.append(search_for(client, 1, seconds))
            repeated.append(repeat(client, alone[-1]))
            together.append(search_for(client, arguments.clients, seconds))
            if has_photos:
                page = browser.submit(load_page, client, ids, THUMBNAIL_SIDE + lap)  # a size that is not cached
                beside.append(search(client, 1, lambda page=page: not page.done()))
                page.result()
        pages = [load_page(client, ids, THUMBNAIL_SIDE - 1) for _ in range(2)] if has_photos else []
    with serving(index) as client:  # a new server, which has not cached these texts
        for spell in together:
            for text, scores, _ in spell.answers[1 :: max(1, len(spell.answers) // 3)]:
                if not np.allclose(scores, ask(client, text).scores, atol=1e-4):
                    sys.exit(f"Under load, {text!r} got another answer than alone")

    rows, base = [], figures(alone)
    loads = {
        "1 client": alone,
        "1 client, repeating its queries": repeated,
        f"{arguments.clients} clients": together,
        "1 client, while thumbnails load": beside,
    }
    for name, spells in loads.items():
        if spells:
            measured = figures(spells)
            cells = (
                f"{measured[n]:,.{digits}f} ({measured[n] / base[n]:.2f}x)" for n, digits in ((1, 1), (2, 0), (3, 0))
            )
            rows.append([name, f"{measured[0]:,.0f}", *cells])
    print_table(["load", "searches", "a second", "p50 ms", "p95 ms"], rows)
    if pages:
        busy = np.median([spell.seconds for spell in beside])
        print(
            f"{len(ids)} thumbnails take {pages[0]:.1f} s, {busy:.1f} s beside searches, and {pages[1]:.2f} s cached."
        )


if __name__ == "__main__":
    main()
