"""The page for its owner, for the public, and when a key expires."""

import re

import pytest
from playwright.sync_api import expect

from tests.web.calls import BEARER, KEY
from tests.web.page.browser import audit
from tests.web.page.steps import assert_shows, assert_views, button, details, hits, visit

pytestmark = pytest.mark.slow


def test_the_public_sees_public_fields_and_the_printed_link_shows_all(page, shop_index, serve):
    client = serve(shop_index, public_fields=["brand"])
    link = f"{client.base_url}/?q=red+boat&open=0003.jpg"
    page.goto(link)
    assert_views(page, {"id": "0003.jpg"})
    assert details(page).keys() == {"Name", "Folder", "brand"}
    expect(page.locator("#original")).to_be_hidden()
    expect(page.locator("#fields > div")).to_have_count(1)

    page.goto(f"{link}#key={KEY}")  # the same page, so it does not reload
    expect(page.locator("#original")).to_be_visible()
    assert details(page)["price"] == "3.5"
    assert KEY not in page.url
    expect(page.locator("#enter-key")).to_be_hidden()

    page.context.clear_cookies()
    page.goto(f"{client.base_url}/#key=of-an-earlier-start")
    expect(page.get_by_role("alert")).to_contain_text("no longer works")
    audit(page, "old-link")
    button(page, "Go on without it").click()
    audit(page, "public")
    button(page, "Enter the key").click()
    page.get_by_label("Key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#fields > div")).to_have_count(5)
    button(page, "Forget the key").click()
    expect(page.locator("#fields > div")).to_have_count(1)
    assert not page.context.cookies()


def test_text_typed_while_the_links_key_is_checked_stays(phone, shop):
    page, held = phone, []
    page.route(re.compile("/api/session"), lambda route: held.append(route))
    with page.expect_request(re.compile("/api/session")):
        visit(page, shop, q="a red boat")
    page.get_by_role("searchbox").fill("a dog")
    held[0].continue_()
    assert_shows(page, hits(shop, "search", q="a red boat"))
    expect(page.get_by_role("searchbox")).to_have_value("a dog")


def test_photos_that_fail_for_an_expired_key_ask_for_it(phone, small_index, serve):
    page, client = phone, serve(small_index, key=KEY)
    client.headers.update(BEARER)
    found = hits(client, "search", q="boat")
    visit(page, client, q="boat")
    expect(page.locator(".tile .loaded")).to_have_count(3)
    page.context.clear_cookies()
    page.locator(".tile").first.click()
    expect(page.get_by_role("heading", name="This search needs a key")).to_be_visible()
    expect(page.locator("#no-key")).to_be_hidden()
    page.get_by_label("Key").fill(KEY)
    page.keyboard.press("Enter")
    assert_views(page, found[0])

    def expire(route):
        page.context.clear_cookies()
        route.fulfill(status=401)

    page.route(re.compile("/api/photo"), expire)
    page.goto(f"{client.base_url}/?q=boat")  # now the thumbnails are the first to be refused
    expect(page.get_by_role("heading", name="This search needs a key")).to_be_visible()
    page.unroute_all()
    page.get_by_label("Key").fill(KEY)
    page.keyboard.press("Enter")
    assert_shows(page, found)
    expect(page.locator(".tile .loaded")).to_have_count(3)
