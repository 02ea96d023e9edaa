import shutil

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from tern.index.build import build_index
from tern.index.listing import list_source
from tern.index.options import IndexOptions
from tests.web.calls import serving
from tests.web.page.browser import IN_FIREFOX
from tests.web.page.shop import write_shop

SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {"viewport": {"width": 390, "height": 800}, "has_touch": True},
}


@pytest.fixture(scope="session")
def shop_files(tmp_path_factory):
    write_shop(folder := tmp_path_factory.mktemp("shop"))
    return folder


@pytest.fixture(scope="session")
def shop_index(shop_files, index, siglip, detr):
    out, options = shop_files / "index", IndexOptions(images=shop_files / "photos", boxes=shop_files / "boxes.json")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tern.backbones.pretrained.ALIASES", {"siglip2": str(siglip), "detr": str(detr)})
        build_index(list_source(shop_files / "shop.csv", out, options), out, index / "model", torch.device("cpu"))
    return out


@pytest.fixture(scope="module")
def shop(shop_index):
    with serving(shop_index) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    names = ("firefox", "firefox-esr") if IN_FIREFOX else ("chromium", "chromium-browser")
    if not (path := shutil.which(names[0]) or shutil.which(names[1])):
        pytest.skip(f"{names[0]} is not on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        if IN_FIREFOX:
            yield playwright.firefox.launch(executable_path=path, channel="moz-firefox")
        else:
            flags = {"args": ["--disable-gpu", "--disable-quic"], "ignore_default_args": ["--hide-scrollbars"]}
            yield playwright.chromium.launch(executable_path=path, **flags)


def opened(browser, screen):
    """A page on which a script error or a breach of the content policy fails the test."""
    page, faults = browser.new_page(**SCREENS[screen], ignore_https_errors=True), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content-Security" in message.text.replace(" ", "-") and faults.append(message))
    yield page
    page.close()
    assert not faults


@pytest.fixture(params=SCREENS)
def page(browser, request):
    yield from opened(browser, request.param)


@pytest.fixture
def phone(browser):
    yield from opened(browser, "phone")


@pytest.fixture
def desktop(browser):
    yield from opened(browser, "desktop")
