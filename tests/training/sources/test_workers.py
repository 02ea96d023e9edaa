"""The processes that read batches ahead: they change no weight, and no failure of theirs hangs the run."""

import multiprocessing
import os
import pickle
import shutil
import signal
import time

import psutil
import pytest
import pytorch_lightning as pl
import torch

import tern as library
from tern.data.joined import JoinedStores
from tern.training.sources import prefetch
from tern.training.sources.prefetch import prefetched
from tests.support import batches_for, finish, logged, start, tiny_model, tiny_overrides, weights_of
from tests.training.sources.tables import TINY, write_source

CPU = torch.device("cpu")


def test_a_reader_is_pickled_without_the_model_or_the_features(text_model, store):
    batches = batches_for(tiny_model(text_model), store, region_dropout=0.3)
    assert len(pickle.dumps(batches.reader)) < 1000
    reader, plan = pickle.loads(pickle.dumps((batches.reader, batches.plan(1))))
    assert torch.equal(reader(plan).images.features.values, batches[1].images.features.values)
    assert len(pickle.loads(pickle.dumps(JoinedStores([store])))) == len(store)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "overrides"), [("fork", []), ("spawn", []), ("spawn", ["data.crop=0.5"])])
def test_workers_live_across_epochs_and_change_no_weight(method, overrides, table, pretrained, tmp_path, monkeypatch):
    workers = set()

    class Watch(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            workers.update(child.pid for child in multiprocessing.active_children())
            if trainer.global_step == 1:  # the workers then find nothing, and the training process steps in
                shutil.rmtree(tmp_path / "cache/activations")

    monkeypatch.setattr(prefetch, "_start_method", lambda: method)
    settings = [*TINY, f"model.pretrained={pretrained}", "trainer.steps=7", *overrides]
    library.train(table, tmp_path / "alone", *settings)
    library.train(table, tmp_path / "run", *settings, "data.workers=1", callbacks=[Watch()])
    torch.testing.assert_close(weights_of(tmp_path / "run"), weights_of(tmp_path / "alone"), atol=1e-4, rtol=0)
    assert len(workers) == 1 and not multiprocessing.active_children()


@pytest.mark.slow
def test_batches_of_512_photos_pass_under_the_usual_limit_on_open_files(table, pretrained, tmp_path):
    resource = pytest.importorskip("resource")
    table = write_source(tmp_path / "many", ["train"] * 256 + ["val"] * 4)
    settings = [*TINY, f"model.pretrained={pretrained}", "data.batch_size=512", "data.captions_per_image=1"]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        library.train(table, tmp_path / "run", *settings, "data.crop=0.5", "data.workers=2", "trainer.steps=4")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert max(logged(tmp_path / "run", "train/loss")) == 4


def refuse(_):
    raise library.TernError("A photo is gone.")


def crash(_):
    return 1 / 0


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


def exhaust_descriptors(_):
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    return [torch.zeros(1) for _ in range(512)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("read", "error", "message"),
    [
        (refuse, library.TernError, "^A photo is gone.$"),
        (crash, ZeroDivisionError, "in crash"),
        (die, library.TernError, "A process that reads batches has died"),
        (exhaust_descriptors, library.TernError, "cannot hand over its batch.*Too many open files"),
    ],
)
def test_a_workers_failure_reaches_the_caller(read, error, message):
    with pytest.raises(error, match=message):
        list(prefetched(read, range(3), 1, CPU))
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_a_worker_that_dies_during_a_step_is_reported(train_here):
    class Kill(pl.Callback):
        def on_train_batch_end(self, *_):
            multiprocessing.active_children()[0].kill()
            time.sleep(30)  # torch's signal handler interrupts this

    with pytest.raises(library.TernError, match="A process that reads batches has died"):
        train_here("data.workers=1", callbacks=[Kill()])


@pytest.mark.slow
def test_a_script_without_a_main_guard_fails_under_spawn_instead_of_hanging(tmp_path):
    (tmp_path / "script.py").write_text(
        "import functools, multiprocessing, operator, torch\n"
        "from tern.training.sources.prefetch import prefetched\n"
        "multiprocessing.set_start_method('spawn', force=True)\n"
        "list(prefetched(functools.partial(operator.getitem, bytes(10**6)), range(3), 1, torch.device('cpu')))\n"
    )
    assert '`if __name__ == "__main__":`' in finish(start(tmp_path / "script.py"), status=1)[1].splitlines()[-1]


@pytest.mark.slow
def test_ctrl_c_ends_the_workers_too(text_model, store, tmp_path):
    settings = ["data.workers=2", "trainer.max_epochs=1000", "trainer.log_every_n_steps=1"]
    process = start("train.py", *tiny_overrides(text_model, store.folder, tmp_path / "run", *settings))
    while process.poll() is None and not logged(tmp_path / "run", "train/loss"):
        time.sleep(0.05)
    workers = psutil.Process(process.pid).children()
    for member in (*workers, process):  # a terminal signals the whole group
        member.send_signal(signal.SIGINT)
    _, err = finish(process, status=128 + signal.SIGINT)
    assert "Stopped by Ctrl-C" in err and "Traceback" not in err
    assert len(workers) >= 2 and not psutil.wait_procs(workers, timeout=10)[1]
