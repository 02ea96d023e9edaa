"""The part of Qdrant's HTTP API that the export uses, on the loopback, in front of the client's local mode."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from pydantic_core import to_json
from qdrant_client import QdrantClient, models


class Qdrant(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.local = f"http://127.0.0.1:{self.server_port}", QdrantClient(":memory:")
        self.key, self.most_bytes, self.strict, self.keeps_metadata, self.page = None, 32 << 20, None, True, None
        # What the next requests of a kind meet: a status, "lost" for an answer that never comes, "pending" or None.
        self.faults = {"create": [], "upsert": []}
        self.uploads = []  # the points and bytes of each upsert that took effect
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def answer(self, action, name, body, size):
        local = self.local
        if action == "exists":
            return {"exists": local.collection_exists(name)}
        if action == "create":
            asked = models.CreateCollection(**body)
            return local.create_collection(
                name, asked.vectors, metadata=asked.metadata if self.keeps_metadata else None
            )
        if action == "info":
            info = local.get_collection(name)
            info.config.strict_mode_config = self.strict and models.StrictModeConfigOutput(enabled=True, **self.strict)
            return info
        if action == "scroll":
            points, offset = local.scroll(name, None, body["limit"], None, body.get("offset"), body["with_payload"])
            return {"points": points, "next_page_offset": offset}
        if action == "delete":
            return local.delete(name, body["points"])
        self.uploads.append((len(body["points"]), size))
        return local.upsert(name, models.PointsList(**body).points)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, content = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if server.page:
            return self._send(200, server.page)
        _, _, name, *rest = self.path.partition("?")[0].split("/")
        action = rest[-1].replace("points", "upsert") if rest else {"GET": "info", "PUT": "create"}[self.command]
        fault = server.faults[action].pop(0) if server.faults.get(action) else None
        if self.headers.get("api-key") != server.key:
            return self._send(401, b"Invalid API key or JWT")
        if len(content) > server.most_bytes:
            sizes = f"({len(content)} bytes) is larger than allowed (limit: {server.most_bytes} bytes)"
            return self._refuse(400, f"Payload error: JSON payload {sizes}.")
        if isinstance(fault, int):
            return self._refuse(fault, "Not now")
        if fault == "pending":
            return self._send(200, to_json({"result": {"operation_id": 0, "status": "wait_timeout"}, "status": "ok"}))
        result = server.answer(action, name, json.loads(content or "{}"), len(content))
        return None if fault == "lost" else self._send(200, to_json({"result": result, "status": "ok", "time": 0}))

    do_PUT = do_POST = do_GET

    def _refuse(self, status, message):
        self._send(status, to_json({"status": {"error": message}, "time": 0}))

    def _send(self, status, content):
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", "7")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
