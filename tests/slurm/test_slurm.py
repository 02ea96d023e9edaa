"""Under a real Slurm: `make slurm`. It submits small jobs to whichever cluster `sbatch` reaches."""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.export.folder.shards import rows_of, write_shards
from tests.support import ROOT, assert_same_first_step, free_port, logged, tiny_overrides, toy_store, weights_of
from tests.training.test_distributed import EXACT

pytestmark = pytest.mark.slurm
TERN, SIMULATED = [sys.executable, "-m", "tern"], [sys.executable, "-m", "tests.simulated_cuda"]
ONE_STEP = [*EXACT, "trainer.max_steps=1"]
LONG = ["trainer.max_epochs=2", "trainer.log_every_n_steps=1", "data.workers=1"]


def line(*words):
    return shlex.join(map(str, words))


def slurm(*command, status=0, **variables):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""} | variables
    done = subprocess.run(
        list(map(str, command)), env=environment, cwd=ROOT, text=True, capture_output=True, timeout=600, check=False
    )
    assert bool(done.returncode) == bool(status), done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def sbatch(tmp_path):
    """Runs a script to its end, and returns its log."""

    def run(options, script, **variables):
        try:
            slurm(
                "sbatch", "--wait", "--time=10", "-o", tmp_path / "log", *options.split(), "--wrap", script, **variables
            )
        finally:
            print(said := (tmp_path / "log").read_text())
        return said

    return run


@pytest.fixture
def commands(text_model, store, tern, train, tmp_path):
    """`train`, `evaluate` and `prepare`, and a function that compares what they wrote with one process's."""
    (source := tmp_path / "source").mkdir()
    (source / "test_caps.txt").write_text("".join(f"caption {n}\n" for n in range(21 * 5)))
    np.save(source / "test_ims.npy", np.random.default_rng(0).normal(size=(21, 3, 4)).astype(np.float32))

    def into(out):
        evaluate = [f"checkpoint={tmp_path / 'alone/run'}", f"data.path={store.folder}", "relevance=[rouge_l]"]
        return [
            ["train", *tiny_overrides(text_model, store.folder, out / "run", *ONE_STEP)],
            ["evaluate", *evaluate, f"out={out / 'results'}"],
            ["prepare", source, "--out", out / "store"],
        ]

    def compare():
        job, alone = tmp_path / "job", tmp_path / "alone"
        assert_same_first_step(job / "run", alone / "run")
        assert len(list(job.glob("run/logs/version_*"))) == 1
        assert json.loads((job / "results/metrics.json").read_text()) == json.loads(
            (alone / "results/metrics.json").read_text()
        )
        assert (job / "store/features.npy").read_bytes() == (alone / "store/features.npy").read_bytes()

    for command in into(tmp_path / "alone"):
        tern(*command)
    return into(tmp_path / "job"), compare


@pytest.mark.parametrize("launch", ["srun -N1 --ntasks-per-node=2", "srun -n2", "salloc -n2 srun"])
def test_two_tasks_are_one_job_of_two_ranks(launch, commands):
    for command in commands[0]:
        assert slurm(*launch.split(), *TERN, *command).count("as 2 ranks") == 1
    commands[1]()


@pytest.mark.parametrize(("options", "srun", "ranks"), [("-n2", ["srun"], 2), ("--ntasks-per-node=2", [], 1)])
def test_a_batch_script_works_with_srun_and_without(options, srun, ranks, commands, sbatch):
    script = " && ".join(line(*srun, *TERN, *command) for command in commands[0])
    assert sbatch(options, script).count(f"as {ranks} rank") == 3
    commands[1]()


@pytest.mark.parametrize("tasks", [1, 2])
def test_torchrun_within_srun_fails_on_bad_input(tasks, text_model, store, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    torchrun = f"{sys.executable} -m torch.distributed.run --nnodes={tasks} --nproc-per-node={2 // tasks} "
    torchrun += f"--master-addr=127.0.0.1 --master-port={free_port()} --node-rank=$SLURM_PROCID -m tern "
    script = torchrun + line("train", *tiny_overrides(text_model, store.folder, tmp_path)) + "; echo status $?"
    said = slurm("srun", f"-n{tasks}", "sh", "-c", script)
    assert said.count("status 1") == tasks
    assert said.count("is not a tern run") == 1


def test_a_port_that_is_taken_is_refused_by_all_tasks(text_model, store, tmp_path):
    command = [*TERN, "train", *tiny_overrides(text_model, store.folder, tmp_path / "job")]
    with socket.create_server(("127.0.0.1", 0)) as silent:
        said = slurm("srun", "-N1", "-n2", *command, status=1, MASTER_PORT=str(silent.getsockname()[1]))
    assert said.count("Set MASTER_ADDR and MASTER_PORT") == 2
    assert "Traceback" not in said


def test_two_steps_share_a_node(text_model, store, train, sbatch, tmp_path):
    def step(name):
        command = [*TERN, "train", *tiny_overrides(text_model, store.folder, tmp_path / name, *ONE_STEP)]
        return line("srun", "--overlap", "-n2", *command)

    assert sbatch("-n2", f"{step('first')} & {step('second')} && wait $!").count("as 2 ranks") == 2
    train(*ONE_STEP)
    for name in ("first", "second"):
        assert_same_first_step(tmp_path / name, tmp_path / "run")


@pytest.fixture
def on_gpus(text_model, store, train, tmp_path):
    """Trains on simulated GPUs, which each task sees as `visible` says. Returns those that worked."""

    def run(tasks, visible, status=0):
        (log := tmp_path / "gpus").mkdir()
        settings = [*ONE_STEP, "trainer.accelerator=auto", "trainer.precision=32-true", "data.workers=0"]
        command = line(*SIMULATED, "train", *tiny_overrides(text_model, store.folder, tmp_path / "job", *settings))
        script = f"CUDA_VISIBLE_DEVICES={visible} {command}"
        said = slurm("srun", f"-n{tasks}", "sh", "-c", script, status=status, GPU_LOG=str(log))
        if status:
            return said
        assert ("sees only its own GPU" in said) == (visible == "$SLURM_LOCALID")
        train(*ONE_STEP)
        assert_same_first_step(tmp_path / "job", tmp_path / "run")
        return sorted(file.name for file in log.iterdir())

    return run


def test_one_task_takes_all_eight_gpus(on_gpus):
    assert on_gpus(1, "0,1,2,3,4,5,6,7") == list("01234567")


@pytest.mark.parametrize("visible", ["$SLURM_LOCALID", "0,1"], ids=["gpus-per-task", "gres"])
def test_each_task_takes_its_own_gpu(visible, on_gpus):
    assert on_gpus(2, visible) == ["0", "1"]


def test_two_tasks_on_one_gpu_are_refused(on_gpus):
    assert "Two ranks have the same GPU" in on_gpus(2, "0", status=1)


@pytest.fixture(scope="module")
def long_run(text_model, tmp_path_factory):
    """The arguments of a run that takes a while, given its folder; and the weights that it ends with."""
    folder = tmp_path_factory.mktemp("long")
    store = toy_store(folder / "store", ["train"] * 160 + ["val"] * 5).folder

    def arguments(out):
        return ["train", *tiny_overrides(text_model, store, out, *LONG)]

    slurm("srun", "-n2", *TERN, *arguments(folder / "unbroken"))
    return arguments, weights_of(folder / "unbroken")


def wait_until(condition):
    deadline = time.monotonic() + 400
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def state(job):
    return slurm("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}").strip()


@pytest.fixture
def submit(tmp_path):
    jobs = []

    def run(command, *options):
        log = ["-o", tmp_path / "log", "--open-mode=append"]
        jobs.append(
            slurm("sbatch", "--parsable", "-n2", *log, *options, "--wrap", line("srun", *TERN, *command)).strip()
        )
        return jobs[-1]

    yield run
    slurm("scancel", *jobs)


def test_a_requeued_run_equals_an_unbroken_one(long_run, submit, tmp_path):
    job = submit(long_run[0](run := tmp_path / "run"), "--requeue")
    wait_until(lambda: len(logged(run, "train/loss")) > 12)
    slurm("scontrol", "requeue", job)
    wait_until(lambda: state(job) == "PENDING")
    step = torch.load(run / "last.ckpt", weights_only=True)["global_step"]
    assert step == max(logged(run, "train/loss"))
    wait_until(lambda: state(job) in ("COMPLETED", "FAILED"))  # Slurm holds it back for two minutes
    assert f"Continuing after step {step} " in (tmp_path / "log").read_text()
    torch.testing.assert_close(weights_of(run), long_run[1], atol=0, rtol=0)


@pytest.mark.parametrize("name", ["TERM", "USR1"])
def test_a_signal_saves_and_the_next_job_continues(name, long_run, submit, tmp_path):
    job = submit(command := long_run[0](run := tmp_path / "run"))
    wait_until(lambda: len(logged(run, "train/loss")) > 12)
    slurm("scancel", f"--signal={name}", job)  # what --signal does before the time limit
    wait_until(lambda: state(job) not in ("RUNNING", "COMPLETING"))
    assert f"Stopped by SIG{name}, with a checkpoint" in (tmp_path / "log").read_text()
    assert f"Continuing after step {max(logged(run, 'train/loss'))} " in slurm("srun", "-n2", *TERN, *command)
    torch.testing.assert_close(weights_of(run), long_run[1], atol=0, rtol=0)


def test_when_one_rank_fails_all_stop_with_its_message(text_model, store, tmp_path):
    failing = "+trainer.callbacks=[{_target_:tests.own_parts.FailsOnRankOne}]"
    said = slurm("srun", "-n2", *TERN, "train", *tiny_overrides(text_model, store.folder, tmp_path, failing), status=1)
    assert said.count("error: Rank 1, on") == said.count("This node's disk is gone") == 1
    assert "Traceback" not in said


@pytest.mark.parametrize("ranks", ["hydra.launcher.tasks_per_node=2", "trainer.devices=2"])
def test_a_sweep_through_submitit(ranks, text_model, store, train, tmp_path):
    sweep = tiny_overrides(text_model, store.folder, tmp_path / "sweep", *ONE_STEP, "model=tern,teran")
    launcher = ["hydra/launcher=submitit_slurm", ranks, f"hydra.sweep.dir={tmp_path / 'jobs'}"]
    slurm(*TERN, "train", "--multirun", *sweep, *launcher)
    assert sum("as 2 ranks" in file.read_text() for file in Path(tmp_path, "jobs").rglob("*_log.err")) == 2
    for model in ("tern", "teran"):
        train(*ONE_STEP, f"model={model}", out=model)
        assert_same_first_step(tmp_path / "sweep" / f"model={model}", tmp_path / model)


def test_a_killed_export_continues_on_other_ranks(siglip, submit, tmp_path):
    write_shards(tmp_path / "shards", range(6), 200)
    command = ["export", tmp_path / "shards", "--model", siglip, "--out", out := tmp_path / "out"]
    job = submit(command)
    wait_until(lambda: len(list(out.glob(".tern-export/parts/*"))) >= 3)
    slurm("scancel", "--signal=KILL", "--full", job)
    wait_until(lambda: state(job) not in ("RUNNING", "COMPLETING"))
    assert not json.loads((out / "_embeddings.json").read_text())["finished"]
    said = slurm("srun", "-n3", *TERN, *command)
    assert "as 3 ranks" in said
    assert "of 1,200 photos are encoded already" in said
    assert [(row["id"], row["price"]) for row in rows_of(out)] == [(f"{n:05}.png", n) for n in range(1200)]
