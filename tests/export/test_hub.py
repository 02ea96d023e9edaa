"""Runs are pushed to, and loaded from, a hub of our own on the loopback address."""

import hashlib
import json
import re
import shutil
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

import tern
from tern.backbones.weights import identify
from tern.data.scenes import draw_scenes
from tern.errors import TernError
from tern.export.hub import push_run
from tern.export.hub_card import model_card
from tern.models.architecture import build_model
from tern.models.run import SavedRun, find_model
from tern.models.saving import read_weights
from tests.backbones.mock_hub import (
    cache_warnings,
    client_of,
    command,
    fetch,
    files_in,
    hub_of,
    progress_bars_after_loading,
    scores_of,
)
from tests.backbones.test_offline import FIRST, SECOND, change_weights
from tests.export.runs import save_run
from tests.support import ROOT

pytestmark = pytest.mark.slow
FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    with hub_of({}, folder) as hub, client_of(hub, folder / "home") as call:
        draw_scenes(folder / "scenes", {"train": 1})
        yield SimpleNamespace(hub=hub, call=call, photo=folder / "scenes" / "0000.jpg")


@pytest.fixture
def hub(server):
    server.hub.models.clear()
    server.hub.models["lab/siglip"] = {FIRST: FIXTURES / "v2" / "siglip"}
    server.hub.is_up, server.hub.asked, server.hub.withheld = True, [], set()
    return server.hub


@pytest.fixture
def here(server, hub, tmp_path):
    return lambda *call: server.call(tmp_path / "here", *call)


@pytest.fixture
def elsewhere(server, hub, tmp_path):
    return lambda *call: server.call(tmp_path / "elsewhere", *call)


@pytest.fixture
def run(tmp_path):
    """A TERAN run, as if its extractor had come from the hub and its text encoder from a private folder."""
    folder = shutil.copytree(FIXTURES / "v2" / "teran", tmp_path / "run")
    manifest = json.loads((folder / "run.json").read_text().replace("/FIXTURES/siglip", "lab/siglip"))
    manifest["pretrained"]["lab/siglip"] |= {"revision": FIRST, "relative": None}
    manifest["model"]["text_model"] = "/FIXTURES/bert"
    (folder / "run.json").write_text(json.dumps(manifest))
    config = json.loads((folder / "text/config.json").read_text())
    (folder / "text/config.json").write_text(json.dumps(config | {"_name_or_path": "/FIXTURES/bert"}))
    return folder


@pytest.fixture
def plain_run(tmp_path):
    """A run with nothing but trained adapters, as if its pretrained model had come from the hub."""
    tuned = SavedRun.open(FIXTURES / "v2/tuned/last.ckpt")
    model = build_model(tuned.model | {"vector_heads": False, "hubness": 0.0, "pooling": "cls"}, tuned.features)
    model.load_state_dict({name: weight for name, weight in read_weights(tuned).items() if ".backbone." in name})
    folder = save_run(tmp_path / "plain-run", model)
    manifest = json.loads((folder / "run.json").read_text().replace("/FIXTURES/siglip", "lab/siglip"))
    manifest["pretrained"] = {
        "lab/siglip": manifest["pretrained"]["lab/siglip"] | {"revision": FIRST, "relative": None}
    }
    (folder / "run.json").write_text(json.dumps(manifest))
    return folder


def scores_by_the_card(snippet, photo):
    """Runs one of the card's examples, in a folder where `photo` is its photo.jpg."""
    shutil.copy(photo, photo.parents[1] / "photo.jpg")
    variables = {}
    with chdir(photo.parents[1]):
        exec(snippet, variables)
    return variables["scores"].item()


def latest(hub, name):
    return files_in(next(reversed(hub.models[name].values())))


def test_a_pushed_run_loads_elsewhere_and_then_without_the_hub(hub, here, elsewhere, server, run):
    pushed = here(push_run, run, "me/boats", None, False)
    assert pushed == f"me/boats@{list(hub.models['me/boats'])[1]}"
    assert len(hub.models["me/boats"]) == 2  # the repository's creation, and one commit
    assert "me/boats" in hub.private
    files = latest(hub, "me/boats")
    text = {"text/config.json", "text/tokenizer.json", "text/tokenizer_config.json"}
    assert set(files) == {".gitattributes", "README.md", "run.json", "model.safetensors", *text}
    assert files["model.safetensors"].read_bytes() == (run / "model.safetensors").read_bytes()
    for file in files.values():
        assert not [path for path in (b"FIXTURES", b"../", str(run.parent).encode()) if path in file.read_bytes()], file
    assert yaml.safe_load(files["README.md"].read_text().split("---")[1])["base_model"] == ["lab/siglip"]

    expected = here(scores_of, run, server.photo)
    assert elsewhere(scores_of, "me/boats", server.photo) == expected
    hub.is_up, hub.asked = False, []
    assert elsewhere(scores_of, "me/boats", server.photo) == elsewhere(scores_of, pushed, server.photo) == expected
    assert elsewhere(find_model, Path("me/boats")).hub_name == pushed
    assert hub.asked == []
    assert elsewhere(cache_warnings) == []


def test_a_plain_run_loads_by_name_in_all_three_libraries(hub, here, elsewhere, server, plain_run, tmp_path):
    pushed = here(push_run, plain_run, "me/plain", None, False)
    files = latest(hub, "me/plain")
    assert files["tern/model.safetensors"].read_bytes() == (plain_run / "model.safetensors").read_bytes()
    for file in files.values():
        assert not [path for path in (str(ROOT), str(tmp_path)) if path.encode() in file.read_bytes()], file
    *by_others, by_tern = re.findall(r"```python\n(.*?)```", files["README.md"].read_text(), re.DOTALL)
    assert len(by_others) == 2

    hub.asked = []
    expected = elsewhere(scores_by_the_card, by_tern, server.photo)
    downloaded = {path.split("/", 5)[5] for path in hub.asked if path.startswith("/me/plain/resolve/")}
    assert "tern/model.safetensors" in downloaded
    assert not downloaded & {"model.safetensors", "tokenizer.json"}
    assert expected != pytest.approx(
        elsewhere(scores_by_the_card, by_tern.replace("me/plain", "lab/siglip"), server.photo), abs=1e-3
    )

    third = tmp_path / "third"  # a machine where the other libraries come first
    for snippet in by_others:
        assert server.call(third, scores_by_the_card, snippet, server.photo) == pytest.approx(expected, abs=1e-4)
    assert server.call(third, find_model, Path("me/plain")).hub_name == pushed
    hub.is_up, hub.asked = False, []
    np.testing.assert_allclose(elsewhere(scores_of, "me/plain", server.photo), here(scores_of, plain_run, server.photo))
    assert hub.asked == []


def test_a_plain_run_on_the_hub_is_a_pretrained_model_without_the_one_it_came_from(
    hub, here, elsewhere, plain_run, tmp_path
):
    here(push_run, plain_run, "me/base", None, False)
    del hub.models["lab/siglip"]
    store, run, results = tmp_path / "store", tmp_path / "next", tmp_path / "results"
    draw_scenes(tmp_path / "scenes", {"train": 3, "val": 2, "test": 2})
    elsewhere(command, "prepare", tmp_path / "scenes", "--extractor", "me/base", "--out", store)
    settings = ["experiment=siglip2", "data.batch_size=4", "trainer.max_steps=1"]
    elsewhere(command, "train", f"data.path={store}", f"out={run}", *settings)
    elsewhere(command, "evaluate", f"checkpoint={run}", f"data.path={store}", f"out={results}", "relevance=[]")
    assert json.loads((results / "metrics.json").read_text())["pretrained"]["metrics"]
    source = [f"data.path={tmp_path / 'scenes'}", "model.pretrained=me/base"]
    elsewhere(command, "train", *source, f"out={tmp_path / 'direct'}", *settings)
    assert SavedRun.open(tmp_path / "direct").features.extractor == "me/base"


def test_a_push_leaves_nothing_of_an_earlier_run_of_the_other_kind(hub, here, run, plain_run):
    def files_after(pushed_run):
        here(push_run, pushed_run, "me/both", None, False)
        return set(latest(hub, "me/both"))

    of_run = files_after(run)
    of_plain_run = files_after(plain_run)
    assert of_run & of_plain_run == {".gitattributes", "README.md", "model.safetensors"}
    (next(reversed(hub.models["me/both"].values())) / "LICENSE").write_text("The owner's.")
    assert files_after(run) == of_run | {"LICENSE"}


def test_the_commands_push_a_run_and_take_its_name(hub, here, elsewhere, server, run, tmp_path):
    def evaluate(machine, model, out):
        machine(command, "evaluate", f"checkpoint={model}", f"data.path={store}", f"out={out}", "relevance=[]")
        return json.loads((out / "metrics.json").read_text())

    store, results = tmp_path / "store", tmp_path / "results"
    draw_scenes(tmp_path / "scenes", {"test": 4})
    here(command, "prepare", tmp_path / "scenes", "--extractor", "lab/siglip", "--out", store)
    mine = evaluate(here, run, results)
    pushed = here(command, "export", run, "--to", "hub", "--repo", "me/all", "--evaluation", results, "--public")
    assert "me/all" not in hub.private
    assert f"rsum: {mine['metrics']['rsum']:.1f}" in latest(hub, "me/all")["README.md"].read_text()
    for name in ("me/all", pushed):
        theirs = evaluate(elsewhere, name, tmp_path / "theirs")
        assert (theirs["metrics"], theirs["model"]["path"]) == (mine["metrics"], pushed)
    elsewhere(command, "index", server.photo.parent, "--model", "me/all", "--out", tmp_path / "index")
    assert server.photo.name in elsewhere(command, "search", tmp_path / "index", "a boat")


def test_a_newer_commit_comes_by_a_push_or_a_whole_fetch(hub, here, elsewhere, server, run):
    def commit_in(machine, name="me/boats"):
        return machine(find_model, Path(name)).hub_name

    (run / "text" / "obsolete.txt").touch()
    first = here(push_run, run, "me/boats", None, False)
    assert commit_in(here) == commit_in(elsewhere) == first
    (next(reversed(hub.models["me/boats"].values())) / "LICENSE").write_text("The owner's.")
    (run / "text" / "obsolete.txt").unlink()
    change_weights(run)
    second = here(push_run, run, "me/boats", None, False)
    assert "LICENSE" in latest(hub, "me/boats")
    assert "text/obsolete.txt" not in latest(hub, "me/boats")
    assert (commit_in(here), commit_in(here, first), commit_in(elsewhere)) == (second, first, first)

    hub.withheld = {"model.safetensors"}
    with pytest.raises(TernError, match="Cannot fetch me/boats"):
        elsewhere(fetch, "me/boats")
    assert commit_in(elsewhere) == first
    hub.withheld = set()
    elsewhere(fetch, "me/boats")
    expected = here(scores_of, run, server.photo)
    hub.is_up, hub.asked = False, []
    assert (commit_in(elsewhere), elsewhere(scores_of, "me/boats", server.photo)) == (second, expected)
    assert hub.asked == []


def test_fetch_brings_a_pretrained_model_up_to_date(hub, here, tmp_path):
    assert here(identify, "lab/siglip").revision == FIRST
    change_weights(newer := shutil.copytree(hub.models["lab/siglip"][FIRST], tmp_path / "newer"))
    hub.models["lab/siglip"][SECOND] = newer
    assert here(identify, "lab/siglip").revision == FIRST
    here(fetch, "lab/siglip")
    assert here(identify, "lab/siglip").revision == SECOND


@pytest.mark.parametrize("enabled", [True, False])
def test_a_download_leaves_the_programs_progress_bars_as_they_were(hub, here, enabled):
    name = f"lab/bars-{enabled}"  # a process announces each repository's download once
    hub.models[name] = hub.models["lab/siglip"]
    assert here(progress_bars_after_loading, name, enabled) == (enabled, enabled)
    assert f"/{name}/resolve/{FIRST}/model.safetensors" in hub.asked


@pytest.mark.parametrize("held", [{"README.md": "Mine."}, {"run.json": '{"loss": 1}', "model.safetensors": "Mine."}])
def test_a_repository_of_something_else_is_left_alone(hub, here, run, tmp_path, held):
    (theirs := tmp_path / "theirs").mkdir()
    for name, content in held.items():
        (theirs / name).write_text(content)
    hub.models["me/other"] = {FIRST: theirs}
    with pytest.raises(TernError, match=r"me/other holds .* not a tern run"):
        here(push_run, run, "me/other", None, True)
    assert list(hub.models["me/other"]) == [FIRST]


def test_a_run_is_public_only_when_asked(hub, here, run):
    here(push_run, run, "me/open", None, False)
    here(push_run, run, "me/open", None, True)
    assert "me/open" not in hub.private
    commits = list(hub.models["me/open"])
    with pytest.raises(TernError, match=r"me/open is public\. Give `public=True`"):
        here(push_run, run, "me/open", None, False)
    assert list(hub.models["me/open"]) == commits


def test_mistakes_get_one_clear_error(hub, here, run):
    for arguments, message in [
        ((run, "boats", None), "user/name"),
        ((run / "last.ckpt", "me/boats", None), "is a checkpoint"),
        ((FIXTURES / "v2" / "siglip", "me/boats", None), "is a pretrained model"),
        ((run, "me/boats", run), "is not an evaluation"),
    ]:
        with pytest.raises(TernError, match=message):
            here(push_run, *arguments, False)
    assert hub.asked == []
    with pytest.raises(TernError, match=r"Cannot push to you/boats: You don't have the rights.*hf auth login"):
        here(push_run, run, "you/boats", None, False)
    with pytest.raises(TernError, match=r"Cannot load the model 'me/absent'.*hf auth login"):
        here(find_model, Path("me/absent"))
    with pytest.raises(TernError, match="all 40"):
        here(find_model, Path("me/boats@1234567"))


def test_custom_classes_need_trust_and_may_name_no_path(hub, here, elsewhere, server, run):
    manifest = json.loads((run / "run.json").read_text())
    expected = here(scores_of, run, server.photo)
    manifest["model"]["scorer"] = {"_target_": "tests.support.MaxSim", "pooling": "MrSw"}
    (run / "run.json").write_text(json.dumps(manifest))
    pushed = here(push_run, run, "me/custom", None, False)
    assert "trust_code=True" in latest(hub, "me/custom")["README.md"].read_text()
    with pytest.raises(TernError, match=f"{pushed} names code outside tern"):
        elsewhere(scores_of, "me/custom", server.photo)
    assert elsewhere(scores_of, "me/custom", server.photo, True) == expected

    manifest["model"]["scorer"]["table"] = "/home/ada/table.npy"
    (run / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(TernError, match=r"model\.scorer\.table is /home/ada/table\.npy"):
        here(push_run, run, "me/custom", None, False)


def test_a_local_extractor_is_found_by_its_hash(hub, here, server, monkeypatch):
    run = FIXTURES / "v2" / "heads"
    here(push_run, run, "me/heads", None, False)
    assert "TERN_MODELS" in latest(hub, "me/heads")["README.md"].read_text()
    copy = here(find_model, Path("me/heads")).folder
    assert "FIXTURES" not in (copy / "run.json").read_text()
    with pytest.raises(TernError, match="Set TERN_MODELS"):
        tern.load(copy)
    monkeypatch.setenv("TERN_MODELS", str(run.parent))
    assert scores_of(copy, server.photo) == scores_of(run, server.photo)


def test_the_card_has_the_evaluation_of_these_weights_only(tern, tmp_path):
    run, results = FIXTURES / "v2" / "heads", tmp_path / "results"
    tern("evaluate", f"checkpoint={run}", f"data.path={run.parent / 'store'}", f"out={results}", "relevance=[rouge_l]")
    summary = json.loads((results / "metrics.json").read_text())
    summary["metrics"] |= {"t2i/r1": 12.34, "i2t/r1": 56.78}
    summary["intervals"] |= {"t2i/r1": [10, 15], "i2t/r1": [50, 60]}
    (results / "metrics.json").write_text(json.dumps(summary | {"split": "<b>|"}))
    card = model_card(SavedRun.open(run), "me/heads", results)
    assert "| R@1 | 12.3% (10.0 to 15.0) | 56.8% (50.0 to 60.0) |" in card
    assert r"\<b\>\| split" in card
    assert "as it came" in card
    assert "vectors of training captions and photos" in card
    assert hashlib.sha256((run / "model.safetensors").read_bytes()).hexdigest() in card
    assert str(ROOT) not in card
    with pytest.raises(TernError, match="evaluates other weights"):
        model_card(SavedRun.open(run.parent / "teran"), "me/heads", results)
