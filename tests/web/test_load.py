"""The server while other things go on: other clients, updates, and the loading of its models."""

import io
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from PIL import Image

from tern import Index, TernError, create_app
from tern.backbones import stored
from tern.web import photos as web_photos
from tern.web.batching import Batcher
from tests.web.calls import eventually, get, hits, ids, refusal, upload


@pytest.mark.slow
def test_eight_clients_get_the_answers_of_one(index, serve, photos):
    # New servers, so that the clients also race to load the extractor, and the lone one gets nothing from their cache.
    crowded, quiet = serve(index), serve(index)

    def answers(client, number):
        name = f"{number + 3:04}.jpg"
        responses = (
            upload(client, (photos / name).read_bytes(), k=44),
            get(client, "search", q=f"red boat {'x ' * number}", words=True, k=44),
            get(client, "similar", id=name, k=44),
        )
        scores = [{hit["id"]: hit["score"] for hit in hits(response)} for response in responses]
        return scores, get(client, "photo", id=name).raise_for_status().content

    with ThreadPoolExecutor(8) as clients:
        together = list(clients.map(answers, [crowded] * 12, range(12)))
    for number, (scores, photo) in enumerate(together):
        assert answers(quiet, number) == ([pytest.approx(score, abs=1e-4) for score in scores], photo)


def test_waiting_queries_share_a_batch_and_fail_alone():
    batches, started, go = [], threading.Event(), threading.Event()

    def search_each(asked):
        batches.append(queries := [query for query, _ in asked])
        started.set()
        go.wait()
        return [TernError("No.") if query == "bad" else [12 // query] for query in queries]

    batcher, old, new = Batcher(), SimpleNamespace(search_each=search_each), SimpleNamespace(search_each=search_each)
    answers = [batcher.submit(old, 1, None)]
    started.wait()
    answers += [batcher.submit(*asked, None) for asked in ((old, 2), (old, "bad"), (old, 3), (new, 0), (new, 4))]
    batcher.submit(new, 6, None).cancel()
    go.set()
    outcomes = [type(answer.exception()) if answer.exception() else answer.result() for answer in answers]
    assert outcomes == [[12], [6], TernError, [4], ZeroDivisionError, [3]]
    assert batches == [[1], [2, "bad", 3], [0, 4], [0], [4]]


def test_thumbnails_are_made_once_and_hold_up_no_search(small_index, serve, tmp_path, monkeypatch):
    client, loaded, go, load = serve(small_index), [], threading.Event(), web_photos.load_photo

    def load_slowly(path, side):
        loaded.append(side)
        go.wait()
        return load(path, side)

    first = get(client, "photo", id="0003.jpg", size=64).content
    monkeypatch.setattr(web_photos, "load_photo", load_slowly)
    with ThreadPoolExecutor(48) as browsers:
        try:
            waiting = [browsers.submit(get, client, "photo", id="0004.jpg", size=16 + n) for n in range(48)]
            eventually(lambda: loaded)
            assert len(hits(get(client, "search", q="boat"))) == 3
            assert get(client, "photo", id="0003.jpg", size=64).content == first
        finally:
            go.set()
    assert ({answer.result().status_code for answer in waiting}, sorted(loaded)) == ({200}, list(range(16, 64)))
    Image.new("RGB", (64, 32)).save(tmp_path / "photos/0003.jpg")
    assert Image.open(io.BytesIO(get(client, "photo", id="0003.jpg", size=64).content)).size == (64, 32)


def test_the_least_used_thumbnail_makes_room(photos):
    size = len(web_photos.Thumbnails().make(photos / "0003.jpg", "a", 32).result())
    thumbnails = web_photos.Thumbnails(max_bytes=2 * size)
    for version in "abac":
        thumbnails.make(photos / "0003.jpg", version, 32).result()
    assert [thumbnails.cached(version, 32) is not None for version in "abc"] == [True, False, True]


@pytest.mark.parametrize("anew", [False, True])
def test_through_an_update_or_a_rebuild_each_answer_is_of_the_old_or_the_new(anew, small_index, index, serve, tmp_path):
    def build():
        if anew:
            shutil.rmtree(small_index)
        Index.build(tmp_path / "photos", small_index, model=index / "model")

    client = serve(small_index)
    old, new = {"0003.jpg", "0004.jpg", "0005.jpg"}, {"new.jpg", "0004.jpg", "0005.jpg"}
    (tmp_path / "photos/0003.jpg").rename(tmp_path / "photos/new.jpg")
    seen = [ids(get(client, "search", q="boat"))]
    with ThreadPoolExecutor(1) as writer:
        update = writer.submit(build)
        while not update.done():
            seen.append(ids(get(client, "search", q="boat", words=True)))
        update.result()
    seen.append(ids(get(client, "search", q="boat")))
    assert (seen[0], seen[-1]) == (old, new)
    assert seen == [old] * seen.count(old) + [new] * seen.count(new)
    assert get(client, "photo", id="new.jpg").status_code == 200


def test_a_removed_index_is_answered_from_until_one_of_another_model_is_there(small_index, serve, siglip, caplog):
    client = serve(small_index)
    shutil.rmtree(small_index)
    assert len(hits(get(client, "search", q="boat", words=True))) == 3
    assert len(hits(get(client, "similar", id="0003.jpg"))) == 2
    for route in ("photo", "original", "image"):
        assert get(client, route, id="0003.jpg").status_code == 200
    assert get(client, "info").json()["images"] == 3
    assert caplog.text.count(f"as it last was. {small_index} is not a tern index") == 1
    rebuilt = Index.build(small_index.with_name("photos"), small_index, model=siglip)
    scores = [hit["score"] for hit in hits(get(client, "search", q="boat"))]
    assert scores == pytest.approx([hit.score for hit in rebuilt.search("boat")])
    assert client.get("/health").status_code == 200


def test_health_waits_for_the_photo_model_and_tries_again_even_when_mounted(index, monkeypatch):
    outcomes, go, load = [TernError("It is absent.")], threading.Event(), stored.load_backbone

    def load_slowly(*arguments):
        go.wait()
        if outcomes:
            raise outcomes.pop()
        return load(*arguments)

    monkeypatch.setattr(stored, "load_backbone", load_slowly)
    site = FastAPI()
    site.mount("/photos", create_app(index, key="unknown-to-the-probe"))
    with TestClient(site) as client:
        try:
            assert "still loading" in refusal(client.get("/photos/health"), 503)
        finally:
            go.set()
        eventually(lambda: client.get("/photos/health").status_code == 200)
    assert not outcomes
