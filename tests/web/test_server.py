import re
import signal
import socket

import httpx
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from tern import TernError, create_app
from tern.web.server import create_server
from tern.web.settings import ServerSettings
from tests.support import finish, start
from tests.web.calls import BEARER, KEY, get


@pytest.mark.slow
def test_the_command_prints_its_url_first_logs_no_key_and_ends_quietly(bare_index):
    process = start("-m", "tern", "serve", bare_index, "--port", 0, TERN_API_KEY=KEY)
    try:
        url = re.fullmatch(r"Serving 40 images at (http://127\.0\.0\.1:\d+/)\n", process.stderr.readline())[1]
        assert process.stderr.readline().startswith("Running on ")
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
            assert client.get("api/info", headers=BEARER).json()["images"] == 40
            client.head(f"api/{KEY}/%0A", params={"key": KEY})
    finally:
        process.send_signal(signal.SIGINT)
    out, err = finish(process)
    lines = re.findall(r"(?m)^\d{4}-\S+Z 127\.0\.0\.1 (.*) \d+ ms$", out)
    assert (lines, err) == (["GET /api/info 200", "HEAD /api/KEY/%0A 401"], "")


@pytest.mark.slow
def test_without_a_key_the_command_prints_a_link_with_one_that_it_never_logs(small_index, monkeypatch):
    monkeypatch.delenv("TERN_API_KEY", raising=False)
    process = start("-m", "tern", "serve", small_index, "--port", 0, "--public-field", "width")
    try:
        url = re.fullmatch(r"Serving 3 images at (http://127\.0\.0\.1:\d+/)\n", process.stderr.readline())[1]
        key = re.fullmatch(rf"Your own link.*: {url}#key=(\w{{48}})\n", process.stderr.readline())[1]
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
            assert get(client, "image", id="0003.jpg").json()["fields"].keys() == {"width"}
            assert get(client, "original", id="0003.jpg").status_code == 403
            client.get(f"%23key={key}")  # as a chat program may rewrite the link
            client.headers["Authorization"] = f"Bearer {key}"
            assert get(client, "image", id="0003.jpg").json()["fields"].keys() > {"width", "height"}
            assert get(client, "original", id="0003.jpg").status_code == 200
    finally:
        process.send_signal(signal.SIGINT)
    out, err = finish(process)
    assert "GET /%23key%3DKEY 404" in out
    assert key not in out + err


def test_a_port_in_use_or_a_missing_index_is_one_message(client, index, tern, tmp_path):
    port = client.base_url.port
    assert tern("serve", index, "--port", port, status=1).err.startswith(f"error: Port {port} is in use.")
    assert "is not a tern index" in tern("serve", tmp_path, "--port", 0, status=1).err


@pytest.mark.parametrize(
    ("flags", "key", "message"),
    [
        (["--writable"], None, "needs a key. Set TERN_API_KEY."),
        ([], "", "TERN_API_KEY is empty"),
        (["--allow-origin", "https://shop.example/"], None, "is not an origin"),
        (["--allowed-host", "photos.example:443"], None, "without a port"),
        (["--prefix", "photos"], None, "is not a path prefix"),
    ],
)
def test_a_bad_setting_is_one_message(flags, key, message, tern, tmp_path, monkeypatch):
    monkeypatch.delenv("TERN_API_KEY", raising=False)
    if key is not None:
        monkeypatch.setenv("TERN_API_KEY", key)
    assert message in tern("serve", tmp_path, *flags, status=1).err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"allowed_hosts": "photos.example"}, "Give a list"),
        ({"public_fields": "brand"}, "Give a list"),
        ({"read_key": ""}, "TERN_READ_KEY is empty"),
        ({"key": KEY, "read_key": KEY}, "TERN_READ_KEY is the same as TERN_API_KEY"),
        ({"read_key": KEY, "writable": True}, "Set TERN_API_KEY"),
    ],
)
def test_a_bad_argument_is_refused(settings, message, tmp_path):
    with pytest.raises(TernError, match=message):
        create_app(tmp_path, **settings)


def test_on_loopback_only_local_and_allowed_names_are_answered(client, serve, bare_index):
    def statuses(client, hosts):
        return {host: client.get("/api/info", headers={"Host": host}).status_code for host in hosts}

    hosts = {"localhost:8000": 200, "127.0.0.1": 200, "photos.example": 400, "localhost.example": 400}
    assert statuses(client, hosts) == hosts
    hosts |= {"photos.example": 200, "a.shop.example:8443": 200, "myshop.example": 400}
    allowing = serve(bare_index, allowed_hosts=["Photos.example", "*.shop.example"])
    assert statuses(allowing, hosts) == hosts
    assert allowing.get("/health", headers={"Host": "node-7"}).status_code != 400


@pytest.mark.parametrize(
    ("settings", "warns"),
    [
        ({}, False),
        ({"allowed_hosts": ["photos.example"]}, True),
        ({"prefix": "/photos", "key": KEY}, False),
        ({"prefix": "/photos", "read_key": "shop"}, False),
    ],
)
def test_behind_a_proxy_a_server_that_needs_no_key_warns(settings, warns, serve, bare_index, caplog):
    serve(bare_index, **settings)
    assert ("without a key" in caplog.text) == warns


def test_beyond_loopback_the_warnings_follow_the_url(index, caplog):
    class Listener:
        family, getsockname = socket.AF_INET, lambda _: ("0.0.0.0", 8000)

    caplog.set_level("INFO", "tern")
    create_server(index, Listener(), ServerSettings(public_fields=["brnad"]))
    assert [line.split()[0] for line in caplog.messages] == ["Serving", "Running", "The", "Whoever"]
    assert "public field 'brnad' is not in the index" in caplog.messages[2]


def test_a_prefix_may_be_passed_on_or_stripped(serve, bare_index):
    client = serve(bare_index, prefix="/shop/photos/", key=KEY)
    for root in ("/shop/photos", ""):
        statuses = [client.get(root + path).status_code for path in ("/", "/page/icon.svg", "/api/info")]
        assert statuses == [200, 200, 401]
        assert client.get(f"{root}/openapi.json", headers=BEARER).json()["servers"] == [{"url": "/shop/photos"}]
    assert client.get("/shop/photos?q=dog", follow_redirects=True).url.raw_path == b"/shop/photos/?q=dog"


def test_a_mounted_app_takes_the_key_from_the_environment(index, monkeypatch):
    monkeypatch.setenv("TERN_API_KEY", KEY)
    site = FastAPI()
    site.mount("/photos", create_app(str(index)))
    client = TestClient(site, "https://shop.example/photos")
    assert [client.get(path).status_code for path in ("/", "/page/icon.svg", "/api/info")] == [200, 200, 401]
    assert "; secure" in client.post("/api/session", headers=BEARER).headers["set-cookie"].lower()
    assert [get(client, route, id="0003.jpg").status_code for route in ("photo", "original")] == [200, 200]


def test_only_allowed_origins_may_read_answers(serve, bare_index, client):
    allowing, shop = serve(bare_index, key=KEY, allow_origins=["https://shop.example"]), "https://shop.example"
    asking = {"Access-Control-Request-Method": "PUT", "Access-Control-Request-Headers": "authorization"}
    assert allowing.options("/api/image", headers={"Origin": shop} | asking).status_code == 200
    for server, origin, allowed in (
        (allowing, shop, shop),
        (allowing, "https://a.example", None),
        (client, shop, None),
    ):
        headers = server.get("/api/info", headers={"Origin": origin}).headers
        assert headers.get("access-control-allow-origin") == allowed
        assert "access-control-allow-credentials" not in headers


def test_the_page_may_load_nothing_from_elsewhere(client):
    policy = client.get("/").headers["content-security-policy"]
    assert policy.startswith("default-src 'none';")
    assert {source for rule in policy.split(";") for source in rule.split()[1:]} == {"'none'", "'self'", "blob:"}
