import io
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from tern.errors import TernError
from tern.evaluation.relevance import ParserUnavailable
from tern.index.api import Index
from tern.index.search import Request, Searcher
from tern.language.spacy_model import find_spacy_model
from tern.web.schema import MAX_UPLOAD_BYTES


def get(client, route, **parameters):
    return client.get(f"/api/{route}", params=parameters)


def upload(client, content, **parameters):
    return client.post("/api/search", params=parameters, files={"photo": ("query.jpg", content)})


def hits(response):
    assert response.status_code == 200, response.text
    return response.json()["hits"]


def ids(response):
    return {hit["id"] for hit in hits(response)}


def refusal(response, status):
    assert response.status_code == status, response.text
    return response.json()["detail"]


def as_json(found):
    """The library's hits as the API should give them: without their paths."""
    captions = [{"caption": hit.caption} if hit.caption else {} for hit in found]
    return [{"id": hit.id, "score": pytest.approx(hit.score), **own} for hit, own in zip(found, captions, strict=True)]


def encoded(photo, kind):
    photo.save(file := io.BytesIO(), kind)
    return file.getvalue()


def test_the_description_lists_the_routes_and_the_pages_that_need_a_cdn_are_off(client):
    paths = client.get("/openapi.json").json()["paths"]
    routes = {f"{method} {path}": route["responses"] for path in paths for method, route in paths[path].items()}
    assert set(routes) == {"get /api/info", "get /api/search", "post /api/search", "get /api/similar", "get /api/photo"}
    assert routes["get /api/search"]["200"]["content"]["application/json"]["schema"]["$ref"].endswith("/Results")
    assert {status for responses in routes.values() for status in responses} == {"200", "4XX", "5XX"}
    assert [client.get(page).status_code for page in ("/docs", "/redoc")] == [404, 404]


def test_a_text_gets_the_librarys_hits_and_words(client, index):
    searcher = Searcher(index)
    (expected,) = searcher.search(["Red boat"], Request(k=5))
    assert hits(get(client, "search", q="Red boat", k=5)) == as_json(expected)
    matches = searcher.word_matches("Red boat", [hit.id for hit in expected])
    assert [hit["words"] for hit in hits(get(client, "search", q="Red boat", k=5, words=True))] == [
        [{"word": match.word, "box": list(match.box), "cosine": pytest.approx(match.cosine)} for match in own]
        for own in matches
    ]


@pytest.mark.parametrize("captions", [False, True])
def test_a_photo_or_an_id_gets_the_librarys_hits(captions, client, index, photos):
    searcher, photo = Searcher(index), photos / "turned.jpg"
    (expected,) = searcher.search([photo], Request(captions=captions))
    assert hits(upload(client, photo.read_bytes(), captions=captions)) == as_json(expected)
    expected = searcher.similar("turned.jpg", Request(captions=captions))
    assert hits(get(client, "similar", id="turned.jpg", captions=captions)) == as_json(expected)


def test_ids_are_any_text(client, odd_ids):
    everything = ids(get(client, "search", q="boat", k=200))
    for name in odd_ids:
        assert everything - ids(get(client, "similar", id=name, k=200)) == {name}
        assert get(client, "photo", id=name).headers["content-type"] == "image/jpeg"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_file_name_need_not_be_utf8(own_index, serve, tmp_path):
    (tmp_path / "photos/0003.jpg").rename(tmp_path / "photos" / os.fsdecode(b"caf\xe9.jpg"))
    Index.build(tmp_path / "photos", own_index)
    client = serve(own_index)
    assert r"caf\udce9.jpg" in ids(get(client, "search", q="boat", words=True))
    assert get(client, "photo", id=r"caf\udce9.jpg").status_code == 200


def test_a_photo_is_upright_scaled_down_stripped_and_cacheable(client):
    response = get(client, "photo", id="turned.jpg", size=100)
    photo = Image.open(io.BytesIO(response.content))
    assert (photo.size, dict(photo.getexif()), b"private" in response.content) == ((60, 100), {}, False)
    assert client.get(response.url, headers={"If-None-Match": response.headers["etag"]}).status_code == 304


def test_only_indexed_files_are_served(own_index, serve, tmp_path):
    client = serve(own_index)
    unindexed = shutil.copy(tmp_path / "photos/0003.jpg", tmp_path / "photos/later.jpg")
    for name in ("later.jpg", unindexed, "../photos/0003.jpg", "../index/index.json", client.base_url, ""):
        assert "There is no photo" in refusal(get(client, "photo", id=str(name)), 404)
    assert client.get("/page/%2e%2e/app.py").status_code == 404


@pytest.mark.parametrize(
    ("route", "parameters", "status", "message"),
    [
        ("search", {}, 422, "q: Field required"),
        ("search", {"q": "  "}, 400, "at least one word"),
        ("search", {"q": "a" * 501}, 422, "at most 500 characters"),
        ("search", {"q": "boat", "k": 0}, 422, "k: Input should be greater than or equal to 1"),
        ("search", {"q": "boat", "k": 201}, 422, "k: Input should be less than or equal to 200"),
        ("search", {"q": "boat", "captions": True}, 422, "captions: Extra inputs are not permitted"),
        ("similar", {"id": "absent"}, 404, "no image 'absent'"),
        ("photo", {"id": "0003.jpg", "size": 2049}, 422, "size: Input should be less than or equal to 2048"),
    ],
)
def test_a_bad_request_gets_one_message(route, parameters, status, message, client):
    assert message in refusal(get(client, route, **parameters), status)


def test_a_phones_heic_can_be_uploaded(client, photos):
    heic = encoded(Image.open(photos / "0003.jpg"), "HEIF")
    assert upload(client, heic).json()["hits"][0]["id"] == "0003.jpg"


def test_an_upload_must_be_a_photo_of_bounded_size(client, photos):
    postscript, truncated = encoded(Image.new("L", (8, 8)), "EPS"), (photos / "0003.jpg").read_bytes()[:1500]
    for content in (b"", b"text", postscript, truncated):
        assert "not a readable photo" in refusal(upload(client, content), 415)
    assert "64,000,000 pixels" in refusal(upload(client, encoded(Image.new("1", (8001, 8000)), "PNG")), 413)
    assert "photo: Field required" in refusal(client.post("/api/search"), 422)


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


def test_failures_name_the_servers_files_only_in_its_log(own_index, serve, tmp_path, caplog, monkeypatch):
    def absent(*_):
        raise TernError(f"{tmp_path} holds no extractor.")

    client, photos = serve(own_index), tmp_path / "photos"
    monkeypatch.setattr("tern.backbones.image.load_backbone", absent)
    (photos / "0003.jpg").unlink()
    (photos / "0004.jpg").write_bytes(b"torn")
    details = [refusal(get(client, "photo", id=name), 404) for name in ("0003.jpg", "0004.jpg")]
    details.append(refusal(get(client, "similar", id="0005.jpg", captions=True), 400))
    details.append(refusal(upload(client, (photos / "0005.jpg").read_bytes()), 503))
    manifest = (own_index / "index.json").read_bytes()
    (own_index / "index.json").write_bytes(manifest[:20])
    details.append(refusal(get(client, "search", q="boat"), 503))
    assert tmp_path.name not in "".join(details)
    assert f"{own_index} is damaged" in caplog.text
    (own_index / "index.json").write_bytes(manifest)
    assert len(hits(get(client, "search", q="boat"))) == 3


def test_eight_clients_get_the_answers_of_one(index, serve, photos):
    client = serve(index)  # a new one, so that the clients also race to load the extractor

    def answers(number):
        name = f"{number + 3:04}.jpg"
        responses = (
            upload(client, (photos / name).read_bytes()),
            get(client, "search", q=f"red boat {'x' * number}", words=True),
            get(client, "similar", id=name),
            get(client, "photo", id=name),
        )
        return [response.raise_for_status().content for response in responses]

    with ThreadPoolExecutor(8) as clients:
        together = list(clients.map(answers, range(16)))
    assert together == [answers(number) for number in range(16)]


def test_while_an_index_is_updated_each_answer_is_of_the_old_or_the_new(own_index, serve, tmp_path):
    client = serve(own_index)
    old, new = {"0003.jpg", "0004.jpg", "0005.jpg"}, {"new.jpg", "0004.jpg", "0005.jpg"}
    (tmp_path / "photos/0003.jpg").rename(tmp_path / "photos/new.jpg")
    seen = [ids(get(client, "search", q="boat"))]
    with ThreadPoolExecutor(1) as writer:
        update = writer.submit(Index.build, tmp_path / "photos", own_index)
        while not update.done():
            seen.append(ids(get(client, "search", q="boat", words=True)))
        update.result()
    seen.append(ids(get(client, "search", q="boat")))
    assert (seen[0], seen[-1]) == (old, new)
    assert seen == [old] * seen.count(old) + [new] * seen.count(new)
    assert get(client, "photo", id="new.jpg").status_code == 200


def test_an_upload_is_reranked_by_its_graph(serve, own_index, tiny_defaults):
    photos = own_index.with_name("photos")
    index = Index.build(photos, own_index, graphs=True)
    files = {"photo": (photos / "0004.jpg").read_bytes()}
    hits = serve(own_index).post("/api/search", params={"rerank": "graph"}, files=files).json()["hits"]
    assert [hit["graph"] for hit in hits] == [hit.graph for hit in index.search(photos / "0004.jpg", rerank="graph")]


def test_a_text_is_reranked_by_its_graph(serve, own_index, tiny_defaults, tern, tmp_path):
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
    tern("index", tmp_path / "photos", "--out", own_index, "--boxes", tmp_path / "boxes.json")
    index = Index.open(own_index)
    found = hits(get(serve(own_index), "search", q="two dogs", rerank="graph", words=True))
    assert {hit["id"]: hit["graph"]["score"] for hit in found} == {"0003.jpg": 0, "0004.jpg": 1, "0005.jpg": 0.5}
    expected = [(hit.id, pytest.approx(hit.score), hit.graph) for hit in index.search("two dogs", rerank="graph")]
    assert [(hit["id"], hit["score"], hit["graph"]) for hit in found] == expected
    assert all(hit["words"] for hit in found)
