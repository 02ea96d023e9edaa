import json
import time

import pytest

from tern.index.api import Index
from tern.web.keys import SESSION_SECONDS
from tests.web.calls import BEARER, KEY, get, hits, ids, refusal


@pytest.fixture
def writable(small_index, serve):
    return serve(small_index, key=KEY, writable=True)


def add(client, name, photo, fields=None, headers=BEARER):
    data = {} if fields is None else {"fields": fields if isinstance(fields, str) else json.dumps(fields)}
    return client.put("/api/image", params={"id": name}, files={"photo": photo}, data=data, headers=headers)


def delete(client, name, headers=BEARER):
    return client.delete("/api/image", params={"id": name}, headers=headers)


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
    for response in (add(writable, "a", photo, headers={}), delete(writable, "0003.jpg", {})):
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


def test_images_are_added_filtered_grouped_replaced_and_deleted(writable, small_index, photos, tmp_path):
    writable.headers.update(BEARER)
    stock = {"a": ("acme", 10), "b": ("acme", 60), "c": ("apex", 30)}
    for number, (name, (brand, price)) in enumerate(stock.items(), 6):
        answer = add(writable, name, (photos / f"000{number}.jpg").read_bytes(), {"brand": brand, "price": price})
        assert answer.json()["fields"].items() >= {"brand": brand, "price": price}.items()
        assert tmp_path.name not in answer.text
    assert ids(get(writable, "search", q="boat", where=["brand=acme", "price<50"])) == {"a"}
    assert ids(get(writable, "similar", id="a", where="brand=acme|apex")) == {"b", "c"}
    grouped = hits(get(writable, "search", q="boat", where="price>0", group_by="brand"))
    assert sorted(hit["fields"]["brand"] for hit in grouped) == ["acme", "apex"]
    info = get(writable, "info").json()
    fields = {field["name"]: field for field in info["fields"]}
    assert (info["writable"], sorted(fields["brand"]["values"])) == (True, ["acme", "apex"])
    assert [fields["price"][key] for key in ("kind", "low", "high")] == ["number", 10, 60]

    before, other = get(writable, "photo", id="a").content, (photos / "0009.jpg").read_bytes()
    add(writable, "a", other).raise_for_status()
    assert get(writable, "photo", id="a").content != before
    original = get(writable, "original", id="a")
    assert (original.content, original.headers["content-disposition"]) == (other, "attachment; filename*=UTF-8''a.jpeg")
    assert [delete(writable, name).status_code for name in ("b", "b", "0003.jpg")] == [204, 404, 204]
    assert ids(get(writable, "search", q="boat")) == {"a", "c", "0004.jpg", "0005.jpg"}
    assert len(Index.open(small_index)) == 4
    assert (tmp_path / "photos/0003.jpg").exists()


def test_an_added_id_or_field_is_never_a_path(writable, small_index, photos, tmp_path):
    def outside_the_index():
        return {path for path in tmp_path.rglob("*.jpg") if small_index not in path.parents}

    writable.headers.update(BEARER)
    photo, before, neighbour = (photos / "0006.jpg").read_bytes(), outside_the_index(), tmp_path / "photos/0004.jpg"
    for name in ("../../out.jpg", str(tmp_path / "out.jpg"), str(neighbour)):
        add(writable, name, photo, {"path": str(neighbour)}).raise_for_status()
        assert get(writable, "original", id=name).content == photo
        delete(writable, name).raise_for_status()
    assert outside_the_index() == before
    assert neighbour.read_bytes() == (photos / "0004.jpg").read_bytes()


def test_a_bad_addition_changes_nothing(writable, small_index, photos):
    photo = (photos / "0006.jpg").read_bytes()
    assert "not a readable photo" in refusal(add(writable, "a", b"text"), 415)
    assert refusal(add(writable, "a", photo, "{"), 422) == "`fields` is not valid JSON."
    assert refusal(add(writable, "a", photo, "[1]"), 422) == "`fields` must be a JSON object."
    assert "'size'" in refusal(add(writable, "a", photo, {"size": [1, "/like/a/path"]}), 400)
    assert "An id is a text of 1 to" in refusal(add(writable, "", photo), 400)
    assert len(Index.open(small_index)) == 3
