import logging
import signal
import sys
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

from tern.data.collection import CaptionedImage, Collection

SHARED = Path(__file__).parents[2] / "shared"


def pytest_addoption(parser):
    parser.addoption("--moments", type=int, default=3, help="how often test_faults.py kills each command")


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would every command that a test starts and then interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_terminal_summary(terminalreporter):
    if not SHARED.is_dir():
        terminalreporter.section("not checked", yellow=True)
        terminalreporter.line(
            "There is no ../shared with the golden files, so nothing was checked against the authors' programs: "
            "neither their checkpoints' scores, nor their metrics, nor the official SPICE."
        )


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the real data and golden files in ../shared are absent")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TERN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    from tests.support import save_text_model

    return save_text_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """Ragged toy data, with odd numbers of validation and test images."""
    from tests.support import toy_store

    return toy_store(tmp_path_factory.mktemp("data") / "store", ["train"] * 24 + ["val"] * 7 + ["test"] * 9)


class Result(NamedTuple):
    out: str
    err: str


@pytest.fixture
def tern(capsys, monkeypatch):
    """Runs the command in this process, and checks its exit status."""
    from tern.cli.app import main

    def run(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["tern", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        result = Result(*capsys.readouterr())
        assert (stop.value.code or 0) == status, result.err
        return result

    yield run
    log = logging.getLogger("tern")
    log.handlers.clear()
    log.propagate = True
    log.setLevel(logging.NOTSET)


@pytest.fixture
def train(tern, text_model, store, tmp_path):
    """Trains a tiny model into `tmp_path / out`."""
    from tests.support import tiny_overrides

    def run(*overrides, out="run", data=store.folder, status=0):
        return tern("train", *tiny_overrides(text_model, data, tmp_path / out, *overrides), status=status)

    return run


@pytest.fixture
def train_here(text_model, store, tmp_path):
    """`train`, through `tern.train`."""
    import tern
    from tests.support import tiny_overrides

    def run(*overrides, out="run", data=store.folder, **objects):
        return tern.train(data, tmp_path / out, *tiny_overrides(text_model, "", "", *overrides)[2:], **objects)

    return run


@pytest.fixture
def full_disk():
    """Within the block, the system refuses to let any file grow past `after` bytes."""
    resource = pytest.importorskip("resource")

    @contextmanager
    def limit(after):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (after, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limit


@pytest.fixture(scope="session")
def postgres():
    """A real server, with `.url`, `.new_database()`, `.stop()`, `.kill()` and `.start()`."""
    pytest.importorskip("psycopg")
    from tests.postgres_server import PostgresServer, why_unavailable

    if reason := why_unavailable():
        pytest.skip(reason)
    with PostgresServer(fsync="off") as server:  # a test kills processes, not the machine
        yield server


@pytest.fixture
def postgres_url(postgres):
    """That of an empty database. A server that the test has stopped is started again."""
    url = postgres.new_database()
    yield url
    postgres.start()
    postgres.drop_database(url)  # far quicker now than once its files have reached the disk


@pytest.fixture(scope="session")
def spacy_model():
    from tern.language.spacy_model import ParserUnavailable, find_spacy_model

    try:
        return find_spacy_model()
    except ParserUnavailable as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def nlp(spacy_model):
    return spacy_model.load()


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    from tests.support import save_dual_encoder

    return save_dual_encoder(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="session")
def detr(tmp_path_factory):
    from tests.support import save_detector

    return save_detector(tmp_path_factory.mktemp("detr"))


@pytest.fixture
def tiny_defaults(siglip, detr, monkeypatch):
    """`siglip2` and `detr` mean the tiny ones."""
    monkeypatch.setattr("tern.backbones.pretrained.ALIASES", {"siglip2": str(siglip), "detr": str(detr)})


@pytest.fixture(scope="session")
def collect():
    """Makes a collection from each image's captions. The ids are "10", "11" and so on."""

    def make(*groups):
        images = (CaptionedImage(id=str(10 + n), captions=tuple(group)) for n, group in enumerate(groups))
        return Collection(images=tuple(images))

    return make


@pytest.fixture
def qdrant(monkeypatch, tmp_path_factory):
    """Qdrant's engine behind its HTTP API, with `url`, `client`, `stop()` and `start()`."""
    pytest.importorskip("qdrant_client")
    pytest.importorskip("qdrant_edge")
    from tests.qdrant_server import QdrantServer

    monkeypatch.delenv("QDRANT_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with closing(QdrantServer(tmp_path_factory.mktemp("qdrant"))) as server:
        yield server
