import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tern.data.collection import CaptionedImage, Collection
from tern.errors import TernError
from tern.evaluation.judgements import read_judged_queries, read_pairs

IMAGES = Collection(images=tuple(CaptionedImage(id=name) for name in ("007", "7", "é b.jpg")))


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
        ("query_image,result_image,score,product_type\n007,7,2.5,a\n7,é b.jpg,0,b", "utf-8"),
        ("query,similar_image,score\n007,7,2.5\n7,é b.jpg,0", "utf-8"),
        ('007\t7\t2.5\n"7"\t"é b.jpg"\t0\n', "utf-16"),
        ('007 7 2.5\n7 "é b.jpg" 0\n', "utf-8"),
        ("007,7,2.5\n7,e\u0301 b.jpg,0", "utf-8"),
        (",score,image1,image2,rater\n0,2.5,007,7,Ann\n1,0,7,é b.jpg,", "utf-8"),
        ("Ratings,2024\nby Ann,Bo,Cy\nquery,image,score\n007,7,2.5\nquery,image,score\n7,é b.jpg,0", "utf-8"),
    ],
)
def test_tables_as_people_save_them(text, encoding, tmp_path):
    assert read(tmp_path, text, encoding) == [(0, 1, 2.5), (1, 2, 0)]


@pytest.mark.parametrize(
    "topics",
    [
        "1\tred, shoes\n2\that",
        "1,red, shoes\n2,hat",
        'Topics\n\nquery,note,Query ID\n"red, shoes",checked,1\nhat,,2',
        '# by Ann\n# 2024\n1;"red,\nshoes"\n2;hat\n3;cap',
    ],
)
def test_the_texts_of_query_ids_as_people_save_them(topics, tmp_path):
    (tmp_path / "topics").write_text(topics)
    (tmp_path / "qrels").write_text("1\tQ0\t007\t2\n2\tQ0\t7\t1\n2\tQ0\t007\t-2\n")
    queries = read_judged_queries(tmp_path / "qrels", tmp_path / "topics", IMAGES)
    assert [text.split() for text in queries.texts] == [["red,", "shoes"], ["hat"]]
    assert queries.relation.weights([0, 1]).tolist() == [[2, 0, 0], [0, 1, 0]]


def test_pairs_of_other_images_are_counted_and_skipped(tmp_path, caplog):
    assert read(tmp_path, "007,7,1\n007,8,1\n") == [(0, 1, 1)]
    assert "Skipped 1 pairs" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("007,7,1\n007,7\n7,007,1", "line 2: expected two images and a number"),
        ("007,7,1\n7,007,nan", "line 2: expected"),
        ("a.jpg,b.jpg,NA\n007,7,1", "line 1: expected"),
        ("007,7,NA\n7,007,1", "line 1: expected"),
        ("007;7;1\n7;007", "line 2: expected"),
        ("query,image\n007,7", "line 2: expected"),
        ("query,image,score\n007,,1", "line 2: expected"),
        ("query,image,score\n007,7,2,5", "line 2: expected"),
        ("query,image,score,grade\n007,7,1,2", "line 2: .*name the columns query, image and grade"),
        ("007,7,4", "line 1: the grade 4 is not between 0 and 3"),
        ("007,7,1\n007,7,2", "line 2 grades 007 and 7 a second time"),
        ("a,b,1", "no pair of evaluated images. It names a"),
        ("", "no pair"),
    ],
)
def test_bad_tables_are_refused_by_line(text, message, tmp_path):
    with pytest.raises(TernError, match=message):
        read(tmp_path, text, grades=(0, 3))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(TernError, match=r"Cannot read .*absent\.csv"):
        read_pairs(tmp_path / "absent.csv", IMAGES)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.integers(0, 45), st.integers(0, 4), st.binary(max_size=4) | st.text(',;\t" \r\n.e-7', max_size=4).map(str.encode)
)
def test_damaged_bytes_give_sound_pairs_or_a_refusal(tmp_path_factory, start, lost, noise):
    clean, file = 'query,image,score\n007,7,2.5\n7,"é b.jpg",0\n'.encode(), tmp_path_factory.mktemp("pairs") / "p.csv"
    file.write_bytes(clean[:start] + noise + clean[start + lost :])
    try:
        pairs = read_pairs(file, IMAGES, grades=(0, 3))
    except TernError as error:
        assert str(file) in str(error)
    else:
        assert all(0 <= value <= 3 for value in pairs.values)
