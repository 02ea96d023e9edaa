"""`tern index --field` and `--dry-run`, and filters on fields whose kind is in doubt."""

import json
import shlex
import shutil
from datetime import UTC, date, datetime
from pathlib import Path

import pytest

import tern as library
from tern.errors import TernError
from tern.index.filters import parse_where
from tern.index.items import Item

HEADER = "image;caption;Unit price;added;cost;tags\n"
IN_DOUBT = HEADER + "0000.jpg;A mug;1.500;03/04/2024;1;a, b\n0001.jpg;A cup;20;05/06/2024;2;b\n"


@pytest.fixture
def index(photos, siglip, tern, tmp_path):
    """Runs `tern index` on a table with this text, or on the last one. Returns what it said."""

    def index(text=None, *options, status=0):
        if text:
            (photos / "shop.csv").write_text(text)
        model = [] if (tmp_path / "index").exists() else ["--model", siglip]
        return tern("index", photos / "shop.csv", *model, "--out", tmp_path / "index", *options, status=status).err

    return index


@pytest.fixture
def fields(tmp_path):
    return lambda image="0000.jpg": library.Index.open(tmp_path / "index").get(image).fields


def test_a_dry_run_prints_what_the_real_run_says_and_what_prepare_does(index, photos, tern, tmp_path):
    (photos / "shop.csv").write_text(IN_DOUBT + "gone.jpg;A hat;;;;\n")
    summary = tern("index", photos / "shop.csv", "--out", tmp_path / "index", "--dry-run").out
    assert not (tmp_path / "index").exists()
    assert "Unit price (text), added (text), cost (number), tags (text)" in summary
    assert "1500 with --field 'Unit price=number:decimal-comma'" in summary and "missing (1): gone.jpg" in summary
    of_prepare = tern("prepare", photos / "shop.csv", "--dry-run").out.splitlines()
    assert summary.splitlines() == [line for line in of_prepare if not line.startswith("regions")]
    assert summary in index() and summary.partition("warning")[0] in index()  # also where nothing has changed
    of_folder = tern("index", photos, "--dry-run").out
    assert "12 images" in of_folder and "taken (date)" in of_folder
    assert "--dry-run" in tern("index", photos, status=1).err


def test_an_update_takes_no_namesake_for_a_photo_whose_folder_has_gone(index, photos, tmp_path):
    (photos / "hats").mkdir()
    shutil.copy(photos / "0001.jpg", photos / "hats/0000.jpg")
    shutil.copy(photos / "0003.jpg", photos / "hats/0002.jpg")
    index("image,price\nhats/0000.jpg,1\nhats/0002.jpg,2\n")
    shutil.move(photos / "hats", tmp_path / "moved")
    for _ in range(2):
        assert "is hats/0000.jpg perhaps 0000.jpg" in index(status=1)
    assert library.Index.open(tmp_path / "index").get("hats/0000.jpg").path == photos / "hats/0000.jpg"
    assert "missing" not in index(None, "--images", tmp_path / "moved")


def test_the_advice_of_a_refused_filter_works_and_is_remembered(index, fields, encoded, tern, tmp_path):
    index(IN_DOUBT)
    encoded.clear()
    refusal = tern("search", tmp_path / "index", "a mug", "--where", "Unit price<50", status=1).err
    index(None, *shlex.split(refusal.strip().rstrip(".").partition("again with ")[2]))
    assert fields()["Unit price"] == 1.5
    chosen = ["unit_price=number:decimal-comma", "added=date:%m/%d/%Y", "cost=skip", "tags=list"]
    index(None, *(word for choice in chosen for word in ("--field", choice)))
    expected = {"Unit price": 1500, "added": "2024-03-04", "tags": ["a", "b"]}
    assert fields() == expected
    assert "Nothing has changed" in index()

    (tmp_path / "index/index.json").write_text("{")  # the spare copy remembers too
    index(IN_DOUBT.replace(";20;", ";30;"))
    assert (fields(), fields("0001.jpg")["Unit price"]) == (expected, 30)
    index(None, "--field", "cost=auto")
    assert fields()["cost"] == 1 and not encoded
    assert "no field 'prize'" in index(None, "--field", "prize=text", status=1)


def test_an_update_changes_no_kind_unasked_and_keeps_the_conventions(index, fields):
    index(HEADER + "0000.jpg;A mug;9,50;25/12/2023;007;2024-01-01\n0001.jpg;A cup;20;05/06/2024;2;soon\n")
    said = index(IN_DOUBT.replace("a, b", "2024-01-01").replace(";b\n", ";2024-01-02\n"))
    assert fields() == {"Unit price": 1500, "added": "2024-04-03", "cost": "1", "tags": "2024-01-01"}
    assert "cost stays text, as the index has it; --field cost=number" in said
    assert "Nothing has changed" not in index(None, "--field", "tags=auto")  # though no value does
    said = index(IN_DOUBT.replace(";20;", ";many;"), status=1)
    assert "'many'" in said and "line 3" in said and "--field 'Unit price=text'" in said and "--replace" not in said


def test_a_change_of_kind_drops_nothing_that_was_given_by_id(index, fields, photos, tmp_path):
    index(IN_DOUBT)
    shop = library.Index.open(tmp_path / "index")
    shop.add([(photos / "0005.jpg").read_bytes()], ["new"], [{"Unit price": "9.50 USD", "stock": "7", "added": "soon"}])
    shop.update(["0001.jpg"], fields=[{"Unit price": "25"}])
    index(None, "--field", "Unit price=number:decimal-comma", "--field", "stock=number")
    assert [fields(image)["Unit price"] for image in ("0000.jpg", "0001.jpg", "new")] == [1500, 25, 9.5]
    assert "'soon' (image new)" in index(None, "--field", "added=date:day-first", status=1)
    assert fields("new") == {"Unit price": 9.5, "stock": 7, "added": "soon"}
    index(None, "--field", "Unit price=text")
    assert [fields(image)["Unit price"] for image in ("0000.jpg", "0001.jpg", "new")] == ["1.500", "25", "9.5"]


def test_python_takes_kinds_and_is_warned_of_doubts(photos, siglip, caplog, tmp_path):
    (photos / "shop.csv").write_text(IN_DOUBT)
    shop = library.Index.build(
        photos / "shop.csv", tmp_path / "index", model=siglip, fields={"added": "date:day-first"}
    )
    assert shop.get("0000.jpg").fields["added"] == "2024-04-03"
    assert "Unit price stays text" in caplog.text and "added stays" not in caplog.text


def test_a_store_takes_kinds_when_it_is_prepared_and_when_it_is_indexed(fields, photos, siglip, tern, tmp_path):
    (photos / "shop.csv").write_text(IN_DOUBT)
    tern("prepare", photos / "shop.csv", "--extractor", siglip, "--out", tmp_path / "store", "--field", "tags=list")
    options = ["--model", siglip, "--out", tmp_path / "index"]
    said = tern("index", tmp_path / "store", *options, "--field", "added=date:day-first", "--field", "cost=skip").err
    assert "added (date), cost (skipped)" in said
    tern("index", tmp_path / "store", *options)
    assert fields() == {"Unit price": "1.500", "added": "2024-04-03", "tags": ["a", "b"]}


def test_an_index_of_format_2_keeps_reading_a_doubtful_mark_as_decimal(tern, tmp_path):
    old = shutil.copytree(Path(__file__).parents[1] / "fixtures/v2", tmp_path / "v2")
    assert json.loads((old / "shop-index/index.json").read_text())["fields"]["price"] == "number"
    header, *rows = (line.split(",") for line in (old / "shop.csv").read_text().splitlines())
    for row in rows:
        row[header.index("price")] = "1,241"
    (old / "shop.csv").write_text("\n".join(";".join(row) for row in (header, *rows)))
    for _ in range(2):
        tern("index", old / "shop.csv", "--out", old / "shop-index")
        assert library.Index.open(old / "shop-index").search("a square", where="price=1.241")


def keeps(condition, value, kind):
    (parsed,) = parse_where([condition], {"x": kind})
    return parsed.accepts(Item("a", fields={"x": value}))


@pytest.mark.parametrize(
    "midnight",
    [datetime(2024, 5, 31), datetime(2024, 5, 31, tzinfo=UTC), "2024-05-31 00:00", "2024-05-31T00:00:00.000Z"],
)
def test_a_day_without_a_time_counts_as_its_midnight(midnight):
    moments = ["2024-05-30", "2024-05-30T23:59:59", "2024-05-31", "2024-05-31T00:00:00", "2024-05-31T09:00:00"]
    kept = {
        operator: "".join(
            str(n) for n, moment in enumerate(moments) if keeps(("x", operator, midnight), moment, "date")
        )
        for operator in (">=", ">", "=", "!=", "<=", "<")
    }
    assert kept == {">=": "234", ">": "4", "=": "23", "!=": "014", "<=": "0123", "<": "01"}


def test_the_index_finds_the_rows_of_that_day_too(shop):
    hits = shop.search("a square", where=[("added", ">=", datetime(2024, 6, 2))])
    assert sorted(hit.id for hit in hits) == ["0004.jpg", "0007.jpg"]


@pytest.mark.parametrize(
    ("condition", "kind"),
    [
        *(
            (condition, "number")
            for condition in ("x<50", "x>=9,50", "x<=$5", "x>007", ("x", "<", 50), ("x", ">", 0.5))
        ),
        *((condition, "date") for condition in ("x>2024-05", "x<03/04/2024", ("x", ">=", date(2024, 5, 31)))),
    ],
)
def test_a_text_is_not_compared_with_a_number_or_a_date(condition, kind):
    with pytest.raises(TernError, match=f"holds text.*'x': '{kind}'"):
        keeps(condition, "100", "text")
    assert keeps("x<m", "acme", "text") and keeps("x=50", "50", "text")
