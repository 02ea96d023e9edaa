import numpy as np
import pytest

from tern.index.id_lookup import IdLookup, write_hash_order


@pytest.mark.parametrize("is_saved", [True, False])
def test_a_lookup_finds_what_a_scan_finds_also_where_hashes_repeat(is_saved, tmp_path):
    random = np.random.default_rng(0)
    # Neighbours at the top of the range would be confused by any detour through floats.
    values = np.iinfo(np.uint64).max - np.arange(300, dtype=np.uint64)
    hashes = random.choice(values[20:-20], 400)
    write_hash_order(tmp_path, hashes)
    lookup = IdLookup(hashes, tmp_path if is_saved else None)
    for count in (0, 1, 7, 1000):
        wanted = random.choice(values, count)
        assert lookup.rows_with_hashes(wanted).tolist() == np.flatnonzero(np.isin(hashes, wanted)).tolist()
