import re
import shutil
from itertools import combinations

import pytest
from playwright.sync_api import expect, sync_playwright

from tern.index.api import Index

expect.set_options(timeout=30_000)

DROP = """([bytes, name]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """A narrow page, on which a script error or a breach of the content policy fails the test."""
    page, faults = browser.new_page(viewport={"width": 390, "height": 800}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    yield page
    page.close()
    assert not faults


def hits(client, route, **parameters):
    return client.get(f"/api/{route}", params={"k": 40} | parameters).json()["hits"]


def assert_shows(page, expected):
    expect(page.locator(".tile")).to_have_count(len(expected))
    expect(page.locator(".tile").first).to_have_attribute("title", expected[0]["id"])
    expect(page.locator("body.busy")).to_have_count(0)
    shown = page.locator(".tile").evaluate_all("tiles => tiles.map(tile => tile.title)")
    assert shown == [hit["id"] for hit in expected]


def overlap(a, b):
    sides = (("x", "width"), ("y", "height"))
    return all(min(a[at] + a[size], b[at] + b[size]) - max(a[at], b[at]) > 0.5 for at, size in sides)


def test_search_more_like_this_and_history(page, client, odd_ids):
    page.goto(str(client.base_url))
    expect(page.get_by_role("heading")).to_have_text("Search 44 photos")
    page.get_by_role("searchbox").fill("red <i>boat")
    page.keyboard.press("Enter")
    assert_shows(page, hits(client, "search", q="red <i>boat"))
    expect(page.locator(".tile .loaded").first).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.get_by_role("button", name="Show more").click()
    everything = hits(client, "search", q="red <i>boat", k=80)
    assert_shows(page, everything)

    for name in odd_ids:
        page.get_by_role("listitem").filter(has=page.get_by_title(name)).get_by_text("More like this").click()
        assert_shows(page, hits(client, "similar", id=name))
        expect(page.locator("#example-name")).to_have_text(name)
        page.go_back()
        assert_shows(page, everything)
    expect(page.get_by_role("searchbox")).to_have_value("red <i>boat")
    page.go_forward()
    page.reload()
    assert_shows(page, hits(client, "similar", id=odd_ids[-1]))


def test_each_word_is_drawn_on_its_region(page, client):
    text = "red dog and white cat and red dog and green bird boat horse tree"
    found = hits(client, "search", q=text, k=44, words=True)
    place = [hit["id"] for hit in found].index("turned.jpg")
    matches = found[place]["words"]
    page.goto(str(client.base_url.copy_with(params={"q": text, "k": 44})))
    page.locator("#words").get_by_text("cat").click()
    expect(page.locator(".tile .box")).to_have_count(44)

    page.locator(".tile").nth(place - 1).press("Enter")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#viewer-name")).to_have_text("turned.jpg")
    expect(page.locator("#stage .loaded")).to_be_visible()
    photo = page.locator("#stage img").bounding_box()
    assert photo["width"] / photo["height"] == pytest.approx(120 / 200, abs=0.01)
    drawn = set()
    for box, label in zip(page.locator("#stage .box").all(), page.locator("#stage .label").all(), strict=True):
        x, y, width, height = (box.bounding_box()[key] for key in ("x", "y", "width", "height"))
        x, y = x - photo["x"], y - photo["y"]
        shares = [x / photo["width"], y / photo["height"], (x + width) / photo["width"], (y + height) / photo["height"]]
        words = {match["word"] for match in matches if match["box"] == pytest.approx(shares, abs=0.005)}
        assert set(label.inner_text().split(" · ")) == words
        drawn |= words
    assert drawn == set(text.split())
    labels = [label.bounding_box() for label in page.locator("#stage .label").all()]
    assert len(labels) > 1
    assert not any(overlap(*pair) for pair in combinations(labels, 2))

    page.locator("#viewer-words").get_by_text("horse").press("Enter")
    expect(page.locator("#stage .label")).to_have_text(["horse"])
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_a_dropped_or_picked_photo_finds_images_and_captions(page, client, photos):
    page.goto(str(client.base_url))
    page.evaluate(DROP, [list((photos / "0007.jpg").read_bytes()), "mine.jpg"])
    expect(page.locator(".tile").first).to_have_attribute("title", "0007.jpg")
    page.get_by_role("button", name="Captions").click()
    expect(page.get_by_role("listitem").first).to_contain_text("<b>boat</b>")

    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Search by a photo").click()
    chooser.value.set_files(photos / "metadata.jsonl")
    expect(page.get_by_role("alert")).to_contain_text("not a readable photo")
    page.go_back()
    expect(page.get_by_role("listitem")).to_have_count(40)
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("Drop it here again")


def test_without_photos_ids_are_shown_and_a_lost_server_is_reported(page, bare_index, serve):
    client = serve(bare_index)
    page.goto(str(client.base_url.copy_with(params={"q": "red dog"})))
    expect(page.locator(".tile")).to_have_text([hit["id"] for hit in hits(client, "search", q="red dog")])
    expect(page.locator("#pick")).to_be_hidden()
    expect(page.locator("#matching")).to_be_hidden()
    page.route(re.compile("/api/"), lambda route: route.abort())
    page.get_by_role("searchbox").press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")


def test_reranking_draws_both_graphs(page, serve, own_index, tiny_defaults, client):
    assert "--graphs" in client.get("/api/search", params={"q": "a", "rerank": "graph"}).json()["detail"]
    Index.build(own_index.with_name("photos"), own_index, graphs=True)
    client = serve(own_index)
    page.goto(f"{client.base_url}/?like=0003.jpg")
    page.get_by_role("switch").check()
    expect(page).to_have_url(re.compile("rerank=graph"))
    expected = hits(client, "similar", id="0003.jpg", rerank="graph")
    assert_shows(page, expected)
    page.locator(".tile").first.click()
    graph = expected[0]["graph"]
    expect(page.locator("#viewer-facts")).to_contain_text(f"graph {graph['score']:.2f}")
    expect(page.locator(".pane .loaded")).to_have_count(2)
    expect(page.locator(".pane circle")).to_have_count(len(graph["query_objects"]) + len(graph["objects"]))
    expect(page.locator("#viewer-words button")).to_have_count(len(graph["matches"]))
    page.locator("#viewer-words button").first.click()
    expect(page.locator(".pane .label")).to_have_text([f"1 {graph['matches'][0]['class']}"] * 2)
    page.get_by_role("dialog").get_by_text("More like this").click()
    expect(page).to_have_url(re.compile(f"like={expected[0]['id']}&rerank=graph"))
