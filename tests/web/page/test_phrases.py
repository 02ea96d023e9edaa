"""The switch that reranks by phrases, and the boxes that it draws."""

import pytest
from playwright.sync_api import expect

from tern import Index
from tests.web.page.browser import audit
from tests.web.page.steps import assert_shows, details, hits, visit

pytestmark = pytest.mark.slow

TEXT = "a red dog left of a blue boat"


def test_each_phrase_is_drawn_on_its_region(desktop, serve, photos, siglip, spacy_model, tmp_path):
    page = desktop
    Index.build(photos, tmp_path / "index", model=siglip, regions=True)
    client = serve(tmp_path / "index")
    visit(page, client, q=TEXT)
    assert_shows(page, hits(client, "search", q=TEXT))
    expect(page.locator("#matching")).to_be_hidden()

    page.get_by_role("switch", name="Rerank by phrases").check()
    found = hits(client, "search", q=TEXT, rerank="phrases")
    assert_shows(page, found)
    assert "rerank=phrases" in page.url
    expect(page.locator("#reranked")).to_contain_text("Matching “red dog” and “blue boat” with parts of each photo.")
    verdicts = {True: "", False: "red dog not left of blue boat", None: "unclear if red dog is left of blue boat"}
    reasons = [reason.partition(" · ")[2] for reason in page.locator(".reason").all_inner_texts()]
    assert reasons == [verdicts[hit["reasons"]["relations"][0]["holds"]] for hit in found]
    boats = [hit["reasons"]["phrases"][1] for hit in found]
    page.locator("#words").get_by_text("blue boat").click()
    expect(page.locator(".tile .box")).to_have_count(sum(bool(boat["box"]) for boat in boats))
    audit(page, "phrases")

    place, boat = next((place, boat) for place, boat in enumerate(boats) if boat["box"])
    page.locator(".tile").nth(place).click()
    expect(page.locator("#stage .loaded")).to_be_visible()
    assert details(page)["“blue boat”"] == f"margin {boat['margin']:.3f}"
    page.locator("#viewer-words").get_by_text("blue boat").click()
    expect(page.locator("#stage .label")).to_have_text(["blue boat"])
    photo, box = (page.locator(f"#stage {part}").bounding_box() for part in ("img", ".box"))
    corner = [(box["x"] - photo["x"]) / photo["width"], (box["y"] - photo["y"]) / photo["height"]]
    assert corner == pytest.approx(boat["box"][:2], abs=0.005)

    visit(page, client, like=found[0]["id"], rerank="phrases")  # a photo has no phrases, and this index no graphs
    assert_shows(page, hits(client, "similar", id=found[0]["id"]))
    expect(page.get_by_role("switch")).to_be_hidden()
