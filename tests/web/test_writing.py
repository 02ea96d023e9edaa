import json

from tern.index.api import Index
from tests.web.calls import BEARER, add, delete, get, hits, ids, refusal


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


def patch(client, name, **body):
    return client.patch("/api/image", params={"id": name}, headers=BEARER, **body)


def edit_many(client, images, photos=()):
    files = [("images", (None, json.dumps(images))), *(("photo", photo) for photo in photos)]
    return client.post("/api/images", files=files, headers=BEARER)


def test_a_patch_changes_only_its_fields(writable, small_index):
    writable.headers.update(BEARER)
    before = get(writable, "image", id="0003.jpg").json()
    assert ids(get(writable, "search", q="boat", where="size>0")) == {"0003.jpg", "0004.jpg", "0005.jpg"}
    patch(writable, "0003.jpg", json={"fields": {"price": 12, "brand": "acme"}}).raise_for_status()
    answer = patch(writable, "0003.jpg", data={"fields": json.dumps({"price": 9.5, "size": None})})
    expected = {name: value for name, value in before["fields"].items() if name != "size"}
    expected |= {"price": 9.5, "brand": "acme"}
    assert answer.json() == before | {"fields": expected}
    assert Index.open(small_index).get("0003.jpg").fields == expected
    assert ids(get(writable, "search", q="boat", where="size>0")) == {"0004.jpg", "0005.jpg"}

    assert "no image 'absent'" in refusal(patch(writable, "absent", json={"fields": {"price": 1}}), 404)
    assert "of the kind number" in refusal(patch(writable, "0003.jpg", json={"fields": {"price": "/a/path"}}), 400)
    assert "nothing to change" in refusal(patch(writable, "0003.jpg", json={"fields": {}}), 422)
    assert "`fields` is missing" in refusal(patch(writable, "0003.jpg", json={"price": 1}), 422)


def test_many_images_are_added_and_updated_in_one_change(writable, small_index, photos):
    writable.headers.update(BEARER)
    uploads = [(name, (photos / name).read_bytes()) for name in ("0006.jpg", "0007.jpg")]
    images = [
        {"id": "a", "photo": "0007.jpg", "fields": {"price": 1, "note": "x" * 1_100_000}},
        {"id": "0003.jpg", "fields": {"price": 2}},
        {"id": "0004.jpg", "photo": "0006.jpg"},
    ]
    generation = json.loads((small_index / "index.json").read_text())["generation"]
    assert edit_many(writable, images, uploads).json() == {"added": 2, "updated": 1}
    assert json.loads((small_index / "index.json").read_text())["generation"] == generation + 1
    originals = [get(writable, "original", id=name).content for name in ("0004.jpg", "a")]
    assert originals == [content for _, content in uploads]

    prices = [{"id": name, "fields": {"price": 7}} for name in ("a", "0005.jpg")]
    assert writable.post("/api/images", json={"images": prices}).json() == {"added": 0, "updated": 2}
    found = {hit["id"]: hit["fields"] for hit in hits(get(writable, "search", q="boat"))}
    assert {name: fields.get("price") for name, fields in found.items()} == {
        "a": 7,
        "0003.jpg": 2,
        "0004.jpg": None,
        "0005.jpg": 7,
    }
    assert "width" in found["0003.jpg"]


def test_one_bad_image_among_many_changes_nothing(writable, small_index, photos):
    photo, state = ("a.jpg", (photos / "0006.jpg").read_bytes()), (small_index / "index.json").read_bytes()
    good = [{"id": "a", "photo": "a.jpg"}, {"id": "0003.jpg", "fields": {"price": 1}}]
    for bad, uploads, status, message in [
        ([{"id": "absent", "fields": {"price": 1}}], [], 404, "no image 'absent'"),
        ([{"id": "0004.jpg", "fields": {"price": "dear"}}], [], 400, "'dear' is of the kind text"),
        ([{"id": "a", "fields": {"price": 1}}], [], 400, "given twice"),
        ([{"id": "b", "photo": "b.jpg"}], [("b.jpg", b"text")], 415, "because of 'b'"),
        ([{"id": "b", "photo": "b.jpg"}], [], 422, "No photo has the file name 'b.jpg'"),
        ([], [("b.jpg", photo[1])], 422, "No image has 'b.jpg' as its `photo`"),
        ([], [photo], 422, "Two photos have the file name 'a.jpg'"),
        ([{"id": "b"}], [], 422, "nothing to change in 'b'"),
        ([{"id": 17}], [], 422, "`images[2].id` must be text."),
        ([{"id": "b"}] * 999, [], 422, "`images` may have at most 1,000 values."),
    ]:
        assert message in refusal(edit_many(writable, good + bad, [photo, *uploads]), status)
    assert (small_index / "index.json").read_bytes() == state
