import time

from tern.index.api import Index
from tern.web.keys import SESSION_SECONDS
from tests.web.calls import BEARER, KEY, add, delete, get, hits, refusal


def test_without_the_key_every_route_but_health_and_the_page_refuses(writable):
    paths = writable.get("/openapi.json", headers=BEARER).json()["paths"]
    routes = [(method, path) for path in paths.keys() - {"/health"} for method in (*paths[path], "head")]
    routes += [("get", path) for path in ("/openapi.json", "/api/info/", "/%61pi/info", "/health/", "/api/page/")]
    assert len(routes) > 20
    wrong = ("", "Bearer", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", f"Basic {KEY}", KEY, "Bearer é".encode())
    for method, path in routes:
        for header in wrong:
            response = writable.request(method, path, params={"id": "0003.jpg"}, headers={"Authorization": header})
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer"), (method, path)
    assert writable.get("/page/%2e%2e/api/info").status_code == 404
    assert [writable.get(path).status_code for path in ("/", "/page/icon.svg")] == [200, 200]
    assert writable.get("/health").json().keys() <= {"status", "detail"}


def test_a_cookie_reads_but_never_writes_and_ends(writable, small_index, serve, photos, monkeypatch):
    cookie = writable.post("/api/session", headers=BEARER).headers["set-cookie"]
    pair, *attributes = cookie.split("; ")
    assert (set(attributes), KEY in cookie) == ({"HttpOnly", "SameSite=strict"}, False)
    photo = (photos / "0003.jpg").read_bytes()
    assert get(writable, "photo", id="0003.jpg").status_code == writable.head("/api/info").status_code == 200
    assert len(hits(writable.post("/api/search", files={"photo": photo}))) == 3
    change = {"id": "0003.jpg", "fields": {"price": 1}}
    for response in (
        add(writable, "a", photo, headers={}),
        delete(writable, "0003.jpg", {}),
        writable.patch("/api/image?id=0003.jpg", json={"fields": change["fields"]}),
        writable.post("/api/images", json={"images": [change]}),
    ):
        assert "may only read" in refusal(response, 403)
    assert writable.post("/api/session").status_code == 401

    def status(client, pair):
        return client.get("/api/info", headers={"Cookie": pair}).status_code

    assert [status(serve(small_index, key=key), pair) for key in (KEY, "another")] == [200, 401]
    assert status(writable, pair.replace("=", "=9")) == 401
    later = time.time() + SESSION_SECONDS + 1
    monkeypatch.setattr("tern.web.keys.time", type("Clock", (), {"time": lambda: later}))
    assert status(writable, pair) == 401


def test_a_key_alone_does_not_allow_writing(small_index, serve, photos):
    client = serve(small_index, key=KEY)
    for response in (add(client, "a", (photos / "0006.jpg").read_bytes()), delete(client, "0003.jpg")):
        assert "as writable" in refusal(response, 403)
    assert len(Index.open(small_index)) == 3
