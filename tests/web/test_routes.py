import io
import json
import os
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from tern import load
from tern.errors import TernError
from tern.evaluation.relevance import ParserUnavailable
from tern.index.api import Index
from tern.index.queries import Query, SearchOptions
from tern.index.search import Searcher
from tern.io.photos import load_photo
from tern.language.spacy_model import find_spacy_model
from tern.web.schema import MAX_UPLOAD_BYTES
from tests.web.calls import get, hits, ids, refusal, upload


def as_json(found):
    """The library's hits as the API should give them: without their paths."""
    return [
        {"id": hit.id, "score": pytest.approx(hit.score, abs=1e-5), "file": hit.image or hit.id, "fields": hit.fields}
        | ({"caption": hit.caption, "image": hit.image} if hit.caption else {})
        for hit in found
    ]


def encoded(photo, kind):
    photo.save(file := io.BytesIO(), kind)
    return file.getvalue()


def test_the_description_lists_the_routes_and_the_pages_that_need_a_cdn_are_off(client):
    paths = client.get("/openapi.json").json()["paths"]
    routes = {f"{method} {path}": route["responses"] for path in paths for method, route in paths[path].items()}
    assert routes.pop("get /health").keys() == {"200", "503"}
    assert set(routes) == {
        *(f"get /api/{name}" for name in ("info", "search", "similar", "photo", "image", "original")),
        *(f"post /api/{name}" for name in ("search", "encode", "preview", "session", "images")),
        *(f"{method} /api/image" for method in ("put", "patch", "delete")),
        "delete /api/session",
    }
    assert "#/$defs" not in json.dumps(paths)
    search = paths["/api/search"]["post"]
    assert {"not", "where", "q"} <= {parameter["name"] for parameter in search["parameters"]}
    assert search["requestBody"]["content"].keys() == {"multipart/form-data", "application/json"}
    assert routes["get /api/search"]["200"]["content"]["application/json"]["schema"]["$ref"].endswith("/Results")
    assert {status for responses in routes.values() for status in responses} == {"200", "204", "4XX", "5XX"}
    assert [client.get(page).status_code for page in ("/docs", "/redoc")] == [404, 404]


def test_a_text_gets_the_librarys_hits_and_words(client, index):
    searcher = Searcher(index)
    (expected,) = searcher.search([Query(text="Red boat")], SearchOptions(k=5, words=True))
    assert hits(get(client, "search", q="Red boat", k=5)) == as_json(expected)
    assert [hit["words"] for hit in hits(get(client, "search", q="Red boat", k=5, words=True))] == [
        [{"word": match.word, "box": list(match.box), "cosine": pytest.approx(match.cosine)} for match in hit.words]
        for hit in expected
    ]


@pytest.mark.parametrize("captions", [False, True])
def test_a_photo_or_an_id_gets_the_librarys_hits(captions, client, index, photos):
    searcher, photo = Searcher(index), photos / "turned.jpg"
    (expected,) = searcher.search([Query(photo=load_photo(photo))], SearchOptions(captions=captions))
    assert hits(upload(client, photo.read_bytes(), captions=captions)) == as_json(expected)
    (expected,) = searcher.search([Query(like="turned.jpg")], SearchOptions(captions=captions))
    assert hits(get(client, "similar", id="turned.jpg", captions=captions)) == as_json(expected)


def test_texts_join_a_photo_or_an_id_and_steer_away(client, index, photos):
    searcher, photo, asked = Searcher(index), photos / "turned.jpg", {"q": "red", "not": ["boat", "sea"]}
    answers = {
        "text": ({}, get(client, "search", **asked)),
        "like": ({"like": "turned.jpg"}, get(client, "similar", id="turned.jpg", **asked)),
        "photo": ({"photo": load_photo(photo)}, upload(client, photo.read_bytes(), **asked)),
    }
    for part, response in answers.values():
        (expected,) = searcher.search([Query(text="red", without=("boat", "sea"), **part)], SearchOptions())
        assert hits(response) == as_json(expected)
    assert hits(answers["text"][1]) != hits(get(client, "search", q="red"))


def test_an_offset_and_a_least_score_cut_the_same_ranking(client):
    ranking = hits(get(client, "search", q="boat", k=12))
    assert hits(get(client, "search", q="boat", k=4, offset=8)) == ranking[8:]
    assert (
        hits(get(client, "search", q="boat", min_score=(ranking[2]["score"] + ranking[3]["score"]) / 2)) == ranking[:3]
    )


def test_vectors_are_the_models_and_can_be_searched_by(client, index, bare_index, serve, photos):
    model, files = load(bare_index / "model"), [photos / "0003.jpg", photos / "turned.jpg"]
    bare = serve(bare_index)
    vectors = bare.post("/api/encode", json={"texts": ["red boat", "a dog"]}).json()["texts"]
    assert np.allclose(vectors, model.encode_texts(["red boat", "a dog"]).vectors, atol=1e-5)
    by_vector, by_text = (
        hits(bare.post("/api/search", json={"vector": vectors[1]})),
        hits(get(bare, "search", q="a dog")),
    )
    assert by_vector == [hit | {"score": pytest.approx(hit["score"], abs=1e-3)} for hit in by_text]
    assert "3" in refusal(bare.post("/api/search", json={"vector": [1, 2, 3]}), 400)

    form = {"files": [("photo", (file.name, file.read_bytes())) for file in files], "data": {"text": "boat"}}
    answer, searcher = client.post("/api/encode", **form).json(), Searcher(index)
    expected = searcher.encode([Query(text="boat"), *(Query(photo=load_photo(file)) for file in files)]).vectors
    assert np.allclose(answer["texts"] + answer["photos"], expected, atol=1e-4)
    assert answer["model"] == searcher.snapshot.identity["sha256"]


def test_ids_are_any_text(client, odd_ids):
    everything = ids(get(client, "search", q="boat", k=200))
    for name in odd_ids:
        assert everything - ids(get(client, "similar", id=name, k=200)) == {name}
        assert get(client, "photo", id=name).headers["content-type"] == "image/jpeg"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_file_name_need_not_be_utf8(small_index, serve, tmp_path):
    (tmp_path / "photos/0003.jpg").rename(tmp_path / "photos" / os.fsdecode(b"caf\xe9.jpg"))
    Index.build(tmp_path / "photos", small_index)
    client = serve(small_index)
    assert r"caf\udce9.jpg" in ids(get(client, "search", q="boat", words=True))
    for route in ("photo", "original", "image"):
        assert get(client, route, id=r"caf\udce9.jpg").status_code == 200
    assert get(client, "info").status_code == 200


def test_a_photo_is_upright_scaled_down_stripped_and_cacheable(client):
    response = get(client, "photo", id="turned.jpg", size=100)
    photo = Image.open(io.BytesIO(response.content))
    assert (photo.size, dict(photo.getexif()), b"private" in response.content) == ((60, 100), {}, False)
    assert client.get(response.url, headers={"If-None-Match": response.headers["etag"]}).status_code == 304


def test_an_original_is_the_file_itself_as_a_download(client, photos, odd_ids):
    response = get(client, "original", id="turned.jpg")
    assert (response.content, response.headers["content-type"]) == ((photos / "turned.jpg").read_bytes(), "image/jpeg")
    disposition = get(client, "original", id=odd_ids[0]).headers["content-disposition"]
    assert disposition == "attachment; filename*=UTF-8''a%20b%3Fc%3D1%26d%23e%252F%2B.jpg"
    assert get(client, "image", id=odd_ids[0]).json()["file"] == odd_ids[0]


def test_a_preview_is_a_small_jpeg(client):
    response = client.post("/api/preview", files={"photo": encoded(Image.new("RGB", (2048, 100), "red"), "TIFF")})
    preview = Image.open(io.BytesIO(response.content))
    assert (preview.format, preview.size) == ("JPEG", (1024, 50))


def test_only_indexed_photos_are_served(small_index, serve, tmp_path):
    client = serve(small_index)
    unindexed = shutil.copy(tmp_path / "photos/0003.jpg", tmp_path / "photos/later.jpg")
    for name in (
        "later.jpg",
        unindexed,
        "../photos/0003.jpg",
        "../index/index.json",
        client.base_url,
        "",
        "0003.jpg\0",
    ):
        for route in ("photo", "original", "image"):
            assert "There is no" in refusal(get(client, route, id=str(name)), 404)
    assert client.get("/page/%2e%2e/app.py").status_code == 404
    (tmp_path / "photos/0004.jpg").unlink()
    (tmp_path / "photos/0004.jpg").symlink_to(small_index / "index.json")
    for route in ("photo", "original"):
        assert "removed or damaged" in refusal(get(client, route, id="0004.jpg"), 404)


def test_head_gives_the_headers_of_get(client):
    for path in ("/", "/page/icon.svg", "/api/info", "/api/photo?id=0003.jpg", "/api/original?id=0003.jpg"):
        head, whole = client.head(path), client.get(path)
        assert (head.status_code, head.content) == (200, b"")
        assert int(head.headers["content-length"]) == len(whole.content)


@pytest.mark.parametrize(
    ("route", "parameters", "status", "message"),
    [
        ("search", {}, 422, "`q` is missing."),
        ("search", {"q": "  "}, 400, "at least one word"),
        ("search", {"q": "a" * 501}, 422, "`q` must be at most 500 characters long."),
        ("search", {"q": "boat", "not": "a" * 501}, 422, "Each value of `not` must be at most 500 characters long."),
        ("search", {"q": "boat", "k": 0}, 422, "`k` must be at least 1."),
        ("search", {"q": "boat", "k": 201}, 422, "`k` must be at most 200."),
        ("search", {"q": "boat", "k": "x", "words": "x"}, 422, "`k` must be a whole number. `words` must be true or"),
        ("search", {"q": "boat", "offset": 991}, 422, "may add up to 1,000 at most"),
        ("search", {"q": "boat", "min_score": "nan"}, 422, "`min_score` must be a finite number."),
        ("search", {"q": "boat", "rerank": "x"}, 422, "`rerank` must be 'graph' or 'phrases'."),
        ("search", {"q": "boat", "captions": True}, 422, "`captions` is not known to this route."),
        ("search", {"q": "boat", "where": "maker=/acme/x"}, 400, "maker"),
        ("search", {"q": "boat", "group_by": "maker"}, 400, "maker"),
        ("similar", {"id": "absent"}, 404, "no image 'absent'"),
        ("photo", {"id": "0003.jpg", "size": 2049}, 422, "`size` must be at most 2,048."),
        ("absent", {}, 404, "There is nothing at this address."),
    ],
)
def test_a_bad_request_gets_one_message(route, parameters, status, message, client):
    assert message in refusal(get(client, route, **parameters), status)


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("search", {"files": {"photo": b"x"}, "data": {"k": "3"}}, 422, "`k` is not known to this route."),
        ("preview", {"files": {"photo": b"x", "other": b"x"}}, 422, "`other` is not known to this route."),
        ("search", {"files": [("photo", b"x"), ("photo", b"y")]}, 422, "`photo` is given more than once."),
        ("search", {"data": {"photo": "dog.jpg"}}, 422, "`photo` must be a file"),
        ("search", {"content": "x", "headers": {"Content-Type": "multipart/form-data"}}, 400, "cannot be read"),
        ("search", {"content": "x", "headers": {"Content-Type": "multipart/form-data; boundary=b"}}, 400, "cannot be"),
        ("search", {"content": "{", "headers": {"Content-Type": "application/json"}}, 422, "body is not valid JSON."),
        ("search", {"json": [1]}, 422, "The body must be a JSON object."),
        ("search", {"json": {"vector": []}}, 422, "`vector` is empty."),
        ("search", {"json": {"vector": [1, "2"]}}, 422, "Each value of `vector` must be a number."),
        ("encode", {"json": {"text": "boat"}}, 422, "`text` is not known to this route."),
        ("encode", {"json": {"texts": ["boat"] * 65}}, 422, "`texts` may have at most 64 values."),
        ("encode", {"json": {"texts": []}}, 400, "nothing to encode"),
        ("encode?k=1", {"json": {"texts": ["boat"]}}, 422, "`k` is not known to this route."),
    ],
)
def test_a_bad_body_gets_one_message(route, body, status, message, client):
    assert message in refusal(client.post(f"/api/{route}", **body), status)


def test_a_phones_heic_can_be_uploaded(client, photos):
    heic = encoded(Image.open(photos / "0003.jpg"), "HEIF")
    assert upload(client, heic).json()["hits"][0]["id"] == "0003.jpg"


def test_an_upload_must_be_a_photo_of_bounded_size(client, photos):
    postscript, truncated = encoded(Image.new("L", (8, 8)), "EPS"), (photos / "0003.jpg").read_bytes()[:1500]
    for content in (b"", b"text", postscript, truncated):
        assert "not a readable photo" in refusal(upload(client, content), 415)
    assert "64,000,000 pixels" in refusal(upload(client, encoded(Image.new("1", (8001, 8000)), "PNG")), 413)
    assert "`photo` is missing." in refusal(client.post("/api/search"), 422)


@pytest.mark.parametrize("chunked", [False, True])
def test_an_upload_is_limited_whether_or_not_it_declares_its_length(chunked, client):
    whole = client.build_request("POST", "/api/search", files={"photo": bytes(MAX_UPLOAD_BYTES)})
    body = iter([whole.read()]) if chunked else whole.read()
    response = client.post("/api/search", content=body, headers={"Content-Type": whole.headers["content-type"]})
    assert ("content-length" in response.request.headers) != chunked
    assert "over 25 MB" in refusal(response, 413)


def test_an_index_says_what_it_can_do_and_refuses_the_rest(client, bare_index, serve, photos):
    bare, abilities = serve(bare_index), ("images", "has_photos", "reads_photos", "matches_words")
    assert [get(client, "info").json()[key] for key in abilities] == [44, True, True, True]
    assert [get(bare, "info").json()[key] for key in abilities] == [40, False, False, False]
    assert len(hits(get(bare, "similar", id="7"))) == 10
    assert "cannot read photos" in refusal(upload(bare, (photos / "0003.jpg").read_bytes()), 400)
    assert "TERAN" in refusal(get(bare, "search", q="boat", words=True), 400)
    assert "no photo of '7'" in refusal(get(bare, "photo", id="7"), 404)


def test_failures_name_the_servers_files_only_in_its_log(small_index, serve, tmp_path, caplog, monkeypatch):
    def absent(*_):
        raise TernError(f"{tmp_path} holds no extractor.")

    monkeypatch.setattr("tern.backbones.stored.load_backbone", absent)
    client, photos = serve(small_index), tmp_path / "photos"
    (photos / "0003.jpg").unlink()
    (photos / "0004.jpg").write_bytes(b"torn")
    details = [
        refusal(get(client, route, id=name), 404)
        for name in ("0003.jpg", "0004.jpg")
        for route in ("photo", "original")
    ]
    details.append(refusal(get(client, "similar", id="0005.jpg", captions=True), 400))
    details.append(refusal(upload(client, (photos / "0005.jpg").read_bytes()), 503))
    details.append(refusal(client.get("/health"), 503))
    answers = [get(client, "info"), get(client, "search", q="boat"), get(client, "image", id="0005.jpg")]
    details += [answer.raise_for_status().text for answer in answers]
    monkeypatch.setattr(Searcher, "search_each", absent)
    details.append(refusal(get(client, "search", q="boat"), 503))
    assert tmp_path.name not in "".join(details)
    assert caplog.text.count(f"{tmp_path} holds no extractor.") == 2


def test_an_upload_is_reranked_by_its_graph(serve, small_index, tiny_defaults):
    photos = small_index.with_name("photos")
    index = Index.build(photos, small_index, graphs=True)
    files = {"photo": (photos / "0004.jpg").read_bytes()}
    hits = serve(small_index).post("/api/search", params={"rerank": "graph"}, files=files).json()["hits"]
    assert [hit["graph"] for hit in hits] == [hit.graph for hit in index.search(photos / "0004.jpg", rerank="graph")]


def test_a_text_is_reranked_by_its_graph(serve, small_index, tiny_defaults, tern, tmp_path):
    try:
        find_spacy_model()
    except ParserUnavailable as error:
        pytest.skip(str(error))
    boxes = {
        "images": [{"id": n, "file_name": f"000{n}.jpg", "width": 9, "height": 9} for n in (3, 4, 5)],
        "categories": [{"id": 1, "name": "dog"}],
        "annotations": [{"image_id": n, "category_id": 1, "bbox": [x, 0, 3, 3]} for x, n in enumerate((4, 4, 5))],
    }
    (tmp_path / "boxes.json").write_text(json.dumps(boxes))
    tern("index", tmp_path / "photos", "--out", small_index, "--boxes", tmp_path / "boxes.json")
    index = Index.open(small_index)
    found = hits(get(serve(small_index), "search", q="two dogs", rerank="graph", words=True))
    assert {hit["id"]: hit["graph"]["score"] for hit in found} == {"0003.jpg": 0, "0004.jpg": 1, "0005.jpg": 0.5}
    expected = [(hit.id, pytest.approx(hit.score), hit.graph) for hit in index.search("two dogs", rerank="graph")]
    assert [(hit["id"], hit["score"], hit["graph"]) for hit in found] == expected
    assert all(hit["words"] for hit in found)
