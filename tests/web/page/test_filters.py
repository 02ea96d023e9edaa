import re

import pytest
from playwright.sync_api import expect

from tests.web.page.browser import audit
from tests.web.page.shop import BRANDS, SHOP_SIZE
from tests.web.page.steps import assert_shows, assert_views, button, hits, is_phone, visit

pytestmark = pytest.mark.slow


def open_filters(page):
    expect(page.locator("#filters")).to_be_visible()
    if not page.get_by_label("brand", exact=True).is_visible():
        page.get_by_text("Filters", exact=True).click()


def test_filters_are_made_from_the_fields(page, shop):
    def assert_keeps(numbers):
        assert_shows(page, [hit for hit in everything if int(hit["fields"]["price"]) in numbers])

    everything = hits(shop, "search", q="red boat", k=SHOP_SIZE)
    visit(page, shop, q="red boat")
    open_filters(page)
    page.get_by_label("brand", exact=True).select_option(BRANDS[2])
    assert_keeps(range(2, SHOP_SIZE, 3))
    page.get_by_label("in stock", exact=True).select_option("true")
    page.get_by_label("price to").press_sequentially("40")  # after `fill`, Firefox's Enter makes no change event
    page.get_by_label("price to").press("Enter")
    assert_keeps({2, 8, 14, 20, 26, 32, 38})
    page.get_by_label("added from").fill("2024-09-15")
    assert_keeps({8, 20, 32})
    audit(page, "filters")

    page.reload()
    assert_keeps({8, 20, 32})
    expect(page.locator("#fields select").first).to_have_value(BRANDS[2])
    button(page, f"Remove the filter brand: {BRANDS[2]}").click()
    assert_keeps({8, 10, 20, 22, 32, 34})
    open_filters(page)
    page.get_by_label("sku").press_sequentially("sku-9")
    page.get_by_label("sku").press("Enter")
    expect(page.locator("#status")).to_have_text("Nothing passes these filters.")


def test_a_date_is_in_force_only_while_its_box_holds_it(desktop, shop):
    def type_date(month_day_year):
        box.click(position={"x": 16, "y": 18})
        page.keyboard.type(month_day_year, delay=60)

    def assert_faulty():
        expect(fault).to_be_visible()
        page.get_by_role("searchbox").click()
        expect(fault).to_be_visible()
        expect(box).to_have_attribute("aria-invalid", "true")
        expect(chips).to_have_count(0)

    page = desktop
    box, chips, fault = (
        page.get_by_label("added from"),
        page.locator("#conditions button"),
        page.get_by_text("Not in force"),
    )
    visit(page, shop, q="red boat")
    type_date("06302024")
    expect(chips).to_have_text(["added ≥ 2024-06-30"])
    expect(fault).to_be_hidden()
    type_date("0631")
    assert_faulty()
    audit(page, "no-such-date")
    type_date("061524")
    assert_faulty()
    type_date("06152024")
    expect(chips).to_have_text(["added ≥ 2024-06-15"])

    box.click(position={"x": 16, "y": 18})
    for key in ("Backspace", "Tab", "Backspace", "Tab", "Backspace"):
        page.keyboard.press(key)
    expect(chips).to_have_count(0)
    expect(fault).to_be_hidden()
    assert_shows(page, hits(shop, "search", q="red boat"))

    visit(page, shop, q="red boat", where="added>=2024-05")  # which no box can show, and passing through must keep
    expect(chips).to_have_count(1)
    box.press("ArrowRight")
    box.blur()
    expect(page).to_have_url(re.compile("where=added"))


def test_the_first_click_after_typing_a_price_counts(page, shop):
    def type_price_and_press(price, target):
        expect(page.locator("body.busy")).to_have_count(0)
        page.get_by_label("price to").fill("")
        page.get_by_label("price to").press_sequentially(price)
        if is_phone(page):
            target.tap()
        else:
            target.click(delay=150)

    first = hits(shop, "search", q="red boat")[0]
    visit(page, shop, q="red boat")
    open_filters(page)
    expect(page.locator(".tile")).to_have_count(40)
    type_price_and_press("50", page.get_by_role("switch"))
    expect(page).to_have_url(re.compile("rerank=phrases&where=price%3C%3D50$"))

    visit(page, shop, q="red boat")
    open_filters(page)
    expect(page.locator(".tile")).to_have_count(40)
    type_price_and_press("20", page.locator(".tile").first)
    expect(page.locator(".tile")).to_have_count(20)
    assert_views(page, first)
    button(page, "Close").click()
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert_shows(page, hits(shop, "search", q="red boat", where="price<=20"))

    visit(page, shop, q="red boat", where="brand=acme")
    open_filters(page)
    type_price_and_press("9", button(page, "Remove the filter brand: acme"))
    expect(page.locator("#conditions button")).to_have_text(["price ≤ 9"])


def test_a_filter_without_a_query_asks_for_one(page, shop):
    visit(page, shop)
    open_filters(page)
    page.get_by_label("brand", exact=True).select_option("acme")
    expect(page.get_by_text("A filter needs a search")).to_be_visible()
    audit(page, "filter-alone")
    page.get_by_role("searchbox").fill("red boat")
    page.get_by_role("searchbox").press("Enter")
    assert_shows(page, hits(shop, "search", q="red boat", where="brand=acme"))
    expect(page.get_by_text("A filter needs a search")).to_be_hidden()
