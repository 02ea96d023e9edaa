"""Photos travel from a worker process as one tensor a batch, and the worker needs no weights."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from tern.backbones.family import family_of
from tern.backbones.preprocessor import Preprocessor
from tern.data.batches import PixelBatch
from tern.errors import TernError
from tern.io.photo_workers import PhotoFile
from tests.own_parts import Patches

DTYPES = [torch.uint8, torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.int64]


@pytest.fixture
def files(tmp_path):
    for number in range(3):
        pixels = np.random.default_rng(number).integers(256, size=(30 + number, 70, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
    return sorted(tmp_path.glob("*.png"))


@pytest.mark.parametrize("seed", range(10))
def test_a_batch_and_its_slices_give_back_tensors_of_any_names_shapes_and_types(seed):
    random = np.random.default_rng(seed)

    def tensor():
        values = torch.tensor(9 * random.random(random.integers(5, size=random.integers(4))))
        return values.to(DTYPES[random.integers(len(DTYPES))]).permute(random.permutation(values.ndim).tolist())

    photos = [{name: tensor() for name in "abc" if random.random() < 0.8} for _ in range(6)]
    batch = PixelBatch.of(photos)
    for rows in (slice(None), slice(2, 5), slice(4, 99), slice(3, 3)):
        assert len(batch[rows]) == len(photos[rows])
        torch.testing.assert_close(batch[rows].map(torch.clone).photos, photos[rows], atol=0, rtol=0)


def test_a_siglips_batch_takes_a_byte_for_each_colour_of_each_pixel(siglip, files):
    batch = Preprocessor(family_of(str(siglip)).image_backbone()).batch(files * 20)
    assert len(pickle.dumps(batch)) < 1.02 * 60 * 56 * 56 * 3


def test_a_pickled_preprocessor_holds_no_weights(siglip, files):
    for backbone, most_bytes in ((family_of(str(siglip)).image_backbone(), 1000), (Patches(width=1000), 10_000)):
        preprocessor = Preprocessor(backbone)
        pickled = pickle.dumps(preprocessor)
        assert len(pickled) < most_bytes
        assert torch.equal(pickle.loads(pickled).batch(files).data, preprocessor.batch(files).data)
        assert not any(weight.is_meta for weight in backbone.parameters())


def test_bytes_that_are_no_photo_are_reported_by_their_name():
    with pytest.raises(TernError, match=r"a\.tar/7\.jpg is not a readable photo"):
        Preprocessor(Patches())(PhotoFile("a.tar/7.jpg", b"no photo"))


@pytest.mark.slow
def test_a_spawned_worker_gives_the_same_batch(files):
    preprocessor = Preprocessor(Patches())
    (batch,) = DataLoader(files, 3, num_workers=1, collate_fn=preprocessor.batch, multiprocessing_context="spawn")
    torch.testing.assert_close(batch.photos, [Patches().preprocess(Image.open(file)) for file in files])
