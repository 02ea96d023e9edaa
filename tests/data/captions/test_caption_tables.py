"""CSV, TSV and JSON Lines as people save them."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tern.data.captions import read_captions
from tern.errors import TernError

CLEAN = 'image,caption\n007.jpg,"A café, at night"\n7.jpg,NA\n007.jpg,A man\u2019s  hat\n'
EXPECTED = {"007.jpg": ("A café, at night", "A man\u2019s  hat"), "7.jpg": ("NA",)}
seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(content, name="data.csv"):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return {image.id: image.captions for image in read_captions(folder / name).images}

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_encodings_and_line_ends(read, encoding, newline):
    assert read(CLEAN.replace("\n", newline).encode(encoding)) == EXPECTED


@pytest.mark.parametrize(
    ("encoding", "caption"),
    [
        ("cp1252", "Été à Noël"),
        ("gbk", "两只狗在公园的草地上奔跑"),
        ("shift_jis", "二匹の犬が公園の芝生の上を走っています。男の子がそれを見ています。"),
    ],
)
def test_older_encodings_are_detected_and_stated(read, caplog, encoding, caption):
    assert read(f"image\tcaption\na.jpg\t{caption}\n".encode(encoding)) == {"a.jpg": (caption,)}
    assert f"If line 2 is not 'a.jpg\\t{caption}'" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "image;caption\n007.jpg;A café, at night\n7.jpg;NA\n007.jpg;A man\u2019s  hat",
        "CAPTION\tFile Name\nA café, at night\t007.jpg\nNA\t7.jpg\nA man\u2019s  hat\t007.jpg\n",
        CLEAN.replace("image,caption", "Image, Caption").replace("g,", "g, "),
        "sep=,\nMy photos, 2024\n\n" + CLEAN.replace("\n", "\n,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("7.jpg,NA", "image,caption\n7.jpg,NA"),
        CLEAN.removeprefix("image,caption\n"),
        CLEAN.replace('"', ""),
        CLEAN.replace('"', "").removeprefix("image,caption\n"),
        'image,caption_1,caption_2\n007.jpg,"A café, at night",A man\u2019s  hat\n7.jpg,NA\n',
        'image,captions\n007.jpg,"[\'A café, at night\', \'A man\u2019s  hat\']"\n7.jpg,"[""NA""]"\n',
        "image,captions\n007.jpg,\"['A café, at night'\n 'A man\u2019s  hat']\"\n7.jpg,['NA']\n",
    ],
)
def test_untidy_tables_give_the_clean_result(read, text):
    assert read(text) == EXPECTED


def test_ids_and_captions_stay_text(read):
    assert read('image_id,text\n007,null\n7,"two\nlines"\n') == {"007": ("null",), "7": ("two\nlines",)}
    lines = '{"image_id": "007", "text": "null"}\n\n{"Text": 42, "image_id": 7.0}\n'
    assert read(lines, "data.jsonl") == {"007": ("null",), "7": ("42",)}


def test_kaggle_flickr30k_row_is_repaired(read, caplog):
    text = 'image_name| comment_number| comment\n1.jpg| 0| " Hi " , he says .\n1.jpg| 4   A dog runs .\n'
    assert read(text) == {"1.jpg": ('" Hi " , he says .', "A dog runs .")}
    assert "line 3 lacks its last separator" in caplog.text


def test_unquoted_tsv_keeps_its_quotation_marks(read):
    text = 'image\tcaption\na.jpg\t"Stop here\nb.jpg\tHe is 6"\n'
    assert read(text) == {"a.jpg": ('"Stop here',), "b.jpg": ('He is 6"',)}


def test_what_is_skipped_is_counted_and_listed(read, caplog):
    assert read("image,caption\na.jpg,A dog\nb.jpg, \n,A cat\n") == {"a.jpg": ("A dog",)}
    assert "empty captions (1): b.jpg (" in caplog.text
    assert "captions that name no listed image (1)" in caplog.text
    assert "images without captions (1): b.jpg." in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,caption,split\na.jpg,A dog, running,train\n", "line 2: expected 3 fields but found 4"),
        ("image,brand,caption\na.jpg,Acme, Inc,A dog\n", "line 2: expected 3 fields but found 4"),
        ("image,caption\na.jpg,A dog,train\n", "line 2: expected 2 fields but found 3"),
        ("image,caption\na.jpg,A dog\nrunning\n", "line 3: expected 2 fields but found 1"),
        ('image,caption\na.jpg,"A dog\nb.jpg,He is 6"\n', "line 2: .*not closed"),
        ("image,caption,split\na.jpg,A,train\na.jpg,B,dev\n", "line 3: image a.jpg is in both train and val"),
        ("image,caption,split\na.jpg,A,holdout\n", "line 2: 'holdout' is not a split"),
        ("image_id,file,caption\n1,a.jpg,A\n1,b.jpg,B\n", "image 1 is both a.jpg and b.jpg"),
        ("image,caption,sentid\na.jpg,A,1\nb.jpg,B,1\n", "line 3: caption id 1 is used twice"),
        ("image,text,comment\na.jpg,A,B\n", "any of text, comment could be the caption"),
        ("image,Image,caption\na.jpg,b.jpg,A\n", "two fields are named 'image'"),
        ("image,caption\na.jpg,\n", "holds no image with a caption"),
        ("a,b\n1,2\n", "Its fields are a, b. Choose with `image_field` and `caption_field`"),
        ("", "(?s)is empty.*Karpathy"),
        (b"1\n\x8d\n", "no known layout|is damaged"),
        (b"PK\x03\x04\x14\x00\x00\x00\x08\x00\xff\xd8\x00\xdc\x00", "not a text file"),
        pytest.param("image,caption\na.jpg," + "x" * 100_001, "line 2: .*100,001 characters", id="long"),
        pytest.param("image,caption\na.jpg," + "x" * 200_000, "line 2: .*field limit", id="longer"),
    ],
)
def test_doubtful_tables_are_refused(read, content, message):
    with pytest.raises(TernError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"image": "a.jpg", "text": "A"}\n{"image": "b.jpg", "te', "line 2, column 20: not valid JSON"),
        ('{"image": "a.jpg"}\n{"image": "b.jpg"}', "which field is the caption. Its fields are image"),
        ('{"images": ["a.jpg", "b.jpg"], "captions": ["A", "B", "C"]}', "2 images beside 3 captions"),
        ('{"image": "a.jpg", "text": {"en": "A"}}', "line 1: the caption is an object with en"),
        ('{"image": "a.jpg", "text": "\\ud83d"}', "which is not text"),
        ('["a.jpg"]', "record 1: expected an object"),
        pytest.param("[" * 200_000, "nested too deeply", id="deep"),
    ],
)
def test_doubtful_json_is_refused(read, content, message):
    with pytest.raises(TernError, match=message):
        read(content, "data.jsonl")


captions = st.text("ab é犬,;|\t\"'#\n\u2028", min_size=1, max_size=12).map(str.strip).filter(bool)
data_sets = st.dictionaries(
    st.text("07é ,=", min_size=1, max_size=4).map(lambda stem: f"x{stem}.jpg"),
    st.lists(captions, min_size=1, max_size=3).map(tuple),
    min_size=1,
    max_size=4,
)


@seeded
@given(data_sets, st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_table_reads_back(read, data, separator, encoding):
    text = io.StringIO()
    rows = [(name, caption) for name in data for caption in data[name]]
    csv.writer(text, delimiter=separator).writerows([("image", "caption"), *rows])
    assert list(read(text.getvalue().encode(encoding)).items()) == list(data.items())


@seeded
@given(data_sets, st.booleans())
def test_any_json_lines_read_back(read, data, escaped):
    lines = (json.dumps({"file_name": name, "text": data[name]}, ensure_ascii=escaped) for name in data)
    assert list(read("\n".join(lines), "data.jsonl").items()) == list(data.items())


SOUND_FILES = {
    "data.csv": CLEAN,
    "data.jsonl": '{"file_name": "a.jpg", "text": ["é", "B"], "split": "val"}\n{"image_id": 7, "caption": "C"}\n',
    "data.json": '{"images": [{"id": 1, "width": 4, "height": 3}], "annotations": [{"image_id": 1, "caption": "é"}]}',
}
noises = st.binary(max_size=4) | st.text(',;:"[]{}\\ \r\n0', max_size=4).map(str.encode)


@pytest.mark.parametrize("name", SOUND_FILES)
@seeded
@given(st.integers(0, 100), st.integers(0, 4), noises)
def test_damaged_bytes_give_a_collection_or_a_refusal(read, name, start, lost, noise):
    clean = SOUND_FILES[name].encode()
    try:
        images = read(clean[:start] + noise + clean[start + lost :], name)
    except TernError as error:
        assert name in str(error)
    else:
        assert images
        assert all(image_id and texts and all(texts) for image_id, texts in images.items())
