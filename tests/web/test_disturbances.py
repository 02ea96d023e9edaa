"""The server while its index is overwritten, restored, or kept by another writer."""

import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tern import Index
from tern.index import segments
from tern.io.files import sole_writer
from tern.web import service
from tests.fixtures.write import PLACEHOLDER, move
from tests.support import free_port, start
from tests.web.calls import add, eventually, get, ids, refusal, upload


def files_of(index):
    return [file for file in index.rglob("*") if file.is_file()]


@pytest.mark.slow
def test_files_copied_over_a_served_index_leave_it_answering(tmp_path):
    """In a process of its own, which SIGBUS would end. This index's model has fine-tuned weights."""
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/v2", tmp_path.resolve() / "fixtures")
    move(folder, PLACEHOLDER, folder)
    index, port, photo = folder / "shop-index", free_port(), (folder / "scenes/0000.jpg").read_bytes()
    backup = shutil.copytree(index, folder / "backup")
    Index.open(backup).delete(["uploaded"])
    server = start("-m", "tern", "serve", index, "--port", port)

    def is_ready():
        assert server.poll() is None
        try:
            return client.get("/health").is_success
        except httpx.TransportError:
            return False

    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client:
            eventually(is_ready)
            before = ids(get(client, "search", q="boat"))
            for file in files_of(index):
                os.truncate(file, 0)  # the first thing that `cp` does
            assert ids(get(client, "search", q="a red boat")) == ids(upload(client, photo)) == before
            for file in files_of(backup):
                shutil.copyfile(file, index / file.relative_to(backup))
                assert ids(get(client, "search", q="boat")) in (before, before - {"uploaded"})
            eventually(lambda: ids(get(client, "search", q="boat")) == before - {"uploaded"})
    finally:
        server.send_signal(signal.SIGTERM)
        server.communicate()


def test_an_overwritten_segment_that_is_too_large_to_copy_is_not_read(small_index, serve, monkeypatch):
    monkeypatch.setattr(segments, "_MAX_PRIVATE_BYTES", 0)
    client = serve(small_index)
    (vectors,) = small_index.glob("*/images/vectors.npy")
    whole = vectors.read_bytes()
    with vectors.open("ab") as stream:  # truncating it would end this process if the guard failed
        stream.write(b"more")
    assert "overwritten" in refusal(get(client, "search", q="boat"), 503)
    vectors.write_bytes(whole)
    eventually(lambda: get(client, "search", q="boat").is_success)


def test_queued_writes_share_one_wait(writable, small_index, photos, monkeypatch):
    monkeypatch.setattr(service, "WRITE_PATIENCE_SECONDS", 0.5)
    waits, edit = [], sole_writer

    def recording(folder, patience_seconds, creates):
        waits.append(patience_seconds)
        return edit(folder, patience_seconds, creates=creates)

    monkeypatch.setattr("tern.index.editing.sole_writer", recording)
    photo = (photos / "0006.jpg").read_bytes()
    assert add(writable, "warm", photo).is_success
    waits.clear()
    with sole_writer(small_index), ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(lambda name: add(writable, name, photo), "abcdef"))
    assert all("Try again" in refusal(response, 503) for response in responses)
    assert all("retry-after" in response.headers for response in responses)
    assert sum(waits) < 3 * 0.5  # and not 6 * 0.5
    assert len(Index.open(small_index)) == 4


@pytest.mark.slow
def test_updates_from_the_source_get_their_turn_beside_steady_writes(writable, small_index, photos, tmp_path):
    photo, stop, statuses = (photos / "0006.jpg").read_bytes(), threading.Event(), []

    def write_steadily():
        while not stop.is_set():
            statuses.append(add(writable, f"upload-{len(statuses)}", photo).status_code)

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write_steadily)
        try:
            eventually(lambda: statuses)
            for number in range(10):
                shutil.copy(photos / "0007.jpg", tmp_path / "photos" / f"new-{number}.jpg")
                Index.build(tmp_path / "photos", small_index)
        finally:
            stop.set()
        writing.result()
    assert set(statuses) == {200}
    assert len(Index.open(small_index)) == 3 + 10 + len(statuses)
