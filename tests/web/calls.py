"""A server, requests to it, and what their answers hold."""

import json
import threading
import time
from contextlib import contextmanager

import httpx

from tern.web.server import create_server, listen
from tern.web.settings import ServerSettings

KEY = "open-sesame"
BEARER = {"Authorization": f"Bearer {KEY}"}


@contextmanager
def serving(index, **settings):
    """Unless a key is set, KEY is the generated one, and the client is the owner's, which sends it."""
    headers = {}
    if "key" not in settings:
        settings["generated_key"], headers = KEY, BEARER
    with listen("127.0.0.1", 0) as listener:
        server = create_server(index, listener, ServerSettings(**settings))
        thread = threading.Thread(target=server.run, args=([listener],))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def get(client, route, **parameters):
    return client.get(f"/api/{route}", params=parameters)


def upload(client, content, **parameters):
    return client.post("/api/search", params=parameters, files={"photo": ("query.jpg", content)})


def add(client, name, photo, fields=None, headers=BEARER):
    data = {} if fields is None else {"fields": fields if isinstance(fields, str) else json.dumps(fields)}
    return client.put("/api/image", params={"id": name}, files={"photo": photo}, data=data, headers=headers)


def delete(client, name, headers=BEARER):
    return client.delete("/api/image", params={"id": name}, headers=headers)


def hits(response):
    assert response.status_code == 200, response.text
    return response.json()["hits"]


def ids(response):
    return {hit["id"] for hit in hits(response)}


def refusal(response, status):
    assert response.status_code == status, response.text
    return response.json()["detail"]


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
