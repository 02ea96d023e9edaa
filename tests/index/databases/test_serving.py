"""The HTTP API over a collection."""

import shutil
from contextlib import ExitStack

import pytest

import tern
from tern.index.location import locate_index
from tests.web.calls import BEARER, KEY, delete, get, hits, serving, upload

PUBLIC = {"Authorization": "Bearer read"}


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def start(location):
            client = stack.enter_context(serving(location, key=KEY, read_key="read", public_fields=["brand"]))
            client.headers.update(BEARER)
            return client

        yield start


def without_scores(response):
    return [hit | {"score": None} for hit in hits(response)]


def test_servers_side_by_side_answer_as_a_local_one(catalogue, qdrant, serve):
    tern.upload(catalogue.indexes["teran"], qdrant.url, "shop")
    local = serve(catalogue.indexes["teran"])
    first, second = (serve(locate_index(qdrant.url, "shop")) for _ in range(2))
    photo = (catalogue.photos / "0003.jpg").read_bytes()
    assert get(first, "info").json() == get(local, "info").json() | {"captions": 0}
    assert without_scores(upload(first, photo)) == without_scores(upload(local, photo))
    assert get(first, "original", id="0003.jpg").content == photo
    assert get(first, "photo", id="0003.jpg").content == get(local, "photo", id="0003.jpg").content
    assert get(first, "photo", id="absent.jpg").status_code == 404
    refusals = (
        delete(first, "0003.jpg"),
        upload(first, photo, captions=True),
        get(first, "search", q="a", match="words"),
    )
    for refusal in refusals:
        assert refusal.status_code == 400 and "A collection in a database cannot" in refusal.text

    # The public's cookie from one server reads at the other, and sees only the public field.
    second.cookies.update(dict(first.post("/api/session", headers=PUBLIC).cookies))
    del second.headers["Authorization"]
    local.headers.update(PUBLIC)
    search = {"q": "a red ball", "where": "brand=acme", "group_by": "brand"}
    assert without_scores(get(second, "search", **search)) == without_scores(get(local, "search", **search))
    assert get(second, "image", id="0001.jpg").json()["fields"] == {"brand": "Acme"}
    assert [field["name"] for field in get(second, "info").json()["fields"]] == ["brand"]
    assert get(second, "search", q="a", where="cost<3").text == get(second, "search", q="a", where="absent<3").text
    assert get(second, "original", id="0003.jpg").status_code == 403


def test_a_database_that_is_down_gives_a_503_until_it_is_back(catalogue, database, serve, caplog):
    tern.upload(catalogue.indexes["tern"], database.url, "shop")
    client = serve(locate_index(database.url, "shop"))
    hits(upload(client, (catalogue.photos / "0003.jpg").read_bytes()))  # which waits until the models are warm
    before = hits(get(client, "search", q="dog"))
    assert client.get("/health").status_code == 200

    database.stop()
    for path in ("/health", "/api/info", "/api/search?q=dog", "/api/similar?id=0003.jpg", "/api/photo?id=0003.jpg"):
        answer = client.get(path)
        assert answer.status_code == 503
        assert answer.json() == {"detail": "The database cannot be used now. The server's log has the cause."}
    assert "127.0.0.1" in caplog.text and "s3cret" not in caplog.text

    database.start()
    assert client.get("/health").status_code == 200
    assert hits(get(client, "search", q="dog")) == before


def test_a_failure_in_mid_search_gives_a_503_too(catalogue, qdrant, serve):
    tern.upload(catalogue.indexes["tern"], qdrant.url, "shop")
    client = serve(locate_index(qdrant.url, "shop"))
    qdrant.faults["retrieve"] = [403]
    answer = get(client, "search", q="dog")
    assert answer.status_code == 503 and "Qdrant" not in answer.text
    assert len(hits(get(client, "search", q="dog"))) == 10


def test_a_server_follows_uploads_but_never_with_the_wrong_model(catalogue, qdrant, serve):
    tern.upload(catalogue.indexes["tern"], qdrant.url, "shop")
    following = serve(locate_index(qdrant.url, "shop"))
    pinned = serve(locate_index(qdrant.url, "shop", catalogue.runs["tern"]))
    qdrant.client.delete_collection("shop")
    assert get(following, "search", q="dog").status_code == 503

    tern.upload(catalogue.indexes["teran"], qdrant.url, "shop")
    expected = tern.Index.open(catalogue.indexes["teran"]).search("dog")
    assert [hit["id"] for hit in hits(get(following, "search", q="dog"))] == [hit.id for hit in expected]
    assert get(pinned, "search", q="dog").status_code == 503


def test_absolute_ids_have_aliases_and_photos_may_be_out_of_reach(catalogue, database, serve, tmp_path):
    (tmp_path / "photos").mkdir()
    photo = shutil.copy(catalogue.photos / "0003.jpg", tmp_path / "photos")
    index = tern.Index.build(tmp_path / "photos", tmp_path / "index", model=catalogue.runs["tern"])
    index.add([tmp_path / "photos/0003.jpg"], ids=[photo])
    tern.upload(tmp_path / "index", database.url, "shop")
    client = serve(locate_index(database.url, "shop"))
    client.headers.update(PUBLIC)
    (other,) = hits(get(client, "similar", id="0003.jpg"))
    assert other["id"].startswith("photo-")
    assert get(client, "photo", id=other["id"]).status_code == 200
    assert get(client, "photo", id="photo-0123456789abcdef").status_code == 404

    (tmp_path / "photos").rename(tmp_path / "elsewhere")
    assert not get(client, "info").json()["has_photos"]
    assert len(hits(get(client, "search", q="dog"))) == 2
