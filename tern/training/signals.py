"""The signals with which a scheduler says that a job's time is up."""

import os
import signal
import threading
from collections.abc import Callable

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


def on_stop_signals(note: Callable[[int], None]) -> None:
    """Call `note` with each such signal's number. Lightning puts the earlier handlers back when training ends.

    Its own handler starts a collective in the middle of whatever the rank is doing, which can hang.
    """
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            signal.signal(number, lambda received, _: note(received))


def obey_only_the_parent(_: int) -> None:
    """For a loader's workers. Slurm signals every process of a job, and a dead worker would end training unsaved."""
    if not hasattr(signal, "sigwaitinfo"):  # where there is no Slurm either
        return
    parent = os.getppid()

    def wait() -> None:
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=wait, daemon=True).start()
