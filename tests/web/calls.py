"""Requests to a server, and what their answers hold."""

import time

KEY = "open-sesame"
BEARER = {"Authorization": f"Bearer {KEY}"}


def get(client, route, **parameters):
    return client.get(f"/api/{route}", params=parameters)


def upload(client, content, **parameters):
    return client.post("/api/search", params=parameters, files={"photo": ("query.jpg", content)})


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
