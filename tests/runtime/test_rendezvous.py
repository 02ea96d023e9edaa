from tern.runtime.placement import Placement
from tern.runtime.rendezvous import Rendezvous
from tests.support import free_port


def test_the_next_job_of_a_sweep_finds_none_of_the_last_ones_keys():
    place = Placement(port=free_port())
    first = Rendezvous(place)
    first.store.set("gpu", "taken")
    first.close()
    second = Rendezvous(place)
    assert not second.store.check(["gpu"])
    second.close()
