"""Real processes, joined by gloo on the loopback address."""

import json

import numpy as np
import pytest

from tests.runtime.test_launch import slurm_step
from tests.support import (
    assert_same_first_step,
    finish,
    free_port,
    logged,
    save_tokenizer,
    shop_store,
    start,
    tiny_overrides,
    toy_store,
)

pytestmark = pytest.mark.slow
EXACT = ["model.dropout=0", "optim.clip=null"]  # dropout differs by rank; clipping would hide the gradient's scale
STEPS = {
    "tern": ["model=tern", "loss.warmup_epochs=0"],
    "teran": ["model=teran", "loss.warmup_epochs=0"],
    "tern-summed": ["model=tern", "loss.warmup_epochs=1"],
    "teran-summed": ["model=teran", "loss.warmup_epochs=1", "model.pooling=Symm"],
    "uneven": ["model=teran", "loss.warmup_epochs=0", "data.batch_size=15", "data.captions_per_image=3"],
    "cached": ["model=teran", "loss.warmup_epochs=0", "trainer.chunk_size=3"],
    "distilled": ["model=teran", "loss.warmup_epochs=0", "model.distill=true"],
    "infonce": ["model=teran", "loss=infonce", "loss.temperature=0.5"],
    "custom-loss": ["model=tern", "~loss", "+loss._target_=examples.own_loss.SigmoidLoss"],
    "custom-pooling": ["loss.warmup_epochs=0", "+model.scorer._target_=examples.log_sum_exp.LogSumExp"],
    "custom-tower": [
        "~loss",
        "+loss._target_=tests.own_parts.Spread",
        "+model.image_tower._target_=tests.own_parts.FirstTwo",
    ],
    "frozen": ["model=teran", "loss.warmup_epochs=0", "model.freeze_text=true"],
}
# On a click log, with shared texts, weights and hard negatives.
CLICKS = {
    "clicks-hardest": ["loss.warmup_epochs=0", "data.group_field=sku"],
    "clicks-summed": ["loss.warmup_epochs=1", "data.captions_per_image=2"],
    "clicks-infonce": ["loss=infonce", "loss.dimensions=[8,4]"],
    "clicks-sigmoid": ["model=tern", "loss=sigmoid"],
    "clicks-custom-loss": ["model=tern", "~loss", "+loss._target_=tests.own_parts.Weighted"],
}
UNUSED_WEIGHTS = ["model.text_layers=null", "trainer.max_steps=2"]  # DDP would complain at the second step
IN_TURN = """
import json, sys
from tern.cli.app import app
for command in json.loads(sys.argv[1]):
    app(command, standalone_mode=False)
"""


def save_xlnet(folder):
    from transformers import XLNetConfig, XLNetModel

    sizes = {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16}
    XLNetModel(XLNetConfig(vocab_size=save_tokenizer(folder), **sizes)).save_pretrained(folder)
    return folder


def using_commands(runs, data, out):
    """Commands that divide images and captions; `data` is large enough that both ranks get batches."""
    commands = [["prepare", data / "source", "--out", out / "store"]]
    options = ["relevance=[rouge_l]", "save_scores=true", "trainer.accelerator=cpu"]
    for name in ("tern", "teran"):
        store, run = data / "store", runs / name
        commands += [["export", store, "--model", run, "--out", out / f"{name}.npz"]]
        commands += [["index", store, "--model", run, "--out", out / f"{name}-index"]]
        commands += [
            [
                "evaluate",
                f"checkpoint={run}",
                f"data.path={store}",
                f"out={out / name / split}",
                f"split={split}",
                *options,
            ]
            for split in ("test", "val", "train")
        ]
    return commands


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    toy_store(folder / "store", ["test"] * 131 + ["val"] * 7 + ["train"])
    shop_store(folder / "shop")
    (folder / "source").mkdir()
    (folder / "source" / "test_caps.txt").write_text("".join(f"caption {n}\n" for n in range(21 * 5)))
    np.save(folder / "source" / "test_ims.npy", np.random.default_rng(0).normal(size=(21, 3, 4)).astype(np.float32))
    return folder


@pytest.fixture(scope="module")
def two_nodes(text_model, siglip, store, data, tmp_path_factory):
    """Two torchrun nodes run many commands in turn, since starting Python takes longer than any of them."""
    out = tmp_path_factory.mktemp("two-nodes")
    commands = [
        [
            "train",
            *tiny_overrides(text_model, store.folder, out / "runs" / name, *EXACT, *settings, "trainer.max_steps=1"),
        ]
        for name, settings in STEPS.items()
    ]
    for name, settings in CLICKS.items():
        commands += [
            ["train", *tiny_overrides(text_model, data / "shop", out / name, *EXACT, *settings, "trainer.max_steps=1")]
        ]
    commands += [["train", *tiny_overrides(text_model, store.folder, out / "whole", *EXACT)]]
    for name, folder in {"siglip": siglip, "xlnet": save_xlnet(out / "xlnet-model")}.items():
        commands += [["train", *tiny_overrides(folder, store.folder, out / name, *UNUSED_WEIGHTS)]]
    commands += using_commands(out / "runs", data, out)
    (script := out / "in_turn.py").write_text(IN_TURN)
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    listed = json.dumps(commands, default=str)
    nodes = [start(*torchrun, f"--node-rank={node}", script, listed, CUDA_VISIBLE_DEVICES="") for node in (0, 1)]
    (first, _), (second, _) = finish(nodes[0], nodes[1]), finish(nodes[1])
    assert "rsum" in first
    assert not second
    return out


@pytest.mark.parametrize("name", STEPS)
def test_two_ranks_give_the_loss_and_gradients_of_one(name, two_nodes, train, tmp_path):
    train(*EXACT, *STEPS[name], "trainer.max_steps=1", "trainer.chunk_size=null")
    assert_same_first_step(two_nodes / "runs" / name, tmp_path / "run")


@pytest.mark.parametrize("name", CLICKS)
def test_two_ranks_equal_one_with_shared_texts_and_weights(name, two_nodes, data, train, tmp_path):
    train(*EXACT, *CLICKS[name], "trainer.max_steps=1", data=data / "shop")
    assert_same_first_step(two_nodes / name, tmp_path / "run")
    assert logged(two_nodes / name, "val/t2i/map") == pytest.approx(logged(tmp_path / "run", "val/t2i/map"), abs=0.02)


def test_two_nodes_train_as_one_process_does(two_nodes, train, tmp_path):
    train(*EXACT)
    for column in ("train/loss", "train/active_hinges", "val/rsum", "val/i2t/meanr"):
        assert logged(two_nodes / "whole", column) == pytest.approx(logged(tmp_path / "run", column), rel=1e-3)


@pytest.mark.parametrize("name", ["siglip", "xlnet"])
def test_two_ranks_train_a_text_model_that_leaves_weights_unused(name, two_nodes):
    assert list(logged(two_nodes / name, "val/rsum")) == [2]


def test_the_other_commands_write_the_same_on_two_ranks(two_nodes, data, tern, tmp_path):
    for command in using_commands(two_nodes / "runs", data, tmp_path):
        tern(*command)
    files = [path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.suffix in (".npy", ".npz")]
    files = [file for file in files if file.name != "digests.npz"]
    assert len(files) == 31
    for file in files:
        alone, sharded = (np.load(folder / file) for folder in (tmp_path, two_nodes))
        for key in ("images", "captions") if file.suffix == ".npz" else (...,):
            np.testing.assert_allclose(sharded[key], alone[key], atol=1e-3 if alone[key].dtype == np.float16 else 1e-5)
    for file in tmp_path.rglob("metrics.json"):
        assert json.loads((two_nodes / file.relative_to(tmp_path)).read_text()) == json.loads(file.read_text())


def test_tern_launches_a_sweep_and_an_evaluation(text_model, store, data, train, tern, tmp_path):
    settings = [*EXACT, "loss.warmup_epochs=0", "trainer.max_steps=1"]
    sweep = tiny_overrides(text_model, store.folder, tmp_path / "a, b", *settings, "model=tern,teran")
    finish(start("train.py", "--multirun", *sweep, "trainer.devices=2"))
    for model in ("tern", "teran"):
        train(*settings, f"model={model}", out=model)
        assert_same_first_step(tmp_path / "a, b" / f"model={model}", tmp_path / model)

    evaluate = ["evaluate", f"checkpoint={tmp_path / 'teran'}", f"data.path={data / 'store'}", "relevance=[]"]
    evaluate += ["trainer.accelerator=cpu"]
    printed, _ = finish(start("-m", "tern", *evaluate, f"out={tmp_path / 'two'}", "trainer.devices=2"))
    assert printed == tern(*evaluate, f"out={tmp_path / 'one'}").out
    assert (tmp_path / "two" / "metrics.json").read_text() == (tmp_path / "one" / "metrics.json").read_text()


SCRIPT = """
import json, sys, tern
store, out, overrides = json.loads(sys.argv[1])
for name in ("first", "second"):
    run = tern.train(store, f"{out}/{name}", *overrides, "trainer.devices=2")
    tern.load(f"{out}/{name}")
sys.stdout.write(f"{run.metrics['rsum']}\\n")
"""


def test_a_script_runs_to_its_end_once_on_each_rank(text_model, store, train, tmp_path):
    settings = [*EXACT, "trainer.max_steps=1"]
    (tmp_path / "script.py").write_text(SCRIPT)
    given = [store.folder, tmp_path, tiny_overrides(text_model, "", "", *settings)[2:]]
    printed, _ = finish(start(tmp_path / "script.py", json.dumps(given, default=str)))
    assert list(map(float, printed.split())) == pytest.approx([logged(tmp_path / "second", "val/rsum")[1]] * 2)
    train(*settings)
    assert_same_first_step(tmp_path / "second", tmp_path / "run")


def test_tasks_with_slurms_variables_train_together(text_model, store, train, tmp_path):
    settings, job = [*EXACT, "trainer.max_steps=1"], slurm_step()
    arguments = tiny_overrides(text_model, store.folder, tmp_path / "job", *settings)
    tasks = [start("train.py", *arguments, **job, SLURM_PROCID=task) for task in "01"]
    assert [bool(finish(task, *tasks)[0]) for task in tasks] == [True, False]
    train(*settings)
    assert_same_first_step(tmp_path / "job", tmp_path / "run")


@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_that_fails_before_the_others_meet_it_stops_them(failing, data, tmp_path):
    sources, job = [data / "source"] * 2, slurm_step()
    sources[failing] = tmp_path / "not-on-this-node.csv"
    tasks = [
        start("-m", "tern", "prepare", source, "--out", tmp_path / "store", **job, SLURM_PROCID=str(task))
        for task, source in enumerate(sources)
    ]
    messages = [finish(task, *tasks, status=1)[1] for task in tasks]
    assert "not-on-this-node.csv" in messages[failing]
    assert "before all had started. See its message." in messages[1 - failing]


def test_bad_input_stops_both_ranks_with_one_message(text_model, store, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    arguments = tiny_overrides(text_model, store.folder, tmp_path, "trainer.devices=2")
    _, err = finish(start("train.py", *arguments), status=1)
    assert err.count("is not a tern run") == 1
    assert "Traceback" not in err
