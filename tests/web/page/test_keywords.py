import csv
import re
import shutil

import pytest
from playwright.sync_api import expect

from tern import Index
from tests.web.page.browser import audit
from tests.web.page.steps import assert_shows, button, hits, visit

pytestmark = pytest.mark.slow

TITLES = [
    "Acme WH-1000XM4 wireless headphones with a name that is too long for any tile",
    "<b>Red</b> boat",
    "Blue kite",
    "",
]
SPOKEN = {"photos": "by the photo", "words": "by the words", "both": "by the photo and the words"}


def test_a_text_matches_photos_words_or_both_and_hits_say_which(page, photos, index, serve, tmp_path):
    rows = [(shutil.copy(photos / f"000{number}.jpg", tmp_path), name) for number, name in enumerate(TITLES, 3)]
    with (tmp_path / "shop.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([("image", "product"), *rows])
    Index.build(tmp_path / "shop.csv", tmp_path / "index", model=index / "model", text_fields=["product"])
    client, text = serve(tmp_path / "index"), "red wh1000xm4"

    visit(page, client, q=text)
    found = hits(client, "search", q=text)
    assert_shows(page, found)
    expect(page.locator(".name")).to_have_text([hit["fields"]["product"] for hit in found if hit["fields"]])
    expect(page.locator(".reason")).to_have_text([SPOKEN[hit["matched"]] for hit in found])
    audit(page, "keywords")

    button(page, "Photos").click()
    assert_shows(page, hits(client, "search", q=text, match="photos"))
    expect(page.locator(".reason")).to_have_count(0)
    button(page, "Words").click()
    expect(page).to_have_url(re.compile("match=words"))
    page.reload()
    expect(page.locator(".reason")).to_have_text(["by the words"] * 2)
    expect(button(page, "Words")).to_have_attribute("aria-pressed", "true")

    page.get_by_role("listitem").filter(has_text=TITLES[1]).get_by_role("link").click()
    expect(page.locator("#viewer-name")).to_have_text(TITLES[1])
    button(page.get_by_role("dialog"), "More like this").click()
    expect(page.locator("#match")).to_be_hidden()
    page.get_by_role("searchbox").fill("kite")
    page.get_by_role("searchbox").press("Enter")  # words alone cannot go with a photo
    expect(button(page, "Both")).to_have_attribute("aria-pressed", "true")
    expect(button(page, "Words")).to_be_hidden()
    expect(page.locator(".reason")).to_have_count(3)
    audit(page, "keywords-and-photo")
