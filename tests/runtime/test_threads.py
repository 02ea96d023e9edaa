"""OpenMP itself says how long its idle threads spin. benchmarks/threads.py measures what that gains."""

import os
import re
import sys

import pytest

from tests.support import finish, start

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it asks GNU's OpenMP")]


@pytest.mark.parametrize(
    ("program", "users_settings", "turns"),
    [
        ("from tern import load", {}, 3000),
        ("import tern.cli.app, torch", {"OMP_WAIT_POLICY": "active"}, 30_000_000_000),
        ("import tern.cli.app, torch", {"GOMP_SPINCOUNT": "7"}, 7),
    ],
)
def test_idle_threads_spin_briefly_unless_the_user_says_otherwise(program, users_settings, turns, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OMP_", "GOMP_", "KMP_"))]:
        monkeypatch.delenv(name)
    _, said = finish(start("-c", program, OMP_DISPLAY_ENV="verbose", **users_settings))
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", said)) == {str(turns)}
