"""What differs on Windows and macOS, as far as Linux can show it."""

import pytest
import torch.distributed as dist

from tern.runtime import launch, torchrun
from tern.runtime.placement import Placement
from tests.simulated_cuda import simulated_gpus


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_gpus_talk_through_gloo_where_there_is_no_nccl(has_nccl, backend, monkeypatch):
    chosen = []
    monkeypatch.setattr(launch, "_store", dist.HashStore)
    monkeypatch.setattr(launch, "hand_over_to_ranks", lambda _: None)
    monkeypatch.setattr(launch, "read_placement", lambda: Placement(world_size=2, local_world_size=2))
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    with simulated_gpus("A", "B"), monkeypatch.context() as patch:
        patch.setattr(dist, "init_process_group", lambda name, *_, device_id: chosen.append((name, str(device_id))))
        with launch.on_devices(2):
            pass
    assert chosen == [(backend, "cuda:0" if has_nccl else "None")]


def test_ranks_meet_without_libuv_on_windows(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", "win32")
        store = torchrun._host_store.__wrapped__("127.0.0.1", 0)
    assert not store.libuvBackend
    dist.TCPStore("127.0.0.1", store.port).set("key", "value")
    assert store.get("key") == b"value"
