import numpy as np

from tern.index import postings
from tern.index.postings import Postings, write_postings


def test_fields_that_span_several_batches_are_sorted_as_one(tmp_path, monkeypatch):
    monkeypatch.setattr(postings, "_ROWS_PER_BATCH", 7)
    prices = np.random.default_rng(0).integers(20, size=50)
    rows = [{"price": price} for price in prices.tolist()]
    rows[30]["tags"] = ["sale", "new"]  # a field that the first batches lack
    rows[49]["tags"] = "new"
    write_postings(tmp_path, iter(rows))
    written = Postings(tmp_path)
    assert sorted(written.rows_between("price", 5.0, 9.0)) == np.flatnonzero((prices >= 5) & (prices < 9)).tolist()
    assert sorted(written.rows_between("tags", b"new", b"nex")) == [30, 49]
