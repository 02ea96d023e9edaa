import re
import signal

import httpx

from tests.support import finish, start


def test_the_command_prints_its_loopback_url_and_ends_quietly(bare_index):
    process = start("-m", "tern", "serve", bare_index, "--port", 0)
    try:
        url = re.fullmatch(r"Serving 40 images at (http://127\.0\.0\.1:\d+/)\n", process.stderr.readline())[1]
        assert process.stderr.readline().startswith("Running on ")
        assert httpx.get(f"{url}api/info", timeout=120, trust_env=False).json()["images"] == 40
    finally:
        process.send_signal(signal.SIGINT)
    assert finish(process) == ("", "")


def test_a_port_in_use_or_a_missing_index_is_one_message(client, index, tern, tmp_path):
    port = client.base_url.port
    assert tern("serve", index, "--port", port, status=1).err.startswith(f"error: Port {port} is in use.")
    assert "is not a tern index" in tern("serve", tmp_path, "--port", 0, status=1).err


def test_on_loopback_only_local_names_are_answered(client):
    hosts = {"localhost:8000": 200, "127.0.0.1": 200, "photos.example": 400, "localhost.example": 400}
    assert {host: client.get("/api/info", headers={"Host": host}).status_code for host in hosts} == hosts


def test_the_page_may_load_nothing_from_elsewhere(client):
    policy = client.get("/").headers["content-security-policy"]
    assert policy.startswith("default-src 'none';")
    assert {source for rule in policy.split(";") for source in rule.split()[1:]} == {"'none'", "'self'", "blob:"}
