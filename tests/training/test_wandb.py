import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import wandb
from wandb.proto import wandb_internal_pb2

from tern.training.loggers import make_logger
from tern.training.settings import LoggerSettings

pytestmark = pytest.mark.slow
KEY = "0123456789" * 4
ONLINE_IF_POSSIBLE = LoggerSettings(kind="wandb", project="tern")


class MockWandb(BaseHTTPRequestHandler):
    """Answers every query with an account and a run."""

    def do_POST(self):
        self.server.queries.append(self.rfile.read(int(self.headers["Content-Length"])).decode(errors="replace"))
        project = {"id": "1", "name": "tern", "entity": {"id": "1", "name": "me"}}
        run = {"id": "1", "name": "abc123", "displayName": "run", "project": project, "historyLineCount": 0}
        data = {"viewer": {"id": "1", "entity": "me", "username": "me"}, "serverInfo": {"features": []}}
        data["upsertBucket"] = {"bucket": run, "inserted": True}
        data["createRunFiles"] = {"runID": "1", "uploadHeaders": [], "files": []}
        answer = {"errors": [{"message": "the key has expired"}]} if self.server.refuses else {"data": data}
        self.send_response(401 if self.server.refuses else 200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """A user with no key, whose wandb settings name a server on the loopback address, as `wandb login --host` does."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockWandb)
    server.queries, server.refuses, server.url = [], False, f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    (home := tmp_path / "home").mkdir()
    for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.setenv("NETRC", str(home / ".netrc"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_HTTP_TIMEOUT", "3")
    (home / "settings").write_text(f"[default]\nbase_url = {server.url}\n")
    assert wandb.setup().settings.base_url == server.url
    wandb.teardown()
    yield server
    wandb.teardown()
    server.shutdown()
    server.server_close()


@pytest.fixture
def logged_in(server):
    wandb.login(key=KEY)
    wandb.teardown()


def mode_of_a_run(folder):
    run = make_logger(ONLINE_IF_POSSIBLE, folder, "abc123").experiment
    mode = run.settings.mode
    run.finish()
    return mode


def records(file):
    """The records of a W&B run file: a 7-byte file header, then LevelDB's log format in blocks of 32 KiB."""
    data, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        left = -at % 32768
        if 0 < left < 7:
            at += left
            continue
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # a whole record, or the last part of one
            yield wandb_internal_pb2.Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_after_wandb_login_a_run_is_online(server, logged_in, tmp_path):
    assert mode_of_a_run(tmp_path) == "online"
    assert any("upsertBucket" in query and "abc123" in query for query in server.queries)


def test_without_a_network_a_run_is_offline(server, logged_in, tmp_path, caplog):
    server.shutdown()
    server.server_close()
    assert mode_of_a_run(tmp_path) == "offline"
    assert "Check the network" in caplog.text
    assert "WANDB_MODE" not in os.environ


def test_a_refused_key_is_reported(server, logged_in, tmp_path, caplog):
    server.refuses = True
    assert mode_of_a_run(tmp_path) == "offline"
    assert "the key has expired" in caplog.text


def test_wandbs_own_mode_wins(server, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert mode_of_a_run(tmp_path) == "disabled"
    assert not server.queries


def test_the_real_client_logs_offline_without_an_account_and_keeps_its_id(train, store, tmp_path):
    settings = ["logger=wandb", "validation.relevance=[rouge_l]", "loss.margin=0.25"]
    assert "logs offline" in train(*settings, "trainer.max_steps=3").err
    train(*settings)
    wandb.teardown()

    run = tmp_path / "run"
    found = [record for file in sorted(run.glob("wandb/offline-run-*/*.wandb")) for record in records(file)]
    ids = [record.run.run_id for record in found if record.HasField("run")]
    assert len(ids) >= 2
    assert set(ids) == {json.loads((run / "run.json").read_text())["origin"]["id"]}
    config = values(item for record in found for item in [*record.config.update, *record.run.config.update])
    assert config["loss"]["margin"] == 0.25
    history = values(item for record in found for item in record.history.item)
    wanted = ["train/loss", "train/active_hinges", "train/pairs_per_second", "val/t2i/r1", "val/i2t/ndcg_rouge_l"]
    assert all(history[key] >= 0 for key in wanted)
    table = json.loads(next(run.glob("wandb/offline-run-*/files/media/table/val/*.json")).read_text())
    assert table["data"][0][0] == store.collection.split("val").captions[0]
