"""Hugging Face and PyTorch data sets. The oracle is the same data as a table and files."""

import csv
import itertools
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

import tern as library
from tern.data.datasets import open_dataset
from tern.data.layout import Overrides
from tern.data.seen_photos import SeenPhotos
from tests.support import weights_of
from tests.training.sources.tables import TINY


def rows_of(table, split):
    with table.open() as stream:
        rows = [row for row in csv.DictReader(stream) if row["split"] == split]
    return [(table.parent / "pictures" / row["image"], row["caption"]) for row in rows]


class Decoding(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        photo, caption = self.rows[index]
        with Image.open(photo) as image:
            return image.convert("RGB"), caption


def hugging_face(rows):
    datasets = pytest.importorskip("datasets")
    columns = {"picture": [photo.read_bytes() for photo, _ in rows], "text": [caption for _, caption in rows]}
    return datasets.Dataset.from_dict(columns).cast_column("picture", datasets.Image())


@pytest.mark.slow
@pytest.mark.parametrize("make", [hugging_face, Decoding])
def test_a_data_set_trains_and_is_evaluated_as_its_files(make, table, pretrained, tmp_path):
    dataset = {
        split: make(rows_of(table, split[:3] if split == "validation" else split))
        for split in ("train", "validation", "test")
    }
    if make is hugging_face:
        dataset = pytest.importorskip("datasets").DatasetDict(dataset)
    settings = [*TINY, f"model.pretrained={pretrained}", "data.crop=0.5"]
    library.train(table, tmp_path / "files", *settings)
    library.train(dataset, tmp_path / "run", *settings, "trainer.max_steps=1")
    library.train(dataset, tmp_path / "run", *settings, "data.workers=1")
    torch.testing.assert_close(weights_of(tmp_path / "run"), weights_of(tmp_path / "files"), atol=0, rtol=0)
    seen, of_files = (SeenPhotos.read(tmp_path / run / "digests.npz") for run in ("run", "files"))
    assert seen.is_complete == np.array_equal(seen.train, of_files.train) == (make is hugging_face)

    found = library.evaluate(tmp_path / "run/last.ckpt", dataset, tmp_path / "results", "relevance=[]")
    assert "data:image/jpeg" in (tmp_path / "results/report.html").read_text()
    assert "rsum" in found and found == library.evaluate(
        tmp_path / "files/last.ckpt", table, tmp_path / "other", "relevance=[]"
    )


def test_fields_get_their_roles_and_rows_of_one_photo_are_merged(table, caplog):
    first, second = (table.parent / "pictures" / name for name in ("0.png", "1.png"))
    rows = [
        {"file": str(first), "query": "red dog", "clicks": 3, "sku": "a"},
        {"file": first.read_bytes(), "query": "blue cat", "clicks": 0, "sku": "a"},
        {"file": "absent.png", "query": "boat", "clicks": 1, "sku": "c"},
        {"file": second, "query": "tree", "clicks": 1, "sku": "b"},
    ]
    images = open_dataset(rows, Overrides(caption_field="query", weight_field="clicks", group_field="sku"))
    found = [(image.captions, image.weights, image.negatives, image.group) for image in images.collection.images]
    assert found == [(("red dog",), (3.0,), ("blue cat",), "a"), (("tree",), (1.0,), (), "b")]
    assert pickle.loads(pickle.dumps(images)).photo(1) == second
    assert "Skipped images whose photo is unreadable (1): 2 (absent.png does not exist)" in caplog.text


class Augmenting:
    draws = itertools.count()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return Image.new("L", (2, 2), next(self.draws)), "a dog"


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([(torch.zeros(3, 2, 2), "a dog")], "each image as a Tensor. Leave out its transform"),
        ([(b"photo", 7)], r"must be an \(image, text\) pair or a dict"),
        ([{"a": b"photo", "b": b"photo", "caption": "a dog"}], "any of a, b could be the photo"),
        (iter([]), "must have a length"),
        ({"train": []}, "The split train is empty"),
        ({"extra": [(b"photo", "a dog")]}, "'extra' is not a split"),
        (Augmenting(), "another photo each time"),
    ],
)
def test_a_data_set_that_cannot_be_used_is_refused(dataset, message):
    with pytest.raises(library.TernError, match=message):
        open_dataset(dataset, Overrides())
