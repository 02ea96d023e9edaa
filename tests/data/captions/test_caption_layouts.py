"""Each published layout, how it is recognised, and how its photos are found."""

import json
from collections import Counter

import numpy as np
import pytest

from tern.data.captions import read_captions
from tern.data.collection import CaptionedImage
from tern.data.layout import Overrides
from tern.errors import TernError


@pytest.fixture
def lay_out(tmp_path):
    """Write text, JSON or arrays under their names, and return the folder."""
    folder = tmp_path / "données, set=[1]"

    def lay_out(files):
        for name, content in files.items():
            file = folder / name
            file.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, np.ndarray):
                np.save(file, content)
            else:
                file.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return folder

    return lay_out


def coco(*annotations):
    """COCO's JSON for (annotation id, image id) pairs."""
    image_ids = sorted({image_id for _, image_id in annotations})
    return {
        "images": [{"id": n, "file_name": f"{n:03}.jpg", "width": 4, "height": 3} for n in image_ids],
        "annotations": [{"id": n, "image_id": image, "caption": f"text {n} \n"} for n, image in annotations],
    }


def outline(collection):
    return [(image.id, image.split, image.caption_ids) for image in collection.images]


def lines(*items):
    return "".join(f"{item}\n" for item in items)


def test_karpathy(lay_out):
    sentences = [{"raw": " A  dog. ", "tokens": ["a", "dog"], "sentid": 0}]
    first = {"cocoid": 9, "imgid": 0, "filepath": "val2014", "filename": "9.jpg", "split": "restval"}
    second = {"imgid": 0, "filename": "b.jpg", "split": "val", "sentences": [{"raw": "B", "sentid": 5}]}
    folder = lay_out({"dataset_coco.json": {"images": [first | {"sentences": sentences}, second]}})
    assert read_captions(folder).images == (
        CaptionedImage(
            id="9", captions=("A  dog.",), caption_ids=("0",), split="train", file="val2014/9.jpg", fields={"imgid": 0}
        ),
        CaptionedImage(id="0", captions=("B",), caption_ids=("5",), split="val", file="b.jpg"),
    )


def test_coco_groups_captions_by_image(lay_out, caplog):
    document = coco((10, 2), (11, 1), (12, 2))
    document["annotations"].append({"id": 13, "image_id": 99, "caption": "Nobody's"})
    collection = read_captions(lay_out({"anything.json": document}))
    assert outline(collection) == [("1", None, ("11",)), ("2", None, ("10", "12"))]
    assert collection.captions == ["text 11", "text 10", "text 12"]
    assert (collection.images[0].size, collection.photo_folder) == ((4, 3), None)
    assert "name no listed image (1): 99" in caplog.text


def test_cocos_own_folder(lay_out):
    instances = {"images": [{"id": 1}], "annotations": [{"id": 1, "image_id": 1, "bbox": [0, 0, 1, 1]}]}
    folder = lay_out(
        {
            "annotations/captions_val2017.json": coco((20, 2)),
            "annotations/captions_train2017.json": coco((10, 1)),
            "annotations/instances_val2017.json": instances,
            "train2017/001.jpg": "",
            "val2017/002.jpg": "",
        }
    )
    whole = read_captions(folder)
    assert outline(whole) == [("1", "train", ("10",)), ("2", "val", ("20",))]
    assert whole.photo(whole.images[0]) == folder / "train2017/001.jpg"
    for photos in (None, folder / "val2017"):
        part = read_captions(folder / "annotations/captions_val2017.json", Overrides(images=photos))
        assert (part.photo(part.images[0]), part.has_splits) == (folder / "val2017/002.jpg", False)
    with pytest.raises(TernError, match="has annotations but no captions"):
        read_captions(folder / "annotations/instances_val2017.json")


def test_id_arrays_choose_and_order_the_captions(lay_out):
    folder = lay_out(
        {
            "annotations/captions_train2014.json": coco((10, 1)),
            "annotations/captions_val2014.json": coco((20, 2), (30, 3), (40, 4), (50, 5), (51, 5), (52, 5)),
            "annotations/coco_train_ids.npy": np.array([10]),
            "annotations/coco_restval_ids.npy": np.array([30]),
            "annotations/coco_dev_ids.npy": np.array([20]),
            "annotations/coco_test_ids.npy": np.array([52, 50, 40]),
        }
    )
    assert outline(read_captions(folder)) == [
        ("1", "train", ("10",)),
        ("3", "train", ("30",)),
        ("2", "val", ("20",)),
        ("5", "test", ("52", "50")),
        ("4", "test", ("40",)),
    ]
    for ids, message in ((np.array([5]), "lacks: 5. It must hold annotation ids"), (np.array([{}]), "plain")):
        with pytest.raises(TernError, match=message):
            read_captions(lay_out({"annotations/coco_test_ids.npy": ids}))


def test_flickr8k_as_downloaded(lay_out, caplog):
    tokens = lines("b.jpg#0\tB .", 'a.jpg#1\t" A "', 'a.jpg#2 \t" A ""big"" one"', "c.jpg.1#0\tC .")
    folder = lay_out(
        {
            "Flickr8k_text/Flickr8k.token.txt": tokens,
            "Flickr8k_text/Flickr8k.lemma.token.txt": tokens,
            "Flickr8k_text/Flickr_8k.trainImages.txt": "a.jpg\n",
            "Flickr8k_text/Flickr_8k.devImages.txt": "b.jpg\n",
            "Flicker8k_Dataset/a.jpg": "",
        }
    )
    collection = read_captions(folder)
    assert outline(collection) == [("b.jpg", "val", ("b.jpg#0",)), ("a.jpg", "train", ("a.jpg#1", "a.jpg#2"))]
    assert collection.captions == ["B .", '" A "', 'A "big" one']
    assert collection.photo_folder == folder / "Flicker8k_Dataset"
    assert "in no split (1): c.jpg.1" in caplog.text
    with pytest.raises(TernError, match=r"a\.jpg is in both (test and train|train and test)"):
        read_captions(lay_out({"Flickr8k_text/Flickr_8k.testImages.txt": "a.jpg\n"}))


def test_token_line_with_an_extra_column_is_refused(lay_out):
    with pytest.raises(TernError, match=r"line 2: .* is not name\.jpg#0, one tab and a caption"):
        read_captions(lay_out({"results.token": lines("a.jpg#0\tA", "a.jpg#1\tB\tchecked")}))


@pytest.mark.parametrize(
    ("ids", "expected"), [(None, ["dev-0", "dev-1"]), ([9, 4], ["9", "4"]), ([9] * 5 + [4] * 5, ["9", "4"])]
)
def test_scan_ids(lay_out, ids, expected):
    files = {"dev_caps.txt": lines(*"abcdefghij", "", "")} | ({"dev_ids.txt": lines(*ids)} if ids else {})
    collection = read_captions(lay_out(files))
    assert collection.image_ids == expected
    assert (collection.images[1].captions, collection.images[1].split) == (tuple("fghij"), "val")


def test_scan_empty_caption_does_not_shift_the_rest(lay_out):
    collection = read_captions(lay_out({"test_caps.txt": lines(*"ab", "", *"defghij")}))
    assert [image.captions for image in collection.images] == [tuple("abde"), tuple("fghij")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a____fg_ijklmno", ["a", "fgij", "klmno"]),  # five are blank, so the count fits without them too
        ("_bc_ef_h_jklmn_", ["bce", "fhj", "klmn"]),
        ("_".join(["abcde"] * 6), ["abcde"] * 6),  # five lie between the images
        ("_".join("abcdefghij") + "_", ["abcde", "fghij"]),
        ("ab_cdefghij", ["abcde", "fghij"]),
    ],
)
def test_scan_blank_lines_never_move_a_caption(lay_out, text, expected):
    collection = read_captions(lay_out({"test_caps.txt": lines(*text).replace("_", "")}))
    assert ["".join(image.captions) for image in collection.images] == expected


def test_scan_testall_replaces_test(lay_out):
    files = {"train": "1", "test": "2", "testall": "23"}
    folder = lay_out(
        {f"precomp/{name}_caps.txt": lines(*"abcde" * len(ids)) for name, ids in files.items()}
        | {f"precomp/{name}_ids.txt": lines(*ids) for name, ids in files.items()}
        | {"id_mapping.json": {"3": "val2014/c.jpg"}}
    )
    found = [(image.id, image.split, image.file) for image in read_captions(folder).images]
    assert found == [("1", "train", None), ("2", "test", None), ("3", "test", "val2014/c.jpg")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"test_caps.txt": lines(*"abcdef")}, "6 captions, which is not five for each"),
        ({"test_caps.txt": lines(*"abcde"), "test_ids.txt": lines(1, 2)}, "5 captions but .* 2 ids"),
        ({"test_caps.txt": lines(*"abcde"), "test_filename.txt": lines(*"xy")}, "5 captions but .* 2 ids"),
        ({"test_caps.txt": lines(*"abcdef", "", *"ghij", "", *"klmno")}, "groups of captions that are not all five"),
        ({"a.csv": "image,text\n1,A", "b.json": coco((1, 1))}, "several caption files: a.csv, b.json"),
        ({"train.csv": "image,text\n1,A", "test.csv": "image,text\n1,A"}, "1 is in both train and test"),
        ({"captions.XLSX": "PK", "a.jpg": ""}, "captions.XLSX is not a readable workbook"),
        ({"notes.txt": "Nothing", "a.jpg": ""}, "(?s)Found no captions.*Karpathy.*beside each"),
        ({"captions.json": '{"images": [{"id": 1'}, "line 1, column 21: not valid JSON"),
        ({"captions.json": {"images": [3], "annotations": []}}, r"images\[0\] is not a JSON object"),
    ],
)
def test_doubtful_folders_are_refused(lay_out, files, message):
    with pytest.raises(TernError, match=message):
        read_captions(lay_out(files))


def test_an_empty_folder_is_answered_with_the_layouts(tmp_path):
    with pytest.raises(TernError, match=r"(?s)Found no captions.*Karpathy.*COCO.*Flickr8k.*SCAN.*CSV"):
        read_captions(tmp_path)


def test_an_id_array_with_a_damaged_header_is_refused(lay_out):
    folder = lay_out({"captions_val2014.json": coco((1, 1)), "coco_test_ids.npy": np.array([1], "<i8")})
    array = folder / "coco_test_ids.npy"
    array.write_bytes(array.read_bytes().replace(b"'<i8'", b"()   "))
    with pytest.raises(TernError, match="not a plain NumPy array"):
        read_captions(folder)


def test_missing_paths_are_named(tmp_path):
    with pytest.raises(TernError, match="nowhere does not exist"):
        read_captions(tmp_path / "nowhere")
    with pytest.raises(TernError, match="nowhere is not a folder"):
        read_captions(tmp_path, Overrides(images=tmp_path / "nowhere"))


def test_hugging_face_split_folders(lay_out):
    record = {"file_name": "0.png", "text": ["A", "B"]}
    names = ("test", "train", "validation")
    folder = lay_out({f"{name}/metadata.jsonl": record for name in names} | {"train/0.png": ""})
    collection = read_captions(folder)
    assert [(image.file, image.split) for image in collection.images] == [
        ("train/0.png", "train"),
        ("validation/0.png", "val"),
        ("test/0.png", "test"),
    ]
    assert (collection.photo_folder, collection.captions) == (folder, ["A", "B"] * 3)


def test_text_beside_each_photo(lay_out, caplog):
    photos = dict.fromkeys(["train/a.JPG", "train/._a.JPG", "boat/b.webp", "c.png", "Thumbs.db"], "")
    collection = read_captions(lay_out(photos | {"train/a.txt": "One\n\nTwo\n", "boat/b.webp.txt": "Three"}))
    assert collection.image_ids == ["boat/b.webp", "train/a.JPG"]
    assert (collection.captions, collection.has_splits) == (["Three", "One", "Two"], False)
    assert "without captions (1): c.png" in caplog.text


def test_text_beside_photos_in_split_folders(lay_out):
    folder = lay_out({f"{split}/a.{suffix}": "A" for split in ("train", "dev") for suffix in ("jpg", "txt")})
    assert [image.split for image in read_captions(folder).images] == ["val", "train"]


@pytest.mark.parametrize(
    ("names", "photos", "expected"),
    [
        (["007", "7"], ["7.png", "007.JPG"], ["007.JPG", "7.png"]),
        (["42"], ["val/COCO_val2014_000000000042.jpg"], ["val/COCO_val2014_000000000042.jpg"]),
        (["C:\\old\\a.jpg"], ["a.jpg"], ["a.jpg"]),
        (["x/1.jpg", "x/2.jpg"], ["x/1.jpg", "y/2.jpg"], ["x/1.jpg", "x/2.jpg"]),  # no look-alike stands in
        (["a.jpg", "caf\u00e9.jpg"], ["a.jpg", "cafe\u0301.jpg"], ["a.jpg", "cafe\u0301.jpg"]),
        (["http://example.com/a.jpg?v=1", "http://example.com/a.jpg?v=2"], ["a.jpg"], ["a.jpg", "a.jpg"]),
        (["old/x/1.jpg", "old/y/1.jpg"], ["x/1.png", "y/1.png"], ["x/1.png", "y/1.png"]),
        (["Hats/1.jpg", "./bags/1.jpg"], ["all/hats/1.jpg", "all/bags/1.jpg"], ["all/hats/1.jpg", "all/bags/1.jpg"]),
        (["val2014/COCO_val2014_000000000042.jpg"], ["train2017/000042.jpg"], ["train2017/000042.jpg"]),
        (
            [f"https://example.com/i/{name}" for name in ("a%20b.jpg", "c%20d.jpg?v=1", "e+f.jpg", "caf%C3%A9.jpg")],
            ["a b.jpg", "c%20d.jpg", "e f.jpg", "cafe\u0301.jpg"],
            ["a b.jpg", "c%20d.jpg", "e f.jpg", "cafe\u0301.jpg"],
        ),
    ],
)
def test_photos_are_matched_by_name(lay_out, names, photos, expected):
    table = lines("image,caption", *(f"{name},A" for name in names))
    folder = lay_out({"captions.csv": table} | {f"images/{photo}": "" for photo in photos})
    collection = read_captions(folder)
    assert ([image.file for image in collection.images], collection.photo_folder) == (
        expected,
        folder / "images",
    )


@pytest.mark.parametrize(
    ("names", "photos", "given"),
    [
        (["hats/1.jpg", "hats/2.jpg"], ["bags/1.jpg", "bags/2.jpg"], None),
        (["hats/1.jpg", "hats/2.jpg"], ["images/bags/1.png", "images/bags/002.png"], "images"),
        (["https://example.com/hats/1.jpg"], ["images/bags/1.jpg"], None),
        (["test_images/1.jpg", "test_images/2.jpg"], ["train_images/1.jpg", "train_images/2.jpg"], None),
        (["bags/1.jpg", "hats/2.jpg", "hats/3.jpg"], ["bags/1.jpg", "bags/2.jpg", "bags/3.jpg"], "bags"),
        (["shoes/a.jpg", *(f"hats/{n}.jpg" for n in "123")], ["shoes/a.jpg", "1.jpg", "2.jpg", "3.jpg"], None),
        (["hats/1.jpg", "hats/2.jpg"], ["data/bags/1.jpg", "data/bags/2.jpg"], None),
        (["a/hats/1.jpg", "a/hats/2.jpg"], ["b/hats/1.jpg", "b/hats/2.jpg"], None),
    ],
)
def test_a_namesake_in_another_folder_is_only_pointed_out(lay_out, caplog, names, photos, given):
    table = lines("image,caption", *(f"{name},A" for name in names))
    folder = lay_out({"captions.csv": table} | dict.fromkeys(photos, ""))
    collection = read_captions(folder, Overrides(images=given and folder / given))
    found = {image.id: collection.photo(image) for image in collection.images}
    assert {name: path for name, path in found.items() if path and path.exists()} == {
        name: folder / name for name in names if name in photos
    }
    assert "may be there under another path" in caplog.text


@pytest.mark.parametrize("name", ["downloads", "data", "Media"])
@pytest.mark.parametrize("prefix", ["https://example.com/files/", "/home/ann/scans/"])
def test_a_folder_with_a_neutral_name_stands_for_the_sources_own(lay_out, name, prefix):
    table = lines("image,caption", f"{prefix}1.jpg,A", f"{prefix}2.jpg,B")
    folder = lay_out({"captions.csv": table, f"{name}/1.jpg": "", f"{name}/2.jpg": "", "logo.png": ""})
    collection = read_captions(folder)
    assert list(map(collection.photo, collection.images)) == [folder / name / "1.jpg", folder / name / "2.jpg"]


def test_urls_that_differ_in_more_than_a_version_share_no_file(lay_out):
    table = lines("image,caption", "https://example.com/get.jpg?id=1,A", "https://example.com/get.jpg?id=2,B")
    collection = read_captions(lay_out({"captions.csv": table, "get.jpg": ""}))
    assert "get.jpg" not in [image.file for image in collection.images]


def test_a_look_alike_is_pointed_out(lay_out, caplog):
    table = lines("image,caption", *(f"{name}.jpg,A" for name in ("a", "b", "c", "d", "gone")))
    photos = dict.fromkeys(["images/a.jpg", "images/b.jpg", "images/c.jpg", "images/June/d.jpg"], "")
    assert read_captions(lay_out({"captions.csv": table} | photos)).images[3].file == "d.jpg"
    assert "may be there under another path, 1 in all: is d.jpg perhaps June/d.jpg?" in caplog.text


def test_photo_folder_given_wins_and_usual_name_comes_next(lay_out):
    photos = dict.fromkeys(["alpha/a.jpg", "alpha/b.jpg", "images/a.jpg"], "")
    folder = lay_out({"captions.csv": "image,caption\na.jpg,A\nb.jpg,B"} | photos)
    assert read_captions(folder).photo_folder == folder / "images"
    assert read_captions(folder, Overrides(images=folder / "alpha")).photo_folder == folder / "alpha"


@pytest.mark.parametrize("names", [["1", "2", "3"], ["1.jpg", "2.jpg", "3.jpg"]])
@pytest.mark.parametrize(("other", "splits"), [("test", ["train", "train", "test"]), ("boat", [None] * 3)])
def test_photos_in_several_folders_are_found_and_split_by_them(lay_out, names, other, splits):
    files = ["train/1.jpg", "train/2.jpg", f"{other}/3.jpg"]
    folder = lay_out({"items.csv": lines("image,caption", *(f"{n},A" for n in names))} | dict.fromkeys(files, ""))
    found = read_captions(folder / "items.csv").images
    assert [(image.file, image.split) for image in found] == list(zip(files, splits, strict=True))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.caption": "A dog", "a.txt": "dog, grass"}, ("A dog",)),
        ({"a.txt": "dog, grass", "a.json": {"caption": "A dog", "tags": "dog, grass"}}, ("A dog",)),
        ({"a.txt": "A dog\nruns", "a.json": {"key": "a", "status": "success"}}, ("A dog\nruns",)),
        ({"a.txt": "A dog\nA pup", "a.json": {"caption": "An older one"}}, ("A dog", "A pup")),
        ({"a.jpg.supplemental-metadata.json": {"title": "a.jpg", "description": "A dog"}}, ("A dog",)),
    ],
)
def test_of_the_files_beside_a_photo_the_caption_wins(lay_out, files, expected):
    assert read_captions(lay_out({"a.jpg": ""} | files)).images[0].captions == expected


@pytest.mark.parametrize(
    "captions",
    [
        {"annotations/train.json": coco((1, 1), (2, 2)), "annotations/val.json": coco((3, 3))},
        {"a.csv": "image,caption,split\n001.jpg,A,train\n002.jpg,B,train\n001.jpg,C,val\n001.jpg,D,val"},
    ],
)
def test_each_split_may_have_its_own_photo_of_a_name(lay_out, captions):
    if "a.csv" not in captions:
        captions["annotations/val.json"]["images"][0]["file_name"] = "001.jpg"
    files = ["train/001.jpg", "train/002.jpg", "val/001.jpg"]
    folder = lay_out(captions | dict.fromkeys(files, ""))
    collection = read_captions(folder)
    assert [collection.photo(image) for image in collection.images] == [folder / file for file in files]


def test_each_splits_coco_file_may_have_its_own_photo_of_a_name(lay_out):
    files = {"train/0.jpg": "", "val/0.jpg": ""}
    for split in ("train", "val"):
        annotation = {"id": split, "image_id": "0.jpg", "caption": f"the {split} photo"}
        files[f"{split}.json"] = {"images": [{"id": "0.jpg", "file_name": "0.jpg"}], "annotations": [annotation]}
    found = {image.file: image.captions for image in read_captions(lay_out(files)).images}
    assert found == {"train/0.jpg": ("the train photo",), "val/0.jpg": ("the val photo",)}


def test_a_file_of_one_split_keeps_photos_from_other_splits_folders(lay_out):
    folder = lay_out({"karpathy_train.csv": "image,caption\ntrain2014/a.jpg,A\nval2014/b.jpg,B"})
    assert not read_captions(folder).has_splits


def test_tables_of_titles_or_boxes_do_not_displace_the_captions(lay_out):
    others = {"photos.csv": "file_name,title\na.jpg,IMG 1", "boxes.csv": "a.jpg,traffic light,1,2,3,4"}
    assert read_captions(lay_out({"a.jpg": "", "a.txt": "A dog"} | others)).captions == ["A dog"]


def test_real_flickr8k(shared):
    collection = read_captions(shared / "data/flickr8k")
    assert Counter(image.split for image in collection.images) == {"train": 6000, "val": 1000, "test": 1000}
    assert len(collection.captions) == 40_000
    assert collection.photo(collection.images[0]) == shared / "data/flickr8k/images/1000268201_693b08cb0e.jpg"


def test_real_coco(shared):
    photos, test_split = (read_captions(shared / "data" / name) for name in ("coco-photos", "coco-5k-captions"))
    assert (len(photos), len(photos.captions), photos.photo_folder.name) == (1000, 5004, "images")
    assert (len(test_split), len(test_split.captions), test_split.image_ids[1]) == (5000, 25_000, "60623")
