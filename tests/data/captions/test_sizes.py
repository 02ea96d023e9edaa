"""The authors' Flickr30k download, whose photo sizes lie in a pickle."""

import json
import os
import pickle

import numpy as np
import pytest

from tern.data.store import Store


@pytest.fixture
def download(tmp_path):
    images = [{"imgid": n, "filename": f"{9 - n}.jpg", "split": "test", "sentences": [{"raw": "a"}]} for n in (0, 1)]
    for folder in ("annotations", "images", "features_36/bu_att", "features_36/bu_box"):
        (tmp_path / "f30k" / folder).mkdir(parents=True)
    (tmp_path / "f30k/annotations/dataset_flickr30k.json").write_text(json.dumps({"images": images}))
    for number in (0, 1):
        np.savez(tmp_path / f"f30k/features_36/bu_att/{number}.npz", feat=np.ones((1, 4)))
        np.save(tmp_path / f"f30k/features_36/bu_box/{number}.npy", np.array([[10.0, 20, 50, 100]]))
    return tmp_path / "f30k"


@pytest.mark.parametrize("source", [".", "annotations", "annotations/dataset_flickr30k.json"])
def test_boxes_are_scaled_by_the_listed_sizes(source, download, tern, tmp_path):
    (download / "images/sizes.pkl").write_bytes(pickle.dumps([(100, 200), (500, 400)], protocol=2))
    assert "sizes.pkl" in tern("prepare", download / source, "--out", tmp_path / "store").err
    np.testing.assert_allclose(Store(tmp_path / "store").boxes, [[0.1, 0.1, 0.5, 0.5], [0.02, 0.05, 0.1, 0.25]])


def test_a_pickle_that_would_run_code_is_refused(download, tern, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (download / "images/sizes.pkl").write_bytes(pickle.dumps([Trap()]))
    assert "it would run" in tern("prepare", download, "--dry-run", status=1).err
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("content", [b"", pickle.dumps([(1, 2), (3, 4)])[:-3], pickle.dumps([(1, 2), ("a", 4)])])
def test_a_damaged_list_is_named(content, download, tern):
    (download / "images/sizes.pkl").write_bytes(content)
    assert "Download it again" in tern("prepare", download, "--dry-run", status=1).err


def test_a_list_for_other_images_is_not_used(download, tern, tmp_path):
    (download / "images/sizes.pkl").write_bytes(pickle.dumps([(100, 200)] * 3))
    assert "3 sizes for the 2 images" in tern("prepare", download, "--out", tmp_path / "store").err
    assert Store(tmp_path / "store").boxes is None
