"""Training from WebDataset's tar shards and from Parquet. Photo n is a flat colour that spells n."""

import csv
import io
import json
import multiprocessing
import os
import re
import shutil
from collections import Counter
from contextlib import closing
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

import tern as library
from tern.errors import TernError
from tern.io.packed import PackedReader
from tern.runtime.composition import compose_config
from tern.training.api import training_settings
from tern.training.initial_model import initial_model
from tern.training.sources import collection_batches, stream, stream_splits
from tern.training.sources.built_in import built_in_source
from tern.training.sources.stream_order import LANES, StreamOrder
from tests.data.captions.test_shards import write_parquet, write_tar
from tests.support import assert_same_first_step, finish, logged, save_dual_encoder, start, weights_of

TINY = ["experiment=finetune", "model.unfrozen_layers=1", "model.lora_rank=2", "trainer.precision=32-true"]
TINY += ["data.batch_size=4", "data.captions_per_image=1", "data.similar_images=2", "optim.warmup_steps=0"]
TINY += ["trainer.max_epochs=2", "trainer.accelerator=cpu", "validation.times=1", "validation.shares=null"]
WINDOWS = "data.shuffle_buffer=16"


def photo(number):
    Image.new("RGB", (8, 8), (number % 256, number // 256, 0)).save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()


def sample(number, captions=1, **fields):
    texts = [" ".join(chr(97 + int(digit)) for digit in f"{number}{place}") for place in range(captions)]
    return {"name": f"{number}.png", "photo": photo(number), "caption": texts} | fields


def write(file, samples):
    described = [{key: value for key, value in row.items() if key not in ("name", "photo")} for row in samples]
    images = [{"image": {"bytes": row["photo"], "path": row["name"]}} for row in samples]
    rows = [image | row for image, row in zip(images, described, strict=True)]
    if file.suffix == ".parquet":
        write_parquet(file, rows, row_group_size=7)
    elif file.suffix == ".arrow":
        table = pa.Table.from_pylist(rows)
        with pa.ipc.new_stream(str(file), table.schema) as stream:
            stream.write_table(table, 7)
    else:
        members = {row["name"]: row["photo"] for row in samples}
        members |= {f"{row['name']}.json": json.dumps(fields) for row, fields in zip(samples, described, strict=True)}
        write_tar(file, members)


def write_set(folder, samples, sizes=None, suffix="tar"):
    """Training shards of these sizes, and a val shard of the photos 900 to 902."""
    folder.mkdir(parents=True, exist_ok=True)
    ends = np.cumsum(sizes or [len(samples)])
    for shard, (first, end) in enumerate(zip([0, *ends], ends, strict=False)):
        write(folder / f"train-{shard}.{suffix}", samples[first:end])
    write(folder / f"val-0.{suffix}", [samples[0] | sample(number) for number in range(900, 903)])
    return folder


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return save_dual_encoder(tmp_path_factory.mktemp("siglip"), layers=2)


@pytest.fixture
def open_source(pretrained, tmp_path):
    def of(path, *more):
        overrides = [f"data.path={path}", f"out={tmp_path / 'run'}", f"model.pretrained={pretrained}", *TINY, *more]
        settings = training_settings(compose_config("train", overrides, None), overrides)
        source = built_in_source(settings)
        source.setup(initial_model(settings, source.features, torch.device("cpu")))
        source.fill_caches()
        return source

    return of


@pytest.fixture
def tune(pretrained, tmp_path):
    def run(path, *more, out="run"):
        return library.train(path, tmp_path / out, f"model.pretrained={pretrained}", *TINY, *more)

    return run


def batches(source, step=0):
    with closing(source):
        return list(source.batches(step))


def numbers(batch):
    """Read from the pixels."""
    return [int(photo["pixels"][0, 0, 0]) + 256 * int(photo["pixels"][0, 0, 1]) for photo in batch.images.photos]


def contents(batch):
    return batch.step, batch.pairs.caption_ids, batch.pairs.weights.tolist(), batch.images.data.numpy().tobytes()


def test_an_epoch_has_each_bundle_once_and_each_lane_reads_forwards():
    random = np.random.default_rng(0)
    for seed in range(40):
        counts = [random.integers(30, size=random.integers(5)) for _ in range(random.integers(6))] + [np.array([9])]
        per_step, most_steps = random.integers(1, 10, 2).tolist()
        order = StreamOrder(counts, per_step, most_steps, seed)
        lanes = [[] for _ in range(LANES)]
        for window in range(order.windows):
            stretches = list(order.stretches(1, window))
            steps = order.steps(window)
            assert sum(len(stretch.bundles) for stretch in stretches) == per_step * len(steps) <= per_step * most_steps
            assert {order.window_of(step) for step in steps} == {window}
            for lane, shard, page, bundles in stretches:
                assert bundles.stop <= counts[shard][page]
                lanes[lane] += [(shard, counts[shard][:page].sum() + bundle) for bundle in bundles]
        read = [place for lane in lanes for place in lane]
        assert len(set(read)) == len(read) == sum(map(sum, counts)) // per_step * per_step
        for (shard, place), following in pairwise(read):
            assert following == (shard, place + 1) or (following[1] == 0 and place + 1 == counts[shard].sum())


@pytest.mark.parametrize(
    ("suffix", "sizes"), [("tar", [1, 40, 7]), ("tar.gz", [48]), ("parquet", [45, 3]), ("arrow", [45, 3])]
)
def test_an_epoch_shows_each_caption_once_with_its_photo(suffix, sizes, open_source, tmp_path):
    samples = [sample(number, captions=1 + number % 3) for number in range(48)]  # 64 bundles of up to two
    shards = write_set(tmp_path / "shards", samples, sizes, suffix)
    source = open_source(shards, WINDOWS, "data.batch_size=8", "data.captions_per_image=2")
    first, second = batches(source), batches(source, source.steps_per_epoch)
    assert source.steps_per_epoch == 16
    assert source.val.image_ids == ["900.png", "901.png", "902.png"]
    for epoch in (first, second):
        shown = [caption for batch in epoch for caption in batch.pairs.caption_ids]
        assert sorted(shown) == sorted(f"{n}.png#{place}" for n in range(48) for place in range(1 + n % 3))
        for batch in epoch:
            photos = np.repeat(numbers(batch), batch.pairs.caption_counts)
            assert [f"{n}.png" for n in photos] == [name.partition("#")[0] for name in batch.pairs.caption_ids]
    assert list(map(numbers, first)) != list(map(numbers, second))


def test_one_file_that_is_sorted_by_class_is_mixed(open_source, tmp_path):
    shards = write_set(tmp_path / "shards", [sample(number) for number in range(640)], suffix="parquet")
    source = open_source(shards, "data.shuffle_buffer=32", "data.batch_size=32", "trainer.max_steps=2")
    with closing(source):
        assert {number // 80 for number in numbers(next(source.batches(0)))} == set(range(8))


def test_ranks_share_the_batches_of_one_process_and_read_only_their_photos(open_source, tmp_path, monkeypatch):
    shards = write_set(tmp_path / "shards", [sample(number) for number in range(50)], [49, 1])
    settings = [WINDOWS, "data.batch_size=8", "data.crop=0.5", "trainer.max_epochs=1"]
    whole = batches(open_source(shards, *settings))
    opened, read = [], PackedReader.read
    monkeypatch.setattr(PackedReader, "read", lambda self, path: opened.append(path.name) or read(self, path))
    monkeypatch.setattr(collection_batches, "world_size", lambda: 3)
    parts = []
    for rank in range(3):
        monkeypatch.setattr(collection_batches, "rank", lambda rank=rank: rank)
        opened.clear()
        parts.append(batches(open_source(shards, *settings)))
        assert sorted(opened) == sorted(f"{number}.png" for batch in parts[-1] for number in numbers(batch))
    for batch, *of_ranks in zip(whole, *parts, strict=True):
        assert [number for part in of_ranks for number in numbers(part)] == numbers(batch)
        assert all(contents(part)[:3] == contents(batch)[:3] for part in of_ranks)

    opened.clear()
    assert list(map(contents, batches(open_source(shards, *settings), 5))) == [contents(parts[2][5])]
    assert sorted(opened) == sorted(f"{number}.png" for number in numbers(parts[2][5]))  # nothing that was skipped


def test_equal_texts_photos_and_groups_are_right_across_shards(open_source, tmp_path):
    def described(number, **changes):
        return sample(number, product=f"p{number}", clicks=number + 1, colour="red") | changes

    samples = [described(number) for number in range(12)]
    samples[6] = described(6, caption=samples[0]["caption"])
    samples[7] = described(7, photo=photo(1), product=None)
    samples[8] = described(8, product="p2", name="2.png")
    samples[9] = described(9, clicks=0, caption=samples[3]["caption"])  # a wrong pair
    shards = write_set(tmp_path / "shards", samples, [6, 3, 1, 2])
    roles = ["data.group_field=product", "data.weight_field=clicks"]
    source = open_source(shards, *roles, "data.batch_size=10", "data.shuffle_buffer=2")
    assert "colour" in source.field_names
    right = set()
    for step in range(6):
        (batch,) = batches(source, step)
        pairs = batch.pairs
        clicks = [fields["clicks"] for fields in pairs.fields]
        assert pairs.pair_weights.tolist() == clicks
        assert {fields["colour"] for fields in pairs.fields} == {"red"}
        cells = zip(*np.nonzero(pairs.positives), strict=True)
        of_image = [clicks[pairs.caption_images.tolist().index(column)] for column in range(len(pairs.image_ids))]
        right |= {(clicks[row] - 1, of_image[column] - 1) for row, column in cells if clicks[row]}
    assert {pair for pair in right if pair[0] != pair[1]} == {(0, 6), (6, 0), (1, 7), (7, 1), (2, 8), (8, 2)}


def test_damaged_samples_and_copies_of_held_out_photos_are_left_out(open_source, tmp_path, caplog):
    samples = [sample(number, split="train") for number in range(24)] + [sample(24, split="test")]
    samples += [sample(25, split="val"), sample(26, split="val", photo=b"no photo"), sample(27, split=None)]
    samples[3]["photo"] = photo(3)[:45]
    samples[4]["photo"], samples[5]["photo"] = photo(24), photo(25)
    samples[6]["caption"] = ["a\0"]
    write(tmp_path / "0.parquet", samples)
    for _ in range(2):  # the second time from the cache
        caplog.clear()
        source = open_source(tmp_path / "0.parquet", WINDOWS)
        assert sorted(number for batch in batches(source) for number in numbers(batch)) == [0, 1, 2, *range(7, 24)]
        assert source.val.image_ids == ["25.png"]
        for words in ("damaged samples (3)", "3.png in", "26.png in", "row 7", "photo (2): 4.png, 5.png", "27.png"):
            assert words in caplog.text


def test_a_small_set_trains_as_from_a_table(tune, tmp_path):
    """Sorted by class, with repeated texts and no splits."""
    samples = [sample(number, captions=2) for number in range(40)]
    with (tmp_path / "captions.csv").open("w", newline="") as stream:
        table = csv.writer(stream)
        table.writerow(["image", "caption"])
        for number, row in enumerate(samples):
            row["caption"][1] = samples[number - number % 2]["caption"][1]
            (tmp_path / row["name"]).write_bytes(row["photo"])
            table.writerows([row["name"], text] for text in row["caption"])
    write(tmp_path / "all.parquet", samples)
    tune(tmp_path / "all.parquet", "trainer.max_steps=3", out="stream")
    tune(tmp_path / "captions.csv", "trainer.max_steps=3", out="table")
    torch.testing.assert_close(weights_of(tmp_path / "stream"), weights_of(tmp_path / "table"), atol=0, rtol=0)
    assert (tmp_path / "stream/digests.npz").read_bytes() == (tmp_path / "table/digests.npz").read_bytes()


def test_a_small_set_is_read_from_the_cache_or_in_several_passes(open_source, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "_MOST_IMAGES", 1)
    shards = write_set(tmp_path / "shards", [sample(number) for number in range(40)], suffix="parquet")
    source = open_source(shards, "data.similar_images=null")
    with monkeypatch.context() as patch:
        patch.setattr(PackedReader, "read", None)
        cached = batches(source)
    monkeypatch.setenv("TERN_CACHE_GB", "0.00001")
    uncached = batches(open_source(shards, "data.similar_images=null"))
    assert [batch.pairs.image_ids for batch in cached] == [[f"{n}.png" for n in numbers(batch)] for batch in uncached]


@pytest.mark.slow
def test_a_large_set_holds_out_whole_groups_and_evaluation_scores_the_rest(
    open_source, tune, tern, tmp_path, monkeypatch
):
    monkeypatch.setattr(stream_splits, "SMALL_SET", 10)
    samples = [sample(number, product=f"p{number // 2}" if number < 100 else "big") for number in range(160)]
    write(file := tmp_path / "0.tar", samples)
    settings = [WINDOWS, "data.group_field=product", "data.val_share=0.2", "data.test_share=0.2", "data.batch_size=2"]
    source = open_source(file, *settings)
    train = {
        number
        for epoch in range(2)
        for batch in batches(source, epoch * source.steps_per_epoch)
        for number in numbers(batch)
    }
    val = {int(name.removesuffix(".png")) for name in source.val.image_ids}
    test = set(range(160)) - train - val
    assert not train & val
    for held_out in (val, test):
        assert 16 < len(held_out) < 48
        assert set(Counter(number // 2 for number in held_out if number < 100).values()) == {2}
        assert 0 < sum(number >= 100 for number in held_out) < 30  # too large a group is divided

    tune(file, *settings, "trainer.max_steps=1")
    for split, expected in (("test", test), ("val", val)):
        tern(
            "evaluate",
            f"checkpoint={tmp_path / 'run'}",
            f"data.path={file}",
            f"split={split}",
            f"out={tmp_path / split}",
        )
        queries = (tmp_path / split / "queries.csv").read_text()
        assert set(map(int, re.findall(r"(\d+)\.png", queries))) == expected


@pytest.mark.slow
def test_a_run_resumes_within_a_window_and_notices_a_replaced_shard(tune, tmp_path, monkeypatch):
    shards = write_set(tmp_path / "shards", [sample(number) for number in range(24)], [20, 4], "tar.gz")
    settings = [WINDOWS, "data.crop=0.5", "data.word_masking=0.2"]
    tune(shards, *settings, "trainer.max_steps=8", out="unbroken")
    tune(shards, *settings, "trainer.max_steps=4")

    file = shards / "train-1.tar.gz"
    original, status = file.read_bytes(), file.stat()
    write(file, [sample(number) | {"photo": photo(number + 100)} for number in range(20, 24)])
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(TernError, match="was started with other images"):
        tune(shards, *settings, "trainer.max_steps=8")

    file.write_bytes(original)
    monkeypatch.setenv("TERN_CACHE", str(tmp_path / "empty"))
    tune(shutil.move(shards, tmp_path / "moved"), *settings, "trainer.max_steps=8")
    torch.testing.assert_close(weights_of(tmp_path / "run"), weights_of(tmp_path / "unbroken"), atol=0, rtol=0)


@pytest.mark.parametrize("settings", [[WINDOWS], []])
def test_a_shard_that_is_replaced_during_a_run_is_refused(settings, open_source, tmp_path):
    shards = write_set(tmp_path / "shards", [sample(number) for number in range(24)])
    source = open_source(shards, *settings)
    os.utime(shards / "train-0.tar", (0, 0))
    assert len(batches(source)) == 6
    write(shards / "train-0.tar", [sample(number) | {"photo": photo(number + 100)} for number in range(24)])
    with pytest.raises(TernError, match=r"train-0\.tar.* has been replaced"):
        batches(source)


def test_a_frozen_image_backbone_reads_the_pixels_of_a_stream(train_here, pretrained, tmp_path):
    shards = write_set(tmp_path / "shards", [sample(6 * number) for number in range(24)])
    train_here(f"model.pretrained={pretrained}", WINDOWS, "trainer.max_epochs=1", data=shards)
    assert torch.load(tmp_path / "run/last.ckpt", weights_only=True)["global_step"] == 3


def test_shards_that_fit_the_buffer_get_hard_captions(open_source, spacy_model, tmp_path):
    samples = [sample(number, caption=[f"A {colour} car"]) for number, colour in enumerate(["blue", "green"] * 2)]
    shards = write_set(tmp_path / "shards", samples)
    (batch,) = batches(open_source(shards, "data.hard_captions=1", "data.similar_images=null"))
    assert np.count_nonzero(batch.pairs.pair_weights) == 4
    assert np.count_nonzero(batch.pairs.pair_weights == 0) >= 4


def test_what_a_stream_cannot_do_is_refused(open_source, tmp_path):
    shards = write_set(tmp_path / "shards", [sample(number) for number in range(24)])
    with pytest.raises(TernError, match="frozen text backbone"):
        frozen = ["model.unfrozen_layers=0", "model.lora_rank=null", "model.unfrozen_projections=false"]
        open_source(shards, WINDOWS, *frozen, "model.vector_heads=true")
    with pytest.raises(TernError, match=r"data\.hard_captions needs all .* 24 training images .* 16 at a time"):
        open_source(shards, WINDOWS, "data.hard_captions=1")
    with pytest.raises(TernError, match="no field 'product'"):
        open_source(shards, "data.group_field=product")
    with pytest.raises(TernError, match="cannot be mixed with other paths"):
        open_source(f"[{shards / 'train-0.tar'},{shards / 'val-0.tar'}]")
    (shards / "train-0.tar").unlink()
    with pytest.raises(TernError, match="has no train split"):
        open_source(shards)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_change_no_batch(method, open_source, tmp_path, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: method)
    shards = write_set(tmp_path / "shards", [sample(number) for number in range(40)], suffix="parquet")
    with_workers = batches(
        open_source(shards, WINDOWS, "data.crop=0.5", f"data.workers={2 if method == 'fork' else 1}")
    )
    without = batches(open_source(shards, WINDOWS, "data.crop=0.5"))
    assert list(map(contents, with_workers)) == list(map(contents, without))


@pytest.mark.slow
def test_two_ranks_on_one_shard_take_the_step_of_one_and_resume_as_one(tune, pretrained, tmp_path):
    shards = write_set(tmp_path / "shards", [sample(6 * number) for number in range(40)])
    settings = [WINDOWS, "data.batch_size=7", "trainer.max_steps=1", "trainer.log_every_n_steps=1"]
    arguments = [f"data.path={shards}", f"out={tmp_path / 'two'}", f"model.pretrained={pretrained}", *TINY, *settings]
    _, messages = finish(start("train.py", *arguments, "trainer.devices=2"))
    assert messages.count("data.similar_images has no effect") == 1
    tune(shards, *settings, out="one")
    assert_same_first_step(tmp_path / "two", tmp_path / "one", tolerance=1e-2)

    for run in ("one", "two"):  # both go on with one rank
        tune(shards, *settings, "trainer.max_steps=4", out=run)
    assert logged(tmp_path / "two", "train/loss") == pytest.approx(logged(tmp_path / "one", "train/loss"), rel=1e-2)
