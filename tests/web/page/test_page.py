import re
from itertools import combinations

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.web.calls import eventually
from tests.web.page.browser import audit, swipe
from tests.web.page.shop import LONG_NAME, OBJECTS, PERSON_LEFT, SHOP_SIZE, shop_row
from tests.web.page.steps import DROP, assert_shows, assert_views, button, details, hits, is_phone, visit

pytestmark = pytest.mark.slow


def overlap(a, b):
    sides = (("x", "width"), ("y", "height"))
    return all(min(a[at] + a[size], b[at] + b[size]) - max(a[at], b[at]) > 0.5 for at, size in sides)


def objects_of(hit):
    return OBJECTS[int(hit["fields"]["price"]) % len(OBJECTS)]


def test_odd_texts_and_ids_stay_text_through_the_history(phone, client, odd_ids):
    page = phone
    visit(page, client)
    expect(page.get_by_role("heading", level=2)).to_have_text("Search 44 photos")
    page.get_by_role("searchbox").fill("red <i>boat")
    page.keyboard.press("Enter")
    button(page, "Show more").click()
    everything = hits(client, "search", q="red <i>boat", k=80)
    assert_shows(page, everything)
    expect(page.locator("#more")).to_be_hidden()

    for name in odd_ids:
        page.get_by_role("listitem").filter(has=page.get_by_title(name)).get_by_text("More like this").click()
        assert_shows(page, hits(client, "similar", id=name))
        expect(page.locator("#example-name")).to_have_text(name)
        page.go_back()
        assert_shows(page, everything)
    expect(page.get_by_role("searchbox")).to_have_value("red <i>boat")


def test_each_word_is_drawn_on_its_region(phone, client):
    page = phone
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
    audit(page, "words")

    page.locator("#viewer-words").get_by_text("horse").press("Enter")
    expect(page.locator("#stage .label")).to_have_text(["horse"])
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_without_photos_ids_are_shown(phone, bare_index, serve):
    client = serve(bare_index)
    visit(phone, client, q="red dog")
    expect(phone.locator(".tile")).to_have_text([hit["id"] for hit in hits(client, "search", q="red dog")])
    phone.locator(".tile").first.click()
    expect(phone.get_by_role("dialog")).to_be_visible()
    for absent in ("#pick", "#matching", "#reranking", "#original"):
        expect(phone.locator(absent)).to_be_hidden()


def test_a_shared_photo_shows_its_file_fields_and_original(page, shop, shop_files):
    visit(page, shop, q="red boat", where="price>100", open=LONG_NAME)  # which is not among the results
    assert_views(page, {"id": LONG_NAME})
    folder, _, name = LONG_NAME.rpartition("/")
    expected = {"Name": name, "Folder": folder, "brand": "acme", "price": "0.5", "in stock": "true", "sku": "sku-0"}
    assert details(page).items() >= expected.items()
    assert page.locator("#about").evaluate("about => about.scrollWidth <= about.clientWidth")
    audit(page, "details")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download original").click()
    assert download.value.suggested_filename == name
    assert download.value.path().read_bytes() == (shop_files / "photos" / LONG_NAME).read_bytes()
    button(page, "Close").click()
    expect(page).not_to_have_url(re.compile("open="))
    expect(page.locator(".tile")).to_have_count(10)


def test_reload_and_back_keep_the_place(page, shop):
    found = hits(shop, "search", q="red boat", k=80)
    visit(page, shop, q="red boat")
    button(page, "Show more").click()
    tile = page.locator(".tile").nth(60)
    tile.click()
    assert_views(page, found[60])
    place = pytest.approx(tile.bounding_box()["y"], abs=1)
    assert page.evaluate("scrollY") > 1000

    page.reload()
    assert_views(page, found[60])
    page.go_back()
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert_shows(page, found)
    assert tile.bounding_box()["y"] == place
    page.go_forward()
    button(page.get_by_role("dialog"), "More like this").click()
    assert_shows(page, hits(shop, "similar", id=found[60]["id"]))
    assert page.evaluate("scrollY") == 0
    page.go_back()
    assert_views(page, found[60])
    assert tile.bounding_box()["y"] == place

    page.keyboard.press("Escape")
    expect(page).not_to_have_url(re.compile("open="))
    page.evaluate("scrollTo(0, 1234)")
    eventually(lambda: page.evaluate("history.state.scroll") == 1234)
    expect(page.locator("#viewer")).to_be_hidden()
    page.reload()
    assert_shows(page, found)
    page.get_by_role("searchbox").press_sequentially("red")
    assert page.evaluate("scrollY") == 1234


def test_steps_and_swipes_go_past_the_loaded_results_up_to_the_limit(page, shop):
    info = shop.get("/api/info").json()
    page.route(re.compile("/api/info"), lambda route: route.fulfill(json=info | {"limits": info["limits"] | limits}))
    limits, found = {"k": 25, "depth": 42}, hits(shop, "search", q="red boat", k=42)
    visit(page, shop, q="red boat")
    page.locator(".tile").first.click()
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#viewer-facts")).to_contain_text("1 of 40+")
    button(page, "Close").click()
    page.locator(".tile").nth(38).click()
    for _ in range(2):
        page.keyboard.press("ArrowRight")
    assert_views(page, found[40])
    expect(page.locator("#viewer-facts")).to_contain_text("41 of 42")
    expect(page.locator(".tile").nth(40)).to_be_in_viewport()
    if is_phone(page):
        for across, place in ((-120, 41), (120, 40), (20, 40)):
            swipe(page, across)
            assert_views(page, found[place])
    button(page, "Next").click()
    expect(button(page, "Next")).to_be_disabled()
    page.keyboard.press("ArrowRight")
    assert_views(page, found[41])

    page.go_back()
    expect(page.locator(".tile").nth(41)).to_be_focused()
    expect(page.locator(".tile").nth(41)).to_be_in_viewport()
    expect(page).to_have_url(re.compile("k=42$"))
    assert_shows(page, found)
    expect(page.locator("#status")).to_contain_text(f"The best 42 of {SHOP_SIZE} images. A search goes no deeper")
    expect(page.locator("#more")).to_be_hidden()


def test_failures_keep_the_results_and_can_be_tried_again(page, shop):
    found, search = hits(shop, "search", q="red boat", k=SHOP_SIZE), re.compile("/api/search")
    photo = re.compile(f"/api/photo.*{found[1]['id'][-8:]}")
    page.route(photo, lambda route: route.fulfill(status=404))
    visit(page, shop, q="red boat")
    expect(page.locator(".tile").nth(1)).to_contain_text("This photo cannot be loaded.")
    page.locator(".tile").nth(1).click()
    expect(page.locator("#stage").get_by_role("alert")).to_have_text("This photo cannot be loaded.")
    audit(page, "no-photo")
    page.unroute(photo)
    button(page, "Try again").click()
    assert_views(page, found[1])
    button(page, "Close").click()

    page.route(search, lambda route: route.abort())
    button(page, "Show more").click()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    expect(button(page, "Try again")).to_be_in_viewport(ratio=1)
    assert_shows(page, found[:40])
    audit(page, "down")
    page.unroute(search)
    button(page, "Try again").click()
    assert_shows(page, found[:80])
    expect(page.get_by_role("alert")).to_have_count(0)

    page.clock.install()
    waiting = []
    page.route(search, lambda route: waiting.append(route))
    with page.expect_request(search):
        button(page, "Show more").click()
    page.clock.fast_forward(31_000)
    expect(page.get_by_role("alert")).to_contain_text("The server did not answer in 30 seconds.")
    assert_shows(page, found[:80])
    page.unroute(search)

    page.get_by_role("searchbox").fill("x" * 501)
    page.get_by_role("searchbox").press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The text is over 500 characters. Shorten it.")


def test_reranking_says_what_moved_and_why(page, shop, spacy_model):
    text = "a person left of a car"
    before = hits(shop, "search", q=text, k=SHOP_SIZE)
    after = hits(shop, "search", q=text, rerank="graph")
    assert all((hit["graph"]["edge"] == 1) == (objects_of(hit) == PERSON_LEFT) for hit in after)
    visit(page, shop, q="a red boat")
    page.get_by_role("searchbox").fill(text)  # typed, and not yet searched for
    page.get_by_role("switch").check()
    assert_shows(page, after)
    expect(page.get_by_role("searchbox")).to_have_value(text)
    expect(page.locator("#reranked")).to_contain_text("Looking for: person, car, person left of car.")

    ranks, reasons = [[hit["id"] for hit in before].index(hit["id"]) + 1 for hit in after], []
    differences = ["all found", "person not left of car", "missing car", "missing person, car", "missing person, car"]
    for rank, (was, hit) in enumerate(zip(ranks, after, strict=True), 1):
        moved = "not moved" if was == rank else f"{'up' if was > rank else 'down'} from {was}"
        reasons.append(f"{moved} · {differences[OBJECTS.index(objects_of(hit))]}")
    assert ranks != sorted(ranks)
    expect(page.locator(".reason")).to_have_text(reasons)
    audit(page, "reranked")

    place = next(place for place, reason in enumerate(reasons) if reason.endswith("missing car"))
    page.locator(".tile").nth(place).click()
    button(page, "detected: person").click()
    expect(page.locator("#stage .label")).to_have_text(["person", "person"])
    score = before[ranks[place] - 1]["score"]
    expected = {"Found": "2 people", "Differences": "missing car", "Model's score": f"{score:.3f}"}
    assert details(page).items() >= expected.items()

    visit(page, shop, q="running quickly", rerank="graph")
    expect(page.locator("#reranked")).to_contain_text("no English noun phrase")
    assert_shows(page, hits(shop, "search", q="running quickly", rerank="phrases"))

    found = hits(shop, "similar", id="0002.jpg", rerank="graph")  # of two people
    pair = next(hit for hit in found if objects_of(hit) == OBJECTS[2])
    visit(page, shop, like="0002.jpg", rerank="graph", open=pair["id"])
    expect(page.locator(".pane .loaded")).to_have_count(2)
    assert sorted(page.locator(".pane .label").all_inner_texts()) == ["person A"] * 2 + ["person B"] * 2
    expect(page.get_by_role("list", name="Legend")).to_contain_text("without a match")
    audit(page, "graphs")
    button(page, "person B").click()
    expect(page.locator(".pane .label")).to_have_text(["person B"] * 2)


def test_a_long_reranked_list_is_the_one_that_pages_gave(phone, shop):
    pages = [hits(shop, "similar", id="0002.jpg", rerank="graph", offset=offset) for offset in (0, 40, 80)]
    visit(phone, shop, like="0002.jpg", rerank="graph", k=120)
    assert_shows(phone, [hit for page_hits in pages for hit in page_hits])
    expect(phone.get_by_text("too far down to be reranked")).to_have_count(SHOP_SIZE - 1 - 100)


def test_a_chosen_photo_joins_a_text_and_its_captions_lead_to_photos(page, shop, shop_files, tmp_path):
    def by_photo(**parameters):
        files = {"photo": (tmp_path / "mine.tiff").read_bytes()}
        return shop.post("/api/search", params={"k": 40} | parameters, files=files).json()["hits"]

    Image.open(shop_files / "photos" / "0007.jpg").save(tmp_path / "mine.tiff")
    visit(page, shop)
    expect(button(page, "Choose a photo")).to_be_visible()
    audit(page, "welcome")
    with page.expect_file_chooser() as chooser:
        button(page, "Choose a photo" if is_phone(page) else "Search by a photo").click()
    chooser.value.set_files(tmp_path / "mine.tiff")
    assert_shows(page, by_photo())
    expect(page.locator("#example-photo img")).to_have_js_property("naturalWidth", 224)
    page.get_by_role("searchbox").fill("black dog")
    page.get_by_role("searchbox").press("Enter")
    assert by_photo(q="black dog") != by_photo()
    assert_shows(page, by_photo(q="black dog"))
    audit(page, "photo-and-text")
    button(page, "Captions").click()
    captions = by_photo(captions=True)
    expect(page.locator(".captions li")).to_contain_text([hit["caption"].strip() for hit in captions])
    page.get_by_role("searchbox").press("Enter")  # the words were kept, and find only images
    assert_shows(page, by_photo(q="black dog"))
    button(page, "Remove the photo").click()
    assert_shows(page, hits(shop, "search", q="black dog"))
    expect(page.locator("#example")).to_be_hidden()

    page.evaluate(DROP, [list((tmp_path / "mine.tiff").read_bytes()), "dropped.tiff"])
    assert_shows(page, by_photo(q="black dog"))
    expect(page.get_by_role("searchbox")).to_have_value("black dog")
    button(page, "Captions").click()
    expect(page.locator(".captions li")).to_have_count(len(captions))
    audit(page, "captions")
    page.locator("#results").get_by_role("link").nth(2).click()
    assert_views(page, {"id": captions[2]["image"]})

    page.route(re.compile("/api/"), lambda route: route.abort())  # the bar follows the query, whatever the server does
    button(page, "More like this").click()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    expect(page.locator("#example-name")).to_have_text(captions[2]["image"])
    page.unroute_all()
    page.evaluate(DROP, [list((tmp_path / "mine.tiff").read_bytes()), "again.tiff"])
    expect(page.locator("#example-name")).to_have_text("again.tiff")
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("Choose it again")


def test_reranking_counts_objects_and_says_that_words_replace_a_photos(phone, shop, spacy_model):
    def differences():
        expect(page.locator("body.busy")).to_have_count(0)
        return {reason.partition(" · ")[2] for reason in page.locator(".reason").all_inner_texts()}

    page = phone
    visit(page, shop, q="three dogs", rerank="graph")
    expect(page.locator("#reranked")).to_contain_text("Looking for: 3 dogs.")
    assert differences() == {"1 of 3 dogs", "missing 3 dogs"}
    audit(page, "counts")
    visit(page, shop, q="a person right of a car", rerank="graph", where="price<1")  # the person is on the left
    expect(page.locator("#reranked")).to_contain_text("person right of car")
    assert differences() == {"person not right of car"}
    too_many = {"query_objects": [{"class": "bus", "count": 2}], "matches": [{"class": "bus"}] * 3}
    describe = "async (graph) => (await import('/page/reasons.js')).differences(graph)"
    assert page.evaluate(describe, too_many) == ["3 buses, not 2"]

    visit(page, shop, like="0002.jpg", rerank="graph")
    expect(page.locator("#reranked")).to_have_text(re.compile("^Looking for: 2 people."))
    assert differences() >= {"all found", "1 of 2 people"}
    page.get_by_role("searchbox").fill("in red")
    page.keyboard.press("Enter")
    expect(page.locator("#reranked")).to_contain_text("Remove them to rerank by the photo's objects.")
    audit(page, "reranked-by-words")


def test_failed_thumbnails_recover_unasked(phone, shop):
    page, photos = phone, re.compile("/api/photo")
    page.route(photos, lambda route: route.abort())
    visit(page, shop, q="red boat", where="price<4")
    expect(page.get_by_text("This photo cannot be loaded.")).to_have_count(4)
    with page.expect_request(photos):  # a first retry fails too
        pass
    page.unroute(photos)
    expect(page.locator(".tile .loaded")).to_have_count(4)
    expect(page.get_by_text("This photo cannot be loaded.")).to_have_count(0)


def test_a_refused_upload_leaves_the_search_as_it_was(page, shop):
    visit(page, shop, like="0002.jpg", q="red")
    found = hits(shop, "similar", id="0002.jpg", q="red")
    assert_shows(page, found)
    page.evaluate(DROP, [list(b"text"), "notes.jpg"])
    expect(page.get_by_role("alert")).to_contain_text("notes.jpg was not used. The file is not a readable photo")
    assert_shows(page, found)
    expect(page.locator("#example-name")).to_have_text("0002.jpg")
    audit(page, "refused")
    page.get_by_role("searchbox").fill("boat")
    page.get_by_role("searchbox").press("Enter")
    assert_shows(page, hits(shop, "similar", id="0002.jpg", q="boat"))
    expect(page.get_by_role("alert")).to_have_count(0)


def test_an_open_photo_shows_its_own_captions(page, shop):
    found = hits(shop, "search", q="red boat")
    visit(page, shop, q="red boat")
    page.locator(".tile").first.click()
    for hit in found[:2]:
        assert_views(page, hit)
        expect(page.locator(".own-captions li")).to_have_text([shop_row(int(hit["fields"]["price"]))["caption"]])
        page.keyboard.press("ArrowRight")
    expect(page.locator(".own-captions li")).to_have_count(1)
    audit(page, "own-captions")
