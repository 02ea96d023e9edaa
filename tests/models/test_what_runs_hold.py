"""What a run holds by default: no vector of a training item, and under `finetune` only the pretrained weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import tern as library
from tern.data.captions import read_captions
from tern.data.scenes import draw_scenes
from tern.data.store import Store
from tern.data.store_writer import write_store
from tern.models.saving import load_model
from tern.preparation import PhotoSource
from tests.fixtures.write import PLACEHOLDER, move
from tests.support import logged, weights_of

CPU = torch.device("cpu")
FIXTURES = Path(__file__).parents[1] / "fixtures"
ONE_STEP = ["data.batch_size=10", "data.workers=0", "trainer.max_steps=1", "trainer.precision=32-true"]
FINETUNE = ["experiment=finetune", "model.unfrozen_layers=1", "model.lora_rank=2", "data.similar_images=null"]


@pytest.fixture(scope="module")
def scenes(siglip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("held")
    draw_scenes(folder / "scenes", {"train": 4, "val": 2, "test": 1})
    collection = read_captions(folder / "scenes")
    write_store(collection, PhotoSource(collection, str(siglip), CPU), folder / "store")
    return Store(folder / "store")


def tensors_in(saved):
    if isinstance(saved, torch.Tensor):
        return [saved]
    if isinstance(saved, dict | list | tuple):
        values = saved.values() if isinstance(saved, dict) else saved
        return [tensor for value in values for tensor in tensors_in(value)]
    return []


def arrays_of(file):
    if file.suffix == ".safetensors":
        return tensors_in(safetensors.torch.load_file(file))
    if file.suffix == ".ckpt":
        return tensors_in(torch.load(file, weights_only=True))
    if file.suffix == ".npz":
        return [torch.from_numpy(array.astype(np.float32)) for array in np.load(file).values()]
    assert file.suffix in (".json", ".yaml", ".csv"), f"{file} may hold arrays that this test does not read"
    return []


def files_with_training_vectors(run, scenes, pretrained):
    """The files in which a row is a multiple of a training photo's or caption's vector, before or after training."""
    train, models = scenes.collection.split("train"), [library.load(pretrained), library.load(run / "last.ckpt")]
    photos = [model.encode_images([train.photo(image) for image in train.images]).vectors for model in models]
    vectors = torch.cat(photos + [model.encode_texts(train.captions).vectors for model in models])
    width, found = vectors.shape[1], set()
    for file in filter(Path.is_file, run.rglob("*")):
        rows = [array.reshape(-1, width).float() for array in arrays_of(file) if array.shape[-1:] == (width,)]
        if rows and torch.cdist(F.normalize(torch.cat(rows), dim=1), vectors).min() < 2e-3:
            found.add(file.name)
    return found


@pytest.mark.parametrize(
    "recipe",
    [
        ["experiment=siglip2"],
        FINETUNE,
        pytest.param([*FINETUNE, "model=teran", "loss.dimensions=[4]"], marks=pytest.mark.slow),
        pytest.param([*FINETUNE[1:], "experiment=finetune_gpu"], marks=pytest.mark.slow),
    ],
)
def test_no_file_holds_a_training_items_vector(recipe, scenes, siglip, tmp_path):
    library.train(scenes.folder, tmp_path / "run", *recipe, *ONE_STEP)
    assert not files_with_training_vectors(tmp_path / "run", scenes, siglip)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tern", "teran"])
def test_nor_does_a_file_of_a_model_over_regions(model, train, scenes, siglip, tmp_path):
    train(f"model={model}", "trainer.max_steps=1", "model.freeze_text=true", data=scenes.folder)
    assert not files_with_training_vectors(tmp_path / "run", scenes, siglip)


def test_the_hubness_correction_stores_them_only_in_the_run_that_asks_for_it(scenes, siglip, tmp_path):
    settings = ["experiment=siglip2", *ONE_STEP, "data.batch_size=20", "optim.lr=0"]
    library.train(scenes.folder, tmp_path / "run", *settings, "model.hubness=0.5")
    assert "last.ckpt" in files_with_training_vectors(tmp_path / "run", scenes, siglip)
    library.train(scenes.folder, tmp_path / "next", *settings, f"init_from={tmp_path / 'run/last.ckpt'}")
    assert not files_with_training_vectors(tmp_path / "next", scenes, siglip)


def test_finetune_changes_only_the_pretrained_weights_and_logs_their_rate(scenes, tmp_path):
    rates = ["optim.lr=0.01", "optim.pretrained_lr_scale=3", "optim.warmup_steps=0", "optim.schedule=constant"]
    library.train(scenes.folder, tmp_path / "run", *FINETUNE, *ONE_STEP, *rates)
    weights = weights_of(tmp_path / "run")
    assert all(name.startswith(("model.image.backbone.", "model.text.backbone.")) for name in weights)
    assert logged(tmp_path / "run", "train/lr") == {1: pytest.approx(0.01)}  # that of the projections
    # Adam's first step moves a weight by the learning rate, and LoRA's B starts at zero.
    largest_step = max(weight.abs().max() for name, weight in weights.items() if "lora_B" in name)
    assert largest_step == pytest.approx(0.03, rel=1e-3)


def test_calibration_reads_no_training_data(scenes, tmp_path):
    library.train(scenes.folder, tmp_path / "run", *FINETUNE, *ONE_STEP, "model=teran")
    load_model(tmp_path / "run", CPU).calibrate(None, lambda _: pytest.fail("It encoded training images."))


def test_a_model_with_nothing_to_train_is_refused(scenes, tmp_path):
    frozen = ["model.unfrozen_layers=0", "model.lora_rank=null", "model.unfrozen_projections=false"]
    with pytest.raises(library.TernError, match="no weights to train"):
        library.train(scenes.folder, tmp_path / "run", *FINETUNE, *frozen)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_released_run_without_the_correction_opens_and_continues(version, tern, tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES / version, tmp_path.resolve() / "fixtures")
    move(folder, PLACEHOLDER, folder)
    monkeypatch.chdir(folder)
    for file in (Path("heads/run.json"), Path("heads/config.yaml")):
        file.write_text(
            file.read_text().replace('hubness": 0.5', 'hubness": 0.0').replace("hubness: 0.5", "hubness: 0.0")
        )
    assert library.load("heads").encode_texts(["a boat"]).vectors.isfinite().all()
    arguments = json.loads(Path("answers.json").read_text())["training"]["heads"]
    assert "Continuing after step" in tern("train", *arguments, "model.hubness=0", "trainer.max_epochs=3").err
    assert not [name for name in weights_of("heads") if "hubness" in name]
