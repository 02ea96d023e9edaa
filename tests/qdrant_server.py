"""Stands in for a Qdrant server: the part of its HTTP API that tern uses, on the loopback, before its real engine."""

import json
import shutil
import threading
import uuid
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote

from pydantic_core import to_json
from qdrant_client import QdrantClient

from tests.qdrant_engine import EdgeCollection, Refusal

# By the method, and the path after /collections/NAME.
_ACTIONS = {
    "GET": "info",
    "PUT": "create",
    "PATCH": "update",
    "DELETE": "drop",
    "GET exists": "exists",
    "PUT index": "create_index",
    "DELETE index": "delete_index",
    "PUT points": "upsert",
    "POST points": "retrieve",
    "POST points delete": "delete",
    "POST points scroll": "scroll",
    "POST points query": "query",
}


class QdrantServer:
    """As in Qdrant Cloud, a filter on a key without a payload index is refused."""

    def __init__(self, folder):
        self.folder = folder
        self.collections = {}
        self.strict = {"unindexed_filtering_retrieve": False}
        self.key = None
        self.most_bytes = 32 << 20  # of a request
        self.keeps_metadata = True  # as Qdrant does from 1.16
        self.page = None  # an answer to every request, as from another program
        # What the next requests of an action meet: None, a status, a status with its message, "lost" for an answer
        # that never comes, or "pending" for a change that is not made in time.
        self.faults = defaultdict(list)
        self.requests = []  # the action, the JSON and the bytes of each request that took effect
        self._thread = None
        self._bind(0)
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        self.client = QdrantClient(url=self.url, check_compatibility=False)
        self.start()

    def start(self):
        """Load the collections from disk, and answer at `url`."""
        for collection in self.collections.values():
            collection.open()
        self._http.server_activate()
        self._thread = threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True)
        self._thread.start()

    def stop(self):
        """Refuse connections until `start`. The port stays bound, so that no other program takes it."""
        self._http.shutdown()
        self._http.server_close()
        self._bind(self._http.server_port)
        self._thread = None
        for collection in self.collections.values():
            collection.close()

    def close(self):
        if self._thread:
            self.stop()
        self._http.server_close()
        self.client.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def sent(self, action):
        """The JSON of each request of one action."""
        return [request for name, request, _ in self.requests if name == action]

    def answer(self, action, name, request):
        if action == "exists":
            return {"exists": name in self.collections}
        if action == "create":
            if name in self.collections:
                raise Refusal(409, f"Wrong input: Collection `{name}` already exists!")
            kept = request if self.keeps_metadata else request | {"metadata": None}
            self.collections[name] = EdgeCollection(self.folder / uuid.uuid4().hex, kept, self.strict)
            return True
        if name not in self.collections:
            raise Refusal(404, f"Not found: Collection `{name}` doesn't exist!")
        if action == "drop":
            self.collections.pop(name).close()
            return True
        return getattr(self.collections[name], action)(request)

    def _bind(self, port):
        self._http = HTTPServer(("127.0.0.1", port), _Handler, bind_and_activate=False)
        self._http.request_queue_size = 128
        self._http.qdrant = self
        self._http.server_bind()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server.qdrant
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if server.page:
            return self._send(200, server.page)
        if self.headers.get("api-key") != server.key:
            return self._send(401, b"Invalid API key or JWT")
        try:
            result = self._result(server, content)
        except Refusal as refusal:
            return self._send(refusal.status, to_json({"status": {"error": refusal.message}, "time": 0}))
        return None if result is None else self._send(200, to_json({"result": result, "status": "ok", "time": 0}))

    do_PUT = do_POST = do_PATCH = do_DELETE = do_GET

    def _result(self, server, content):
        _, _, name, *rest = map(unquote, self.path.partition("?")[0].split("/"))
        request = json.loads(content or "{}")
        if self.command == "DELETE" and rest:
            request = {"field_name": rest.pop()}
        action = _ACTIONS[" ".join([self.command, *rest])]
        if len(content) > server.most_bytes:
            sizes = f"({len(content)} bytes) is larger than allowed (limit: {server.most_bytes} bytes)"
            raise Refusal(400, f"Payload error: JSON payload {sizes}.")
        fault = server.faults[action].pop(0) if server.faults[action] else None
        if isinstance(fault, int):
            raise Refusal(fault, "Not now")
        if isinstance(fault, tuple):
            raise Refusal(*fault)
        if fault == "pending":
            return {"operation_id": 0, "status": "wait_timeout"}
        result = server.answer(action, name, request)
        server.requests.append((action, request, len(content)))
        return None if fault == "lost" else result

    def _send(self, status, content):
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", "7")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
