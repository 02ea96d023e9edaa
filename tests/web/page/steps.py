"""What the tests do on the page, and look for there."""

from playwright.sync_api import expect

DROP = """([bytes, name]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


def visit(page, client, **parameters):
    """Open the page, by the owner's link if the client has the key."""
    key = client.headers.get("authorization", "").removeprefix("Bearer ")
    page.goto(str(client.base_url.copy_with(params=parameters)) + (f"#key={key}" if key else ""))


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def hits(client, route, **parameters):
    return client.get(f"/api/{route}", params={"k": 40} | parameters).json()["hits"]


def assert_shows(page, expected):
    expect(page.locator(".tile")).to_have_count(len(expected))
    expect(page.locator(".tile").first).to_have_attribute("title", expected[0]["id"])
    expect(page.locator("body.busy")).to_have_count(0)
    shown = page.locator(".tile").evaluate_all("tiles => tiles.map(tile => tile.title)")
    assert shown == [hit["id"] for hit in expected]


def assert_views(page, hit):
    expect(page.locator("#stage .loaded img").last).to_have_attribute("alt", hit["id"])


def details(page):
    names, values = (page.locator(f"#details {tag}").all_inner_texts() for tag in ("dt", "dd"))
    return dict(zip(names, values, strict=True))


def is_phone(page):
    return page.viewport_size["width"] < 640
