"""A password reaches the server, and nothing else."""

import logging
import socket
import sys
import traceback
from contextlib import closing

import pytest

from tern.errors import TernError
from tern.index.databases.connecting import open_collection, open_writer
from tern.index.databases.errors import DatabaseDown, DatabaseError
from tests.export.made_up_source import shop_items, source_of, upload

pytest.importorskip("psycopg")

# Each half of the password is "hush". AT is a port on the loopback at which nothing listens.
READABLE = [
    "postgresql://ann:hush%40hush@AT/shop",
    "postgres://ann:hush#hush&hush:hush@AT,AT/shop",
    "postgresql://AT/shop?password=hush@hush&user=ann@example.com",
    "postgresql://AT/shop?pass%77ord=hush&sslpassword=hush",
]
UNREADABLE = [
    "postgresql://ann:hush@hush@AT/shop",
    "postgresql://ann:hush/hush@AT/shop",
    "postgresql://ann:12/hush@AT/shop",
    "postgresql://ann:hush?user=hush@AT/shop",
    "postgresql://ann:hush%zzhush@AT/shop",
    "postgresql://ann:hush%ffhush@AT/shop",
    "postgresql://ann:hush\udc80hush@AT/shop",
    "postgresql://ann:hush hush@AT/shop",
    "postgresql://ann:hush@[::1/shop",
    "postgresql://ann:hush/shop",
    "postgresql://AT/shop?password=hush&hush",
    "postgresql://AT/shop?password=hush&hush=1",
    "postgresql://AT?password=hush@hush",
    "postgresql://AT/shop&password=hush",
    "postgresql://AT/?dbname=password%3Dhush",
    "host=127.0.0.1 password=hush",
    "postgresql+psycopg://ann:hush@AT/shop",
]


@pytest.mark.parametrize("url", READABLE + UNREADABLE)
def test_no_error_shows_a_password(url, monkeypatch, caplog):
    if url in UNREADABLE:  # half a password must not be looked up as a host
        monkeypatch.setattr("psycopg.connect", lambda *_, **__: pytest.fail("it tried to connect"))
    with socket.socket() as closed, caplog.at_level(logging.DEBUG):
        closed.bind(("127.0.0.1", 0))
        given = url.replace("AT", f"127.0.0.1:{closed.getsockname()[1]}")
        for attempt in (lambda: open_writer(given, "shop"), lambda: open_collection(given, "shop").read_record()):
            with pytest.raises(TernError) as caught:
                attempt()
            assert isinstance(caught.value, DatabaseDown) == (url in READABLE)
            assert "hush" not in "".join(traceback.format_exception(caught.value)) + caplog.text


@pytest.mark.slow
def test_a_password_is_sent_and_not_recorded(postgres, postgres_url, sql, monkeypatch, caplog):
    from tests.postgres_server import PASSWORD

    without = postgres_url.replace(f":{PASSWORD}", "")
    with caplog.at_level(logging.DEBUG):
        with pytest.raises(DatabaseError, match=r"refused .*password authentication failed") as caught:
            upload(source_of(shop_items(3)), postgres_url.replace(PASSWORD, f"{PASSWORD}2"))
        upload(source_of(shop_items(3)), postgres_url)
        upload(source_of(shop_items(3)), f"{without}?password={PASSWORD}")
        monkeypatch.setenv("PGPASSWORD", PASSWORD)
        assert upload(source_of(shop_items(3)), without) == (0, 3, 0)
    with closing(open_collection(postgres_url, "shop")) as collection:
        assert collection.url == without.replace("tern@", "")
    seen = [caught.value, caplog.text, sql("SELECT * FROM shop_tern"), (postgres.folder / "server.log").read_text()]
    assert PASSWORD not in str(seen)


def test_a_missing_client_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("tern.index.databases.postgres")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(TernError, match=r"tern-retrieval\[postgres\]"):
        open_writer("postgresql:///shop", "shop")
