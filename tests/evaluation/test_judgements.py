import pytest

from tern.errors import TernError
from tern.evaluation.judgements import read_pairs
from tests.support import collection_of

IMAGES = collection_of([["a"]] * 3, ids=["007", "7", "é b.jpg"])


def read(tmp_path, text, encoding="utf-8", **options):
    (tmp_path / "pairs.csv").write_bytes(text.encode(encoding))
    pairs = read_pairs(tmp_path / "pairs.csv", IMAGES, **options)
    return list(zip(pairs.queries, pairs.images, pairs.values, strict=True))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("007,7,2.5\n7,é b.jpg,0", "utf-8"),
        ("image1,image2,score\r\n007,7,2.5\r\n,,\r\n7,é b.jpg,0\r\n", "utf-8-sig"),
        ("Ratings;;\n\nGrade;Image;Query\n2,5;7;007\n0;é b.jpg;7\n", "cp1252"),
        ("query,similar_image,score\n007,7,2.5\n7,é b.jpg,0", "utf-8"),
        ('007\t7\t2.5\n"7"\t"é b.jpg"\t0\n', "utf-16"),
        ('007 7 2.5\n7 "é b.jpg" 0\n', "utf-8"),
    ],
)
def test_tables_as_people_save_them(text, encoding, tmp_path):
    assert read(tmp_path, text, encoding) == [(0, 1, 2.5), (1, 2, 0)]


def test_pairs_of_other_images_are_counted_and_skipped(tmp_path, caplog):
    assert read(tmp_path, "007,7,1\n007,8,1\n") == [(0, 1, 1)]
    assert "Skipped 1 pairs" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("007,7,1\n007,7\n7,007,1", "line 2: expected two images and a number"),
        ("007,7,1\n7,007,nan", "line 2: expected"),
        ("a.jpg,b.jpg,NA\n007,7,1", "line 1: expected"),
        ("007,7,4", "line 1: the grade 4 is not between 0 and 3"),
        ("007,7,1\n007,7,2", "line 2 grades 007 and 7 a second time"),
        ("a,b,1", "no pair of evaluated images. It names a"),
        ("", "no pair"),
    ],
)
def test_bad_tables_are_refused_by_line(text, message, tmp_path):
    with pytest.raises(TernError, match=message):
        read(tmp_path, text, grades=(0, 3))
