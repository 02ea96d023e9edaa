"""Every layout of ready features gives the same regions, and none of them guesses."""

import base64
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image

from tern.data.captions import read_captions
from tern.data.collection import CaptionedImage, Collection
from tern.data.features import find_features, open_features
from tern.data.regions import Unreadable
from tern.data.store import Store
from tern.data.store_writer import write_store
from tern.errors import TernError

IDS = ("42", "7", "9")
FEATURES = np.arange(36, dtype=np.float32).reshape(3, 2, 6)
PIXELS = np.array([[0, 0, 100, 50], [50, 25, 200, 100]], dtype=np.float32)  # in 200 by 100
FRACTIONS = [[0, 0, 0.5, 0.5], [0.25, 0.25, 1, 1]]


def collection_of(ids=IDS, size=(200, 100), photo_folder=None):
    images = (CaptionedImage(id=name, captions=("A",), file=f"p{name}.jpg", size=size) for name in ids)
    return Collection(images=tuple(images), photo_folder=photo_folder)


def read(path, collection=None):
    collection = collection or collection_of()
    return open_features(path, collection).read(collection.images)


def write_folders(folder, name="{}", boxes=PIXELS):
    for kind in ("bu_att", "bu_box"):
        (folder / kind).mkdir(parents=True)
    for image_id, features in zip(IDS, FEATURES, strict=True):
        np.savez_compressed(folder / "bu_att" / name.format(image_id), feat=features)
        np.save(folder / "bu_box" / name.format(image_id), boxes)
    return folder


def tsv_row(row, head="{}\t200\t100"):
    boxes, features = (base64.b64encode(array.tobytes()).decode() for array in (PIXELS, FEATURES[row]))
    return f"{head.format(IDS[row])}\t2\t{boxes}\t{features}\r\n".encode()


def write_tsv(folder, head="{}\t200\t100"):
    (folder / "all.tsv.0").write_bytes(tsv_row(2, head) + tsv_row(0, head))
    (folder / "all.tsv.1").write_bytes(tsv_row(1, head))
    return folder


def write_array(folder, copies=1, ids=IDS):
    np.save(folder / "test_ims.npy", FEATURES.repeat(copies, axis=0))
    np.save(folder / "test_ims_bbx.npy", np.stack([PIXELS] * 3))
    if ids:
        (folder / "test_ids.txt").write_text("\n".join(ids))
    return folder


@pytest.mark.parametrize(
    "write",
    [
        write_folders,
        lambda folder: write_folders(folder) / "bu_att",
        lambda folder: write_folders(folder, name="p{}"),
        lambda folder: write_folders(folder, name="COCO_val2014_{:0>12}"),
        lambda folder: write_folders(folder, boxes=np.asfortranarray(FRACTIONS)),
        write_tsv,
        lambda folder: write_tsv(folder, head="{}\t100\t200\ta\tb\tc\td"),
        write_array,
        lambda folder: write_array(folder, copies=5) / "test_ims.npy",
        lambda folder: write_array(folder, copies=5, ids=None),
    ],
)
def test_every_layout_gives_the_same_store(tmp_path, write):
    (tmp_path / "in").mkdir()
    collection = collection_of()
    write_store(collection, open_features(write(tmp_path / "in"), collection), tmp_path / "store")
    store = Store(tmp_path / "store")
    assert store.features.tolist() == FEATURES.reshape(6, 6).tolist()
    assert store.boxes.tolist() == FRACTIONS * 3
    assert store.spec.extractor == "features"


@pytest.mark.parametrize("write", [write_folders, write_tsv, write_array])
def test_images_are_found_by_id_and_missing_ones_are_named(tmp_path, write):
    last, missing, first = read(write(tmp_path), collection_of(["9", "8", "42"]))
    assert (last.features[0, 0], first.features[0, 0]) == (24, 0)
    assert missing.reason.endswith("for image 8.")


@pytest.mark.parametrize("write", [write_folders, write_tsv, write_array])
def test_features_of_other_images_are_refused(tmp_path, write):
    with pytest.raises(TernError, match=r"None of the 3 images .* among the 2 of the captions \(a, b\)"):
        read(write(tmp_path), collection_of(["a", "b"]))


@pytest.mark.parametrize(
    ("write", "name", "lost", "row"),
    [
        (write_folders, "bu_att/7.npz", 30, 1),
        (write_folders, "bu_box/7.npy", 4, 1),
        (write_tsv, "all.tsv.1", 5, 1),
        (write_tsv, "all.tsv.1", 34, 1),  # what is left decodes to [2, 3]
        (write_array, "test_ims.npy", 4, 2),
    ],
)
def test_only_the_truncated_image_is_lost_and_its_stamp_changes(tmp_path, write, name, lost, row):
    collection, file = collection_of(), write(tmp_path) / name
    stamp = open_features(tmp_path, collection).stamp(collection.images[row])
    file.write_bytes(file.read_bytes()[:-lost])
    assert [isinstance(result, Unreadable) for result in read(tmp_path)] == [n == row for n in range(3)]
    assert open_features(tmp_path, collection).stamp(collection.images[row]) != stamp


@pytest.mark.parametrize(("write", "boxes"), [(write_folders, "bu_box"), (write_array, "test_ims_bbx.npy")])
def test_missing_boxes_are_stated_and_not_invented(tmp_path, caplog, write, boxes):
    (write(tmp_path) / boxes).rename(tmp_path / "unused")
    write_store(collection_of(), open_features(tmp_path, collection_of()), tmp_path / "store")
    store = Store(tmp_path / "store")
    assert (store.features.tolist(), store.spec.has_boxes) == (FEATURES.reshape(6, 6).tolist(), False)
    assert "have no boxes" in caplog.text


@pytest.mark.parametrize(
    ("sound", "damaged"), [(b"'<f4'", b"()"), (b"'descr'", b"{}"), (b"(2, 4)", b"(True, 4)"), (b"(2, 4)", b"(-2, 4)")]
)
def test_a_damaged_header_loses_only_its_image(tmp_path, sound, damaged):
    file = write_folders(tmp_path) / "bu_box/7.npy"
    data = file.read_bytes()
    file.write_bytes(data[:127].replace(sound, damaged).ljust(127)[:127] + data[127:])
    first, lost, _ = read(tmp_path)
    assert first.boxes.tolist() == FRACTIONS
    assert "7.npy is not a readable array (its header is damaged)" in lost.reason


def test_a_long_header_is_refused_unparsed(tmp_path):
    header = b"{'descr': '<f4', 'fortran_order': False, 'shape': (3, 2, 6)}".ljust(2000)
    (tmp_path / "test_ims.npy").write_bytes(
        b"\x93NUMPY\1\0" + (2000).to_bytes(2, "little") + header + FEATURES.tobytes()
    )
    with pytest.raises(TernError, match="its header is damaged"):
        read(tmp_path)


def test_a_tsv_row_with_an_absurd_size_is_named(tmp_path):
    (tmp_path / "a.tsv").write_bytes(tsv_row(0) + tsv_row(1, head="{}\t100\t" + "9" * 400))
    assert "a.tsv, line 2 is damaged" in read(tmp_path)[1].reason


def test_tsv_restarted_after_a_cut_row(tmp_path):
    (tmp_path / "a.tsv").write_bytes(tsv_row(0)[:-20] + b"\n" + tsv_row(0))
    assert read(tmp_path / "a.tsv", collection_of(["42"], size=None))[0].boxes.tolist() == FRACTIONS


def test_size_comes_from_the_photo_as_shown(tmp_path):
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (200, 100)).save(tmp_path / "p42.jpg")
    Image.new("RGB", (100, 200)).save(tmp_path / "p7.jpg", exif=turned)
    plain, rotated, absent = read(write_folders(tmp_path), collection_of(size=None, photo_folder=tmp_path))
    assert plain.boxes.tolist() == rotated.boxes.tolist() == FRACTIONS
    assert "give its size" in absent.reason


def test_boxes_without_a_size_are_left_out_and_stated(tmp_path, caplog):
    assert [regions.boxes for regions in read(write_folders(tmp_path), collection_of(size=None))] == [None] * 3
    assert "nothing gives the images' sizes" in caplog.text


def test_boxes_measured_at_another_size_are_refused(tmp_path):
    with pytest.raises(TernError, match="boxes of 42, 7, 9 reach beyond the image"):
        read(write_folders(tmp_path), collection_of(size=(100, 50)))


def test_size_companion_is_used_unless_pickled(tmp_path, caplog):
    np.save(write_array(tmp_path) / "test_ims_size.npy", [[200, 100]] * 3)
    assert read(tmp_path, collection_of(size=None))[0].boxes.tolist() == FRACTIONS
    np.save(tmp_path / "test_ims_size.npy", np.array([{"image_w": 200, "image_h": 100}] * 3))
    assert read(tmp_path, collection_of(size=None))[0].boxes is None
    assert "test_ims_size.npy is not used: it holds pickled objects" in caplog.text


def test_bad_arrays_in_a_folder_are_unreadable(tmp_path):
    np.savez(write_folders(tmp_path) / "bu_att/42", feat=np.array([{}]))
    np.savez(tmp_path / "bu_att/7", feat=np.zeros((10_001, 1)))
    np.save(tmp_path / "bu_box/9", PIXELS[:1])
    pickled, many, uneven = (result.reason for result in read(tmp_path))
    assert "pickled objects" in pickled
    assert many == "It has 10,001 regions, and the limit is 10,000."
    assert uneven == "It has 2 regions but boxes of shape (1, 4)."


@pytest.mark.parametrize(
    ("array", "images", "message"),
    [
        (np.eye(4), 3, "has 4 rows, but the caption file has 3 images"),
        (np.eye(15), 3, "15 rows for 3 images, but rows 0 and 4 are not copies"),
        (np.eye(2).repeat(5, axis=0), 10, "2 images five times each, but the caption file has 10"),
        (np.array([{}] * 3), 3, "pickled objects"),
        (np.zeros(3), 3, r"its shape is \(3,\)"),
    ],
)
def test_arrays_that_could_misalign_are_refused(tmp_path, array, images, message):
    np.save(tmp_path / "test_ims.npy", array)
    with pytest.raises(TernError, match=message):
        read(tmp_path, collection_of([str(number) for number in range(images)]))


def test_scan_folder_survives_a_dropped_image(tmp_path):
    arrays = {"train": [[1, 1], [2, 2], [3, 3]], "test": [[4, 4]] * 5, "testall": [[4, 4]] * 5 + [[5, 5]] * 5}
    captions = {"train": "a\n" * 5 + "\n" * 5 + "c\n" * 5, "test": "d\n" * 5, "testall": "d\n" * 10}
    for name in arrays:
        np.save(tmp_path / f"{name}_ims.npy", np.array(arrays[name], dtype=np.float16))
        (tmp_path / f"{name}_caps.txt").write_text(captions[name])
    (tmp_path / "train_ids.txt").write_text("x\ny\nz\n")
    results = read(find_features(tmp_path), read_captions(tmp_path))
    assert [regions.features.tolist() for regions in results] == [[[1, 1]], [[3, 3]], [[4, 4]], [[5, 5]]]
    assert find_features(tmp_path / "test_caps.txt") == tmp_path / "test_ims.npy"


def test_bare_arrays_follow_each_splits_order(tmp_path):
    splits = ("test", "train", "test")
    images = (replace(image, split=split) for image, split in zip(collection_of().images, splits, strict=True))
    np.save(tmp_path / "train_ims.npy", FEATURES[[1]])
    np.save(tmp_path / "test_ims.npy", FEATURES[[0, 2]])
    assert [regions.features[0, 0] for regions in read(tmp_path, Collection(images=tuple(images)))] == [
        0,
        12,
        24,
    ]


def test_features_are_found_near_the_captions(tmp_path):
    (tmp_path / "annotations").mkdir()
    assert find_features(tmp_path) is None
    folder = write_folders(tmp_path / "features_36")
    assert find_features(tmp_path) == find_features(tmp_path / "annotations/dataset_coco.json") == folder
    write_folders(tmp_path / "features/adaptive")
    with pytest.raises(TernError, match="several sets of features"):
        find_features(tmp_path)


def test_unknown_layouts_are_refused(tmp_path):
    with pytest.raises(TernError, match=r"(?s)Found no features.*bu_att.*TSV.*_ims\.npy"):
        read(tmp_path)
    (tmp_path / "captions.tsv").write_text("image\tcaption\n")
    with pytest.raises(TernError, match=r"captions\.tsv is not a bottom-up TSV"):
        read(tmp_path)


def test_the_authors_layout(shared):
    folder = shared / "golden/checkpoints"
    regions = read(find_features(folder), read_captions(folder))[1]
    assert np.array_equal(regions.features, np.load(folder / "features/bu_att/107.npz")["feat"])
    assert np.allclose(regions.boxes * [427, 640, 427, 640], np.load(folder / "features/bu_box/107.npy"))
