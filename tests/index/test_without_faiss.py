"""A small index needs no FAISS, and a large one loads it as macOS requires."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import faiss
import numpy as np
import pytest
from PIL import Image

from tern import Index
from tern.index.shortlist import Shortlist
from tern.index.shortlist_building import filled_index, write_index
from tests.support import finish, start


@pytest.fixture
def vectors():
    return np.random.default_rng(0).normal(size=(500, 24)).astype(np.float16)


def test_a_small_flat_index_is_faisss_own_in_its_file_and_its_answers(vectors, tmp_path):
    oracle = faiss.IndexFlatIP(24)
    oracle.add(vectors.astype(np.float32))
    write_index(filled_index("Flat", vectors), tmp_path / "flat.faiss")
    assert (tmp_path / "flat.faiss").read_bytes() == faiss.serialize_index(oracle).tobytes()
    queries = np.random.default_rng(1).normal(size=(20, 24)).astype(np.float32)
    scores, rows = Shortlist(tmp_path / "flat.faiss", vectors).search(queries, 7)
    expected_scores, expected_rows = oracle.search(queries, 7)
    np.testing.assert_array_equal(rows, expected_rows)
    np.testing.assert_allclose(scores, expected_scores, rtol=1e-5)


def test_a_small_index_is_built_changed_and_searched_without_faiss(siglip, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)  # importing it now fails
    (tmp_path / "photos").mkdir()
    for colour in ("red", "blue"):
        Image.new("RGB", (32, 32), colour).save(tmp_path / f"photos/{colour}.png")
    index = Index.build(tmp_path / "photos", tmp_path / "index", model=siglip)
    index.add([tmp_path / "photos/red.png"], ids=["copy"])
    index.delete(["blue.png"])
    assert sorted(hit.id for hit in index.search("a boat")) == ["copy", "red.png"]
    assert len(index.duplicates()) == 1


@pytest.mark.slow
def test_no_module_imports_faiss_at_its_top():
    program = "import sys, tern.index.api, tern.index.build, tern.web.app; print('faiss' in sys.modules)"
    assert finish(start("-c", program))[0].strip() == "False"


def test_on_macos_faiss_may_start_its_own_openmp_but_no_threads(vectors, tmp_path, monkeypatch):
    write_index(filled_index("SQ8", vectors), tmp_path / "codes.faiss")
    shortlist = Shortlist(tmp_path / "codes.faiss", vectors)
    monkeypatch.setattr(os, "environ", {})

    def threads_after_a_search():
        faiss.omp_set_num_threads(2)
        shortlist.nearest(vectors[0].astype(np.float32), 3)
        return faiss.omp_get_max_threads()

    with ThreadPoolExecutor(1) as request_thread:
        monkeypatch.setattr(sys, "platform", "linux")
        assert (request_thread.submit(threads_after_a_search).result(), os.environ.get("KMP_DUPLICATE_LIB_OK")) == (
            2,
            None,
        )
        monkeypatch.setattr(sys, "platform", "darwin")
        assert (request_thread.submit(threads_after_a_search).result(), os.environ["KMP_DUPLICATE_LIB_OK"]) == (
            1,
            "TRUE",
        )
