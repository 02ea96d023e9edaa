"""The page with a key, behind nginx as docs/serving.md sets it up."""

import re
import shutil
import socket
import subprocess
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from tests.support import free_port
from tests.web.calls import BEARER, KEY, eventually, get, hits, serving
from tests.web.page.browser import audit

pytestmark = pytest.mark.slow

MANUAL = Path(__file__).parents[3] / "docs/serving.md"
CERTIFY = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -out {0}.pem -keyout {0}.key"


def nginx_config(port, upstream):
    server = re.search(r"```nginx\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)[1]
    server = server.replace("443", f"127.0.0.1:{port}").replace(":8000", f":{upstream}").replace("/etc/ssl/", "")
    folders = "".join(f"{use}_temp_path {use};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    return f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {folders} {server} }}"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def proxied(shop_index, tmp_path_factory):
    """A client that has the key, and reaches the shop through the proxy."""
    if not (shutil.which("nginx") and shutil.which("openssl")):
        pytest.skip("nginx or openssl is not on PATH")
    folder, port = tmp_path_factory.mktemp("nginx"), free_port()
    subprocess.run(CERTIFY.format("photos.example").split(), cwd=folder, check=True, capture_output=True)
    with serving(shop_index, key=KEY, allowed_hosts=["photos.example"], prefix="/search") as direct:
        (folder / "nginx.conf").write_text(nginx_config(port, direct.base_url.port))
        with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
            try:
                eventually(lambda: nginx.poll() is not None or is_listening(port))
                url, headers = f"https://127.0.0.1:{port}/search", BEARER | {"Host": "photos.example"}
                with httpx.Client(base_url=url, headers=headers, verify=False, timeout=120, trust_env=False) as client:
                    yield client
            finally:
                nginx.terminate()


def test_the_proxy_passes_on_the_scheme_and_a_large_upload(proxied, shop_files):
    assert proxied.post("/api/session").headers["set-cookie"].endswith("; Secure")
    photo = (shop_files / "photos/0003.jpg").read_bytes() + bytes(20_000_000)
    assert hits(proxied.post("/api/search", files={"photo": photo}))[0]["id"] == "0003.jpg"


def test_a_shared_link_asks_for_the_key_once(page, proxied):
    shared = hits(get(proxied, "search", q="red boat"))[3]["id"]
    page.goto(str(proxied.base_url.copy_with(params={"q": "red boat", "open": shared})))
    page.get_by_label("Key").fill("clé")
    page.get_by_role("button", name="Continue").click()
    expect(page.get_by_role("alert")).to_have_text("That is not the key.")
    audit(page, "key")
    page.get_by_label("Key").fill(KEY)
    page.keyboard.press("Enter")
    photo = page.locator("#stage .loaded img")
    expect(photo).to_have_attribute("alt", shared)
    expect(page.locator("#original")).to_be_visible()
    page.reload()
    expect(photo).to_have_attribute("alt", shared)
    assert KEY not in page.evaluate("JSON.stringify([document.cookie, localStorage, sessionStorage])")
