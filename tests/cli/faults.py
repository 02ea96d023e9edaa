"""Runs a command in a process that is killed, or whose disk fills, at a chosen moment."""

import io
import itertools
import multiprocessing
import os
import resource
import signal
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

# Children fork from a server that has imported these, since starting Python takes longer than any command.
_PRELOADED = [
    "tern.training.fit",
    "tern.evaluation.pipeline",
    "tern.index.api",
    "transformers.models.bert.modeling_bert",
]
_CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree"}


class Outcome(NamedTuple):
    status: int
    err: str = ""
    changes: int = 0  # to files and folders
    seconds: float = 0.0


def context():
    forking = multiprocessing.get_context("forkserver")
    forking.set_forkserver_preload([__name__, *_PRELOADED])
    return forking


def is_change(event, details):
    """Of the disk, for an audit hook."""
    return event in _CHANGES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))


def run(arguments, folder, *, kill_at_change=None, kill_after_seconds=None, largest_file=None):
    """`folder` is the working directory, and holds the cache."""
    ours, theirs = context().Pipe(duplex=False)
    arguments = [str(argument) for argument in arguments]
    child = context().Process(target=_child, args=(arguments, folder, kill_at_change, largest_file, theirs))
    child.start()
    theirs.close()
    try:
        ours.recv()
        if ours.poll(kill_after_seconds or 300):
            return ours.recv()
    except EOFError:
        pass
    finally:
        child.kill()
        child.join()
    return Outcome(child.exitcode)


def _child(arguments, folder, kill_at_change, largest_file, parent):
    from tern.cli.app import main

    os.chdir(folder)
    os.environ["TERN_CACHE"] = str(folder / "cache")
    sys.argv, changes, err = ["tern", *arguments], itertools.count(), io.StringIO()

    def watch(event, details):
        if is_change(event, details) and next(changes) == kill_at_change:
            os.kill(os.getpid(), signal.SIGKILL)

    if largest_file is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    sys.addaudithook(watch)
    parent.send("started")
    started = time.monotonic()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(err):
            main()
    except SystemExit as stop:
        parent.send(Outcome(stop.code or 0, err.getvalue(), next(changes), time.monotonic() - started))
