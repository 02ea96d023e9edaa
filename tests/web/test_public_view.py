"""Without the full key, no route or error gives a private field's name or value, or an original."""

import csv
import io
import json
from contextlib import ExitStack
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from PIL import Image

from tern import Index, create_app
from tests.web.calls import BEARER, KEY, get, hits, refusal, serving

READ_KEY = "shop-window"
READER = {"Authorization": f"Bearer {READ_KEY}"}
PUBLIC = ["brand", "price"]
PRIVATE = {"cost_price": "731.25", "supplier": "Quillfeather", "restock_day": "2031-07-19"}
IN_FILES = ["Hiddenfolder", "Camerawright", "Secretcomment", "Xmpnote"]  # in the photos' paths and metadata
SECRETS = [*PRIVATE, *PRIVATE.values(), *IN_FILES, KEY]


@pytest.fixture(scope="module")
def catalogue(photos, index, tmp_path_factory):
    """The index of four products, whose photos have a GPS position. `B0` has a private value as its caption."""
    folder = tmp_path_factory.mktemp("Machinepath")
    (folder / "Hiddenfolder").mkdir()
    exif = Image.Exif()
    exif[0x010F] = "Camerawright"
    exif.get_ifd(0x8825).update({1: "N", 2: (48.0, 51.0, 24.0)})
    rows = []
    for number in range(4):
        file = f"Hiddenfolder/{number}.jpg"
        with Image.open(photos / f"000{number + 3}.jpg") as photo:
            photo.save(folder / file, exif=exif, comment="Secretcomment", xmp=b"Xmpnote")
        caption = PRIVATE["supplier"] if number == 0 else f"boat {number}"
        public = {"sku": f"B{number}", "caption": caption, "brand": ("acme", "apex")[number % 2], "price": 10 + number}
        rows.append({"image": file, **public, **PRIVATE})
    with (folder / "shop.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([rows[0].keys(), *(row.values() for row in rows)])
    Index.build(
        folder / "shop.csv", folder / "index", model=index / "model", id_field="sku", text_fields=["supplier", "brand"]
    )
    return folder / "index"


@pytest.fixture(params=["serve, no key", "serve, a wrong key", "serve, read key", "app, no key", "app, read cookie"])
def stranger(request, catalogue):
    """A client without the full key."""
    keys = {"key": KEY, "read_key": READ_KEY, "writable": True} if "read" in request.param else {}
    with ExitStack() as stack:
        if request.param.startswith("serve"):
            client = stack.enter_context(serving(catalogue, public_fields=PUBLIC, **keys))
        else:
            app = create_app(catalogue, public_fields=PUBLIC, **keys)
            client = TestClient(app, raise_server_exceptions=False)
        client.headers.pop("Authorization", None)
        if request.param.endswith("key") and "no key" not in request.param:
            client.headers.update(READER)
        if request.param.endswith("cookie"):
            client.post("/api/session", headers=READER).raise_for_status()
        yield client


def requests_to(operation, photo):
    """Keyword arguments for a valid request, and then for each parameter changed to each of many values."""
    valid = {"q": "boat", "id": "B0"}
    parameters = operation.get("parameters", [])
    required = {parameter["name"]: valid[parameter["name"]] for parameter in parameters if parameter["required"]}
    bodies = [{}]
    if "requestBody" in operation:
        changes = [{"id": "B0", "fields": {"cost_price": "text"}}]
        bodies = [
            {"files": {"photo": photo}},
            {"files": {"photo": photo}, "data": {"fields": json.dumps(changes[0]["fields"])}},
            {"files": {"photo": b"torn"}},
            {"json": {"texts": ["boat"]}},
            {"json": {"vector": [1, 2]}},
            {"json": {"fields": changes[0]["fields"]}},
            {"json": {"images": changes}},
            {},
        ]
    for body in bodies:
        yield {"params": required, **body}
    yield {"params": required | {"unknown": "1"}, **bodies[0]}
    by_name = {
        "where": ["cost_price<800", "cost_price=x", "cost_price<1|2", "cost_pric=1", "supplier!=a", "brand=acme", "=1"],
        "group_by": ["cost_price", "suplier", "brand"],
        "q": ["Quillfeather", "Quilfeather", "731.25"],
        "id": ["B1", "B9", "../index/index.json"],
        "rerank": ["graph", "graph-only"],
        "match": ["photos", "words", "both"],
    }
    for name in (parameter["name"] for parameter in parameters):
        for value in ["", "true", "64", *by_name.get(name, [])]:
            yield {"params": required | {name: value}, **bodies[0]}


def walk(client, photo):
    """Each route of the OpenAPI schema, with its answers."""
    description = client.get("/openapi.json", headers=READER)  # a cookie is sent only below /api
    yield "get /openapi.json", description
    for path, operations in description.json()["paths"].items():
        for method, operation in operations.items():
            if (method, path) == ("delete", "/api/session"):  # the rest of the walk needs its cookie
                continue
            for arguments in requests_to(operation, photo):
                yield f"{method} {path}", client.request(method, path, **arguments)
                if path == "/api/session":
                    assert "set-cookie" not in client.post(path, headers={"Authorization": "Bearer x"}).headers


def secrets_in(response):
    answer = (str(response.headers.multi_items()).encode() + response.content).lower()
    return {secret for secret in [*SECRETS, "Machinepath"] if secret.lower().encode() in answer}


def test_no_route_or_error_gives_anything_private(stranger, catalogue, photos):
    photo, state = (photos / "0009.jpg").read_bytes(), (catalogue / "index.json").read_bytes()
    for route in ("search?q=boat", "similar?id=B0", "photo?id=B0", "original?id=B0", "image?id=B0", "info"):
        stranger.get(f"/api/{route}", headers=BEARER)  # so that any cache holds the owner's answers
    answered = set()
    for route, response in walk(stranger, photo):
        assert not secrets_in(response), (route, response.request.url, response.text)
        assert response.status_code < 500 or route == "get /health", (route, response.request.url)
        if response.is_success:
            answered.add(route)
    assert answered - {"get /health", "post /api/session"} == {
        "get /openapi.json",
        *(f"get /api/{name}" for name in ("info", "search", "similar", "image", "photo")),
        *(f"post /api/{name}" for name in ("search", "encode", "preview")),
    }
    assert (catalogue / "index.json").read_bytes() == state
    assert not Image.open(io.BytesIO(get(stranger, "photo", id="B0", size=2048).content)).getexif()


def test_the_same_walk_with_the_full_key_finds_all_but_the_key_and_the_machines_paths(catalogue, serve, photos):
    found = set()
    for _, response in walk(serve(catalogue), (photos / "0009.jpg").read_bytes()):
        found |= secrets_in(response)
    assert found == set(SECRETS) - {KEY}


def test_public_fields_are_given_filtered_and_grouped_by(stranger):
    (hit,) = hits(get(stranger, "search", q="boat", where=["brand=apex", "price<12"], match="photos"))
    assert hit == {"id": "B1", "fields": {"brand": "apex", "price": 11}, "score": hit["score"]}
    assert len(hits(get(stranger, "search", q="boat", group_by="brand"))) == 2
    assert get(stranger, "image", id="B1").json() == {"id": "B1", "fields": hit["fields"], "captions": ["boat 1"]}
    info = get(stranger, "info").json()
    assert [field["name"] for field in info["fields"]] == PUBLIC
    assert [info[name] for name in ("has_full_key", "has_originals", "writable")] == [False] * 3
    assert "holds numbers" in refusal(get(stranger, "search", q="boat", where="price<x"), 400)

    private = [{"where": "cost_price<800"}, {"where": "cost_price=x"}, {"group_by": "supplier"}]
    absent = [{"where": "absent<800"}, {"group_by": "absent"}]
    assert {refusal(get(stranger, "search", q="boat", **asked), 400) for asked in private + absent} == {
        "The public fields are brand, price. To filter or group by another, send the full key."
    }


def test_the_public_searches_as_if_only_the_public_text_fields_were_there(catalogue, serve, tmp_path):
    owner = serve(catalogue)
    assert len(hits(get(owner, "search", q="Quillfeather", match="words"))) == 4
    assert get(owner, "info").json()["text_fields"] == ["supplier", "brand"]

    public = TestClient(create_app(catalogue, public_fields=PUBLIC))
    source, model = catalogue.with_name("shop.csv"), catalogue / "model"
    plain = Index.build(source, tmp_path / "plain", model=model, id_field="sku", text_fields=["brand"])
    assert get(public, "info").json()["text_fields"] == ["brand"]
    for text in ("Quillfeather", "Quilfeather", "acme", "Quillfeather apex"):
        for match in ("both", "words"):
            expected = [(hit.id, pytest.approx(hit.score), hit.matched) for hit in plain.search(text, match=match)]
            found = hits(get(public, "search", q=text, match=match))
            assert [(hit["id"], hit["score"], hit["matched"]) for hit in found] == expected

    closed = TestClient(create_app(catalogue))
    assert "No text field is public" in refusal(get(closed, "search", q="acme", match="words"), 400)
    assert hits(get(closed, "search", q="acme")) == hits(get(closed, "search", q="acme", match="photos"))


@pytest.mark.parametrize("is_public", [False, True])
def test_captions_that_are_a_text_field_are_as_private_as_that_field(is_public, catalogue, tmp_path):
    source, model = catalogue.with_name("shop.csv"), catalogue / "model"
    index = Index.build(source, tmp_path / "index", model=model, id_field="sku", text_fields=["caption"])
    index.update(["B1"], {"caption": "renamed"})  # which leaves the caption as it was
    client = TestClient(create_app(tmp_path / "index", public_fields=["caption"] if is_public else []))
    captions = get(client, "similar", id="B0", captions=True)
    assert (captions.status_code, get(client, "info").json()["captions"]) == ((200, 4) if is_public else (400, 0))
    for answer in (captions, get(client, "image", id="B1")):
        assert ("boat 1" in answer.text) == is_public
    assert ("boat 2" in get(client, "search", q="boat").text) == is_public


def test_ids_that_are_the_machines_paths_have_aliases(catalogue, serve, tmp_path):
    files = sorted(catalogue.with_name("Hiddenfolder").iterdir())
    (tmp_path / "shop.csv").write_text("image,caption\n" + "".join(f"{file},a boat\n" for file in files))
    Index.build(tmp_path / "shop.csv", tmp_path / "index", model=catalogue / "model")
    owner, public = serve(tmp_path / "index"), TestClient(create_app(tmp_path / "index", originals=True))
    paths, aliases = ([hit["id"] for hit in hits(get(client, "search", q="boat"))] for client in (owner, public))
    assert sorted(paths) == list(map(str, files))
    for path, alias in zip(paths, aliases, strict=True):
        assert get(public, "original", id=alias).content == Path(path).read_bytes()
    answers = [get(public, route, id=aliases[0]) for route in ("image", "photo", "similar")]
    answers += [get(public, "similar", id=aliases[0], captions=True), get(public, "search", q="boat")]
    assert [(answer.status_code, secrets_in(answer)) for answer in answers] == [(200, set())] * 5
    assert {hit["id"] for hit in hits(answers[2])} == set(aliases[1:])
    assert {(hit["id"], hit["image"]) for hit in hits(answers[3])} == {(f"{alias}#0", alias) for alias in aliases}
    assert get(public, "image", id="photo-" + "0" * 16).status_code == 404


@pytest.mark.parametrize(("originals", "statuses"), [(None, [200, 403]), (True, [200, 200]), (False, [403, 403])])
def test_originals_go_to_the_full_key_to_everyone_or_to_nobody(originals, statuses, catalogue):
    client = TestClient(create_app(catalogue, key=KEY, read_key=READ_KEY, originals=originals))
    for headers, status in zip((BEARER, READER), statuses, strict=True):
        assert client.get("/api/original?id=B0", headers=headers).status_code == status
        assert client.get("/api/info", headers=headers).json()["has_originals"] == (status == 200)


def test_a_read_key_alone_closes_the_server_and_a_header_goes_before_a_cookie(catalogue, serve, monkeypatch):
    monkeypatch.setenv("TERN_READ_KEY", READ_KEY)
    app = TestClient(create_app(catalogue))
    assert [app.get("/api/info", headers=headers).status_code for headers in ({}, READER)] == [401, 200]

    client = serve(catalogue, read_key=READ_KEY)
    client.post("/api/session").raise_for_status()
    del client.headers["Authorization"]
    assert [client.get("/api/info", headers=sent).json()["has_full_key"] for sent in ({}, READER)] == [True, False]
