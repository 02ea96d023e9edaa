"""Locks on a file system with `flock` and without, held by real processes."""

import errno
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tern import TernError
from tern.io import locks
from tern.io.files import replacing_file, sole_writer
from tern.runtime.disk_cache import CachedItems, cached_file
from tests.support import finish, start

fcntl = pytest.importorskip("fcntl")
pytestmark = pytest.mark.slow
LEASE_SECONDS = 1.0

# Holds a lock until there is a file `go`. With a host name, it is on another machine, and has no `flock`.
HOLDER = f"""
import errno, fcntl, os, socket, sys, time
from pathlib import Path
from tern.io import locks
from tern.io.files import replacing_file, sole_writer
from tern.runtime.disk_cache import cached_file

def no_flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")

def hold():
    print("held", flush=True)
    while not (folder / "go").exists():
        time.sleep(0.01)
    return [b"theirs"]

folder, kind, host = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
if host:
    fcntl.flock, socket.gethostname, locks._LEASE_SECONDS = no_flock, lambda: host, {LEASE_SECONDS}
if kind == "run":
    with sole_writer(folder / "run"):
        hold()
        with replacing_file(folder / "run" / "weights") as draft:
            draft.write_text("theirs")
elif kind == "file":
    with replacing_file(folder / "file"):
        hold()
else:
    cached_file("relevance", "key", ".bin", hold)
"""


@pytest.fixture(autouse=True)
def short_waits(tmp_path, monkeypatch):
    monkeypatch.setenv("TERN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(locks, "_LEASE_SECONDS", LEASE_SECONDS)
    monkeypatch.setattr(locks, "_LONG_WAIT_SECONDS", 0.3)
    monkeypatch.setattr(locks, "_QUIET_SECONDS", 0.1)


@pytest.fixture
def no_flock(request, monkeypatch):
    def refuse(*_):
        number = getattr(request, "param", errno.ENOSYS)
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)


@pytest.fixture
def holder(tmp_path):
    started = []

    def hold(kind, host=""):
        started.append(process := start("-c", HOLDER, tmp_path, kind, host))
        assert process.stdout.readline() == "held\n", process.stderr.read()
        return process

    yield hold
    for process in started:
        process.kill()
        process.wait()


def write(kind, folder):
    """Take the lock that HOLDER takes, and return what was written under it."""
    if kind == "cache":
        return cached_file("relevance", "key", ".bin", lambda: [b"ours"]).read_bytes()[:4].decode()
    file = folder / "file" if kind == "file" else folder / "run" / "weights"
    with sole_writer(folder / "run"), replacing_file(file) as draft:
        draft.write_text("ours")
    return file.read_text()


@pytest.mark.parametrize("kind", ["run", "file", "cache"])
@pytest.mark.parametrize("host", ["", "node7"])
def test_a_live_holder_is_named_and_a_dead_one_is_not_waited_for(kind, host, holder, tmp_path, request):
    if host:
        request.getfixturevalue("no_flock")
    process = holder(kind, host)
    with pytest.raises(TernError) as refusal:
        write(kind, tmp_path)
    assert f"process {process.pid} on {host or socket.gethostname()} holds the lock {tmp_path}" in str(refusal.value)
    process.kill()
    process.wait()
    assert write(kind, tmp_path) == "ours"
    assert not list(tmp_path.rglob(".*"))


def test_a_long_wait_is_announced(holder, tmp_path, caplog):
    process = holder("file")
    with caplog.at_level("INFO"), pytest.raises(TernError):
        write("file", tmp_path)
    assert f"since process {process.pid} on" in caplog.text


@pytest.mark.usefixtures("no_flock")
def test_a_suspended_holder_that_was_taken_for_dead_writes_nothing_more(holder, tmp_path):
    process = holder("run", "node7")
    process.send_signal(signal.SIGSTOP)
    (tmp_path / "go").touch()
    with sole_writer(tmp_path / "run"):
        process.send_signal(signal.SIGCONT)
        assert "has lost the lock" in finish(process, status=1)[1]
        assert not (tmp_path / "run" / "weights").exists()
        assert (tmp_path / ".run.lock").exists()


@pytest.mark.usefixtures("no_flock")
def test_a_lock_that_names_no_holder_can_be_deleted(tmp_path):
    (lock := tmp_path / ".run.lock").touch()
    with pytest.raises(TernError, match=r"an unknown process holds the lock .*\.run\.lock\. .* delete that lock"):
        write("run", tmp_path)
    lock.unlink()
    assert write("run", tmp_path) == "ours"


@pytest.mark.parametrize("no_flock", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP], indirect=True)
def test_writers_of_cached_items_take_turns_without_flock(no_flock, tmp_path):
    items, keys = CachedItems("text", "key"), [bytes([number]) for number in range(40)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: items.put([key], [key * 5000]), keys))
    assert items.get(keys) == [key * 5000 for key in keys]
    assert write("run", tmp_path) == "ours"
