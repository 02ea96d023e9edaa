"""Text in code pages: those that are detected, and those that the user names."""

import io
import json
import tarfile

import pytest
from PIL import Image

from tern import Index
from tern.data.captions import read_captions
from tern.data.layout import Overrides, detect, read
from tern.errors import TernError

POLISH = "Żółty łoś śpi"


def table(caption):
    return f"image;caption\na.jpg;{caption}\n"


@pytest.mark.parametrize(
    ("encoding", "caption"),
    [
        ("cp1251", "Собака бежит по траве"),
        ("cp1251", "Їжак біжить лісом"),
        ("koi8-r", "Синяя полоса наверху"),
        ("cp1253", "Ένας πράσινος κύκλος"),
        ("cp1255", "כלב רץ על הדשא"),
        ("cp1256", "كلب يركض على العشب"),
        ("cp874", "สุนัขวิ่งบนหญ้า"),
        *[("cp1252", text) for text in ("A café on a corner", "Un garçon à l'école", "É a casa", "10 \xd7 20 cm")],
    ],
)
def test_other_alphabets_are_detected_and_lone_accents_stay_western(tmp_path, encoding, caption):
    (tmp_path / "data.csv").write_bytes(table(caption).encode(encoding))
    assert read_captions(tmp_path / "data.csv").captions == [caption]


@pytest.mark.parametrize(
    ("encoding", "titles"),
    [
        ("cp1251", ["Красная кружка", "Синяя лампа", "Зелёная тарелка"]),
        ("cp1253", ["Κόκκινη κούπα", "Μπλε λάμπα", "Πράσινο πιάτο"]),
        ("gb18030", ["红色的杯子", "蓝色的台灯", "绿色的盘子"]),
        ("cp1252", ["Crème brûlée", "Größe M, weiß", "Buchstaben ÄÖÜ"]),
    ],
)
def test_titles_among_english_columns_are_read_in_their_alphabet(tmp_path, encoding, titles):
    about = "Made of stoneware and safe in the dishwasher. It ships within three working days from our own warehouse"
    rows = [f"https://example.com/products/{number}.jpg;{title};{about}\n" for number, title in enumerate(titles)]
    (tmp_path / "data.csv").write_bytes("".join(["image;caption;about\n", *rows]).encode(encoding))
    assert read_captions(tmp_path / "data.csv").captions == titles


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("data.csv", table(POLISH)),
        ("data.jsonl", json.dumps({"image": "a.jpg", "caption": POLISH}, ensure_ascii=False)),
        ("data.token", f"a.jpg#0\t{POLISH}\n"),
        ("test_caps.txt", f"{POLISH}\n" * 5),
        ("a.txt", POLISH),
        ("shard.tar", POLISH),
    ],
)
@pytest.mark.parametrize("saved_as", ["cp1250", "utf-8", "utf-16"])
def test_a_named_code_page_serves_every_container_and_yields_to_unicode(tmp_path, caplog, name, text, saved_as):
    source = tmp_path / name
    source.write_bytes(text.encode(saved_as))
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg")
    if name == "shard.tar":
        with tarfile.open(source, "w") as shard:
            shard.add(tmp_path / "a.jpg", "a.jpg")
            member = tarfile.TarInfo("a.txt")
            member.size = len(text.encode(saved_as))
            shard.addfile(member, io.BytesIO(text.encode(saved_as)))
    layout = detect(tmp_path if name == "a.txt" else source, Overrides(encoding="cp1250"))
    for _ in ("from detection", "from the file"):
        assert {caption for record in read(layout) for caption in record.captions} == {POLISH}
    assert not caplog.text


def test_a_wrong_encoding_is_refused(tmp_path):
    (tmp_path / "data.csv").write_bytes(table(POLISH).encode("cp1250"))
    with pytest.raises(TernError, match="in utf-8: see line 2"):
        detect(tmp_path / "data.csv", Overrides(encoding="utf-8"))
    for name in ("polish", "base64"):
        with pytest.raises(TernError, match=f"must name a text encoding.*{name}"):
            Overrides(encoding=name)


def test_commands_take_the_encoding_and_an_index_remembers_it(tern, siglip, tmp_path):
    source = tmp_path / "data.csv"
    source.write_bytes(f"image;caption;brand\na.jpg;{POLISH};Łoś\n".encode("cp1250"))
    Image.new("RGB", (32, 32)).save(tmp_path / "a.jpg")
    assert "--encoding" in tern("prepare", source, "--dry-run").err
    summary = tern("prepare", source, "--dry-run", "--encoding", "cp1250").out
    assert "cp1250" in summary
    assert POLISH in summary

    tern("index", source, "--model", siglip, "--out", tmp_path / "index", "--encoding", "cp1250")
    source.write_bytes(f"image;caption;brand\na.jpg;{POLISH};Żuk\n".encode("cp1250"))
    (hit,) = Index.build(source, tmp_path / "index").search("a moose")
    assert hit.fields["brand"] == "Żuk"
