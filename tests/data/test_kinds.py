"""Numbers, dates, booleans and lists as people write them. The values are worked out by hand, or written by Babel."""

import csv
import json
import random
import re
from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from babel import dates, numbers
from openpyxl import Workbook

from tern.data.captions import CatalogueTable, load_source
from tern.data.catalogue import read_catalogue
from tern.data.kinds import dates as written_dates
from tern.data.kinds.choices import checked_kinds
from tern.data.layout import Overrides, detect
from tern.data.settings import SourceSettings
from tern.errors import TernError

CONTAINERS = [",", ";", "\t", "|", "json", "jsonl", "parquet", "xlsx"]


def save(folder, columns, container=",", encoding="utf-8", **dialect):
    """A table of these columns, and one of photos' names."""
    count = len(next(iter(columns.values())))
    columns = {"image": [f"{row}.jpg" for row in range(count)], **columns}
    rows = list(zip(*columns.values(), strict=True))
    file = folder / f"shop.{container if container.isalpha() else 'csv'}"
    records = [dict(zip(columns, row, strict=True)) for row in rows]
    if container == "json":
        file.write_text(json.dumps(records))
    elif container == "jsonl":
        file.write_text("\n".join(map(json.dumps, records)))
    elif container == "parquet":
        pq.write_table(pa.table(columns), file)
    elif container == "xlsx":
        book = Workbook()
        for row in (list(columns), *rows):
            book.active.append(row)
        book.save(file)
    else:
        with file.open("w", encoding=encoding, newline="") as stream:
            csv.writer(stream, delimiter=container, **dialect).writerows([list(columns), *rows])
    return file


@pytest.fixture
def read(tmp_path):
    """The kind of a column x, its values, and the summary."""

    def read(cells, kind=None, container=",", earlier=None):
        fields = checked_kinds({"x": kind} if kind else None)
        file = save(tmp_path, {"x": cells}, container)
        shop = read_catalogue(file, None, fields=fields, earlier_kinds={"x": earlier} if earlier else {})
        return shop.kinds.get("x"), [row.get("x") for row in shop.fields.values()], str(shop.source)

    return read


NUMBERS = [
    (["1,299.00", "9.50", "120"], [1299, 9.5, 120]),
    (["1.299,00", "9,50", "1.200"], [1299, 9.5, 1200]),
    (["1,234,567", "1,500"], [1234567, 1500]),
    (["0.125", "1.500"], [0.125, 1.5]),
    (["1234,567", "1,500"], [1234.567, 1.5]),
    (["1 299,5", "12\xa0000", "1\u202f000\u202f000,25", "2\u2009500"], [1299.5, 12000, 1000000.25, 2500]),
    (["1'299.50", "12\u2019000", "CHF 9.\u2013"], [1299.5, 12000, 9]),
    (["₹1,20,000", "₹12,34,567.50"], [120000, 1234567.5]),
    (["Rs. 1,20,000", "Rs.99.50", "Rs 5"], [120000, 99.5, 5]),
    (["9.50 USD", "64", "$7", "US $8.25", "usd 3", "$.50"], [9.5, 64, 7, 8.25, 3, 0.5]),
    (["9,50 €", "€ 1.299,-", "EUR 3", "7€"], [9.5, 1299, 3, 7]),
    (["$9.50 CAD", "$12.00 CAD"], [9.5, 12]),
    (["$1,500", "$999"], [1500, 999]),
    ([" $ 1,299.00 ", " $ -   ", " $(5.00)"], [1299, 0, -5]),
    (["9,50 €", " -   € "], [9.5, 0]),
    (["120:-", "1 200:-"], [120, 1200]),
    (["¥1,200", "\uffe5980"], [1200, 980]),
    (["k.A.", "n/d", "TBD", "Unknown", "#¡VALOR!", "#N/B", "9,50"], [None] * 6 + [9.5]),
    (["USD9.50", "USD12"], [9.5, 12]),
    (["R 100.00", "R 1,299.00"], [100, 1299]),
    (["9,50 Euro", "3 Euro"], [9.5, 3]),
    (["R$ 1.299,90", "R$ 5,00"], [1299.9, 5]),
    (["129,99 zł", "1 000 zł"], [129.99, 1000]),
    (["kr. 1.200,50", "100 kr"], [1200.5, 100]),
    (["1,200,000円", "980円"], [1200000, 980]),
    (["-$5.00", "$-6.00", "($7.25)", "\u22128.5", "9.50-", "+1.5"], [-5, -6, -7.25, -8.5, -9.5, 1.5]),
    (["15%", "7.5 %", "0", "-3%"], [15, 7.5, 0, -3]),
    (["\uff19\uff0e\uff15", "1.2E+03", "2.5e-1"], [9.5, 1200, 0.25]),
    (["n/a", "N/A", "NA", "-", "null", "NaN", "#N/A", "\\N", "\u2014", "None", "1.5"], [None] * 10 + [1.5]),
]
DATES = [
    (["25/12/2023", "03/01/2024", "4/5/2024"], ["2023-12-25", "2024-01-03", "2024-05-04"]),
    (["12/25/2023", "03/01/2024", "n/a"], ["2023-12-25", "2024-03-01", None]),
    (["25-12-2023", "2024-01-03"], ["2023-12-25", "2024-01-03"]),
    (["03.04.2024", "1. 2. 2024"], ["2024-04-03", "2024-02-01"]),
    (["05.31.2024", "06.01.2024"], ["2024-05-31", "2024-06-01"]),
    (["31.05.24", "01.06.24", "15.06.24"], ["2024-05-31", "2024-06-01", "2024-06-15"]),
    (["25/12/23", "03/01/24", "14/06/25"], ["2023-12-25", "2024-01-03", "2025-06-14"]),
    (["6/15/55", "1/3/49", "00/00/0000"], ["1955-06-15", "2049-01-03", None]),
    (["31.05.2024 15.00", "31/05/2024 à 15h00", "31/05/2024 - 15:00", "May 31, 2024 3pm"], ["2024-05-31T15:00:00"] * 4),
    (
        ["31MAY2024:15:00:00", "31-MAY-24 03.00.00.000000 PM", "    :  :     :  :  "],
        ["2024-05-31T15:00:00"] * 2 + [None],
    ),
    (
        ["31/May/2024:10:00:00 +0200", "2024-05-31 10:00:00 +0200 CEST", "2024-05-31T10:00+02:00[Europe/Berlin]"],
        ["2024-05-31T10:00:00+02:00"] * 3,
    ),
    (["05/05/2024", "01/01/2023"], ["2024-05-05", "2023-01-01"]),  # both orders fit, and agree
    (["12/25/23", "1/3/99"], ["2023-12-25", "1999-01-03"]),
    (["25/12/98", "03/01/04"], ["1998-12-25", "2004-01-03"]),
    (["3 Jan 2024", "January 3rd, 2024", "03-JAN-24", "Wed, 3 Jan 2024", "2024-Jan-03"], ["2024-01-03"] * 5),
    (["3. März 2024", "3 mars 2024", "3 de marzo de 2024", "mar 3 mar 2024", "2024年3月3日"], ["2024-03-03"] * 5),
    (["2023:12:25 10:00:00", "0000:00:00 00:00:00"], ["2023-12-25T10:00:00", None]),
    (["2024:01:03 11:00:00.25+01:00"], ["2024-01-03T11:00:00.250000+01:00"]),
    (["5/31/2024 12:05 AM", "5/3/2024, 2:30:10 pm"], ["2024-05-31T00:05:00", "2024-05-03T14:30:10"]),
    (["2024-05-31T10:00:00Z", "2024-05-31 10:00:00 UTC"], ["2024-05-31T10:00:00+00:00"] * 2),
    (
        ["2024-05-31 10:00:00 -0400", "Fri May 31 2024 10:00:00 GMT-0400 (Eastern Time)"],
        ["2024-05-31T10:00:00-04:00"] * 2,
    ),
    (["Fri May 31 10:00:00 CEST 2024", "31 May 2024 at 10:00"], ["2024-05-31T10:00:00"] * 2),
]


@pytest.mark.parametrize("container", [",", "json"])
@pytest.mark.parametrize(("cells", "values"), NUMBERS)
def test_numbers_are_read_in_the_convention_that_fits_all(cells, values, container, read):
    assert read(cells, container=container)[:2] == ("number", values)


@pytest.mark.parametrize(("cells", "values"), DATES)
def test_dates_are_read_in_the_convention_that_fits_all(cells, values, read):
    assert read(cells)[:2] == ("date", values)


@pytest.mark.parametrize(
    "cells",
    [
        ["007", "12"],
        ["+4930123", "+4940456"],
        ["12E3", "14E2"],
        ["TOP10", "TOP20"],
        ["A-12", "B-7"],
        ["R1", "R2"],
        ["40R", "42R"],
        ["1.2.10", "2.3.11"],
        ["10.13.12", "10.14.10"],
        ["31/5/2024 2:30 CH"],  # Vietnamese for PM
        ["10:11:12", "11:12:13"],
        ["(2020)", "(2021)"],
        ["5-10", "10-20"],
        ["10²", "2"],
        ["1,2,3", "4,5"],
        ["NA", "EU"],
        ["NA", "NA"],
        [str(2**53 + 1), "1"],
    ],
)
def test_codes_stay_as_they_are_written(cells, read):
    assert read(cells)[:2] == ("text", cells)


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["1.241", "20"], r"'1\.241' \(.*line 2\) is ambiguous. It is 1\.241 with .*decimal-point.* 1241 with .*comma"),
        (["1,500 €", "2,250 €"], "is ambiguous. It is 1500 with .* 1.5 with"),
        (["05/05/2024", "03/04/2024"], "'03/04/2024' .* 2024-04-03 with .*day-first.* 2024-03-04 with .*month-first"),
        (["25/12/23", "03/01/24"], "2023-12-25 with .*day-first.* 2025-12-23 with .*year-first"),
        (["24/05/31", "24/06/01", "23/12/15"], "is ambiguous.*2024-05-31 with .*year-first"),
        (["24/04/01", "13/04/01", "20/04/01"], "is ambiguous.*2024-04-01 with .*year-first"),
        (["1,859 $", "1,799 $"], "is ambiguous"),
        (["9.50", "1.25", "9,50"], r"'9,50' \(.*line 4\) is not written as the other numbers are"),
        (["25/12/2023", "12/25/2023"], "'12/25/2023' .* is not written as the other dates are"),
        (["2024-01-31", "2024-02-30"], "'2024-02-30' .* is no date"),
        (["9.50", "on request"], "'on request' .* is no number"),
        (["$5", "7 €"], r"it mixes \$, €"),
        (["5 USD", "7 CAD"], "it mixes CAD, USD"),
        (["15%", "0.2"], "it mixes %, bare numbers"),
        (["900", "1.2k"], "'1.2k' .* is no number. Correct it"),
        (["12 kg", "7 kg"], "'12 kg' .* is no number.*'number'.* would take the numbers alone"),
    ],
)
@pytest.mark.parametrize("container", [",", ";"])
def test_a_column_in_doubt_stays_text_and_the_summary_says_why(cells, words, container, read):
    kind, values, summary = read(cells, container=container)
    assert (kind, values) == ("text", cells)
    assert re.search(f"^warning +x stays text: .*{words}", summary, re.MULTILINE), summary


def test_the_summary_shows_how_values_were_understood(read):
    assert "x (number)\nread     x: decimal-comma, so '9,50 €' is 9.5; 'n/a' as empty\n" in read(["9,50 €", "n/a"])[2]
    assert "x: day-first, so '25/12/2023' is 2023-12-25\n" in read(["25/12/2023"])[2]
    assert "if they are year-first, give" in read(["31.05.24", "01.06.24", "15.06.24"])[2]
    assert "if they are month-first, give" in read(["03.04.2024"])[2]
    assert "serial dates" in read(["45285", "45294"])[2]
    assert not re.search("^(read|warning)", read(["9.50", "12"])[2], re.MULTILINE)


@pytest.mark.parametrize(
    ("cells", "choice", "kind", "values"),
    [
        (["1.500", "2"], "number:decimal-comma", "number", [1500, 2]),
        (["1,500", "2"], "number:decimal-comma", "number", [1.5, 2]),
        (["1.500", "2"], "number", "number", [1.5, 2]),
        (["9,50", "2"], "number", "number", [9.5, 2]),
        (["007", "+3", "12 kg"], "number", "number", [7, 3, 12]),
        (["03/04/2024"], "date:month-first", "date", ["2024-03-04"]),
        (["03.04.2024"], "date:month-first", "date", ["2024-03-04"]),
        (["03.04.2024"], "date", "date", ["2024-04-03"]),
        (["03/04/2024", "-"], "date:%d/%m/%Y", "date", ["2024-04-03", None]),
        (["04/2024 10h"], "date:%m/%Y %Hh", "date", ["2024-04-01T10:00:00"]),
        (["45443", "45443.5", "20240531"], "date", "date", ["2024-05-31", "2024-05-31T12:00:00", "2024-05-31"]),
        (["1717200000", "1717200000000"], "date", "date", ["2024-06-01T00:00:00+00:00"] * 2),
        (["WAHR", "FALSCH"], None, "boolean", [True, False]),
        (["yes", "N", "1", "n/a"], "boolean", "boolean", [True, False, True, None]),
        (["1.10", "n/a"], "text", "text", ["1.10", "n/a"]),
        (["a, b\\, c", "d", ""], "list", "text", [["a", "b, c"], ["d"], None]),
        (["a, b|c", "d|"], "list", "text", [["a, b", "c"], ["d"]]),
        (["38,39", "40"], "list", "number", [[38, 39], [40]]),
        (["a > b", "c, d"], "list:>", "text", [["a", "b"], ["c, d"]]),
        (["secret", "7"], "skip", None, [None, None]),
        (["", ""], "number", None, [None, None]),
    ],
)
def test_a_chosen_kind_settles_it(cells, choice, kind, values, read):
    assert read(cells, choice)[:2] == (kind, values)


def test_a_chosen_number_says_what_it_assumes(read):
    assert "x is read with a decimal point" in read(["1.500"], "number")[2]
    assert "without regard to units: it mixes g, kg" in read(["1 kg", "500 g"], "number")[2]


@pytest.mark.parametrize(
    ("cells", "choice", "words"),
    [
        (["1", "many"], "number", r"'many' \(.*line 3\) is no number"),
        (["39½"], "number", "is no number"),
        (["2024-05"], "date", "or give its format"),
        (["9.50"], "number:decimal-comma", "'9.50' .* is no number"),
        (["03/04/2024"], "date", "is ambiguous.*date:day-first"),
        (["31.05.2024"], "date:%d/%m/%Y", "is no date of the form %d/%m/%Y"),
        (["maybe"], "boolean", "is no boolean"),
        (["1"], "float", "must be one of text, number"),
        (["1"], "date:DD/MM/YYYY", "such as %d/%m/%Y"),
        (["1"], "date:%Y%Q", "such as %d/%m/%Y"),
        (["1"], "number:de", "decimal-point or decimal-comma"),
        (["1"], "text:x", "has no format"),
    ],
)
def test_what_does_not_fit_a_chosen_kind_is_refused(cells, choice, words, read):
    with pytest.raises(TernError, match=words):
        read(cells, choice)


def test_an_index_keeps_its_kinds_and_its_conventions_decide_in_doubt(read):
    assert read(["03/04/2024"], earlier="date:month-first")[1] == ["2024-03-04"]
    assert read(["25/04/2024"], earlier="date:month-first")[1] == ["2024-04-25"]
    with pytest.raises(TernError, match=r"as month-first, which '13/01/2024' .*date:day-first.* 2024-04-03"):
        read(["13/01/2024", "03/04/2024"], earlier="date:month-first")
    assert read(["13/01/2024", "03/04/2024"], "date:day-first", earlier="date:month-first")[1][1] == "2024-04-03"
    assert read(["1.500"], "number", earlier="number:decimal-comma")[1] == [1500]
    assert read(["1.500"], earlier="number:either-mark")[1] == read(["1,500"], earlier="number:either-mark")[1] == [1.5]
    assert read(["n/a"], earlier="number")[1] == [None]
    assert read(["12"], "auto", earlier="text")[1] == [12]
    kind, values, summary = read(["12"], earlier="text")
    assert (kind, values) == ("text", ["12"]) and "as the index has it; `fields={'x': 'number'}`" in summary
    for cells, words in (["1.500"], "is ambiguous"), (["true"], "is no number"), (["$1", "€1"], "mixes"):
        with pytest.raises(TernError, match=f"a number in the index: .*{words}.*`fields=") as refusal:
            read(cells, earlier="number")
        assert "replace" not in str(refusal.value)


@pytest.mark.parametrize("container", ["json", "parquet", "xlsx"])
def test_a_containers_own_numbers_are_never_in_doubt(container, read):
    assert read([1.241, 2.125], container=container)[:2] == ("number", [1.241, 2.125])
    assert read(["1.241", "2.125"], container=container)[0] == "text"
    assert read(["120", "64"], container=container)[:2] == ("number", [120, 64])
    if container != "parquet":
        assert read([1.241, "1.241", "9,50"], container=container)[1] == [1.241, 1241, 9.5]


def test_json_strings_of_digits_under_the_name_of_a_code_stay_text(tmp_path):
    names = ["zip", "product_id", "variantId", "barcode", "grid", "price"]
    kinds = read_catalogue(save(tmp_path, {name: ["12"] for name in names}, "json"), None).kinds
    assert [name for name in names if kinds[name] == "number"] == ["grid", "price"]


def test_groups_of_digits_under_the_name_of_a_code_stay_text(tmp_path):
    columns = {
        "phone": ["555 123 456"],
        "category_ids": ["12,15"],
        "sku": ["1.234.567"],
        "id": ["7"],
        "cost": ["12,15"],
    }
    (fields,) = read_catalogue(save(tmp_path, columns), None).fields.values()
    assert fields == {"phone": "555 123 456", "category_ids": "12,15", "sku": "1.234.567", "id": 7, "cost": 12.15}


def test_no_name_of_a_month_means_two_months():
    months, _ = written_dates._calendar_names()
    for language in written_dates._LANGUAGES:
        for width in ("wide", "abbreviated"):
            for context in ("format", "stand-alone"):
                for number, name in dates.get_month_names(width, context, language).items():
                    assert months[name.lower().rstrip(".")] == number, (language, name)


def test_the_types_are_part_of_the_layout_and_rows_without_a_photo_have_no_say(tmp_path):
    (file := tmp_path / "shop.csv").write_text("image;caption;Price\n;;EUR\na.jpg;A mug;9,50\n")
    layout = detect(file)
    assert (layout.field_types["Price"].kind, layout.field_types["Price"].convention) == ("number", "decimal-comma")
    assert "Price (number)" in str(layout)
    assert load_source(file, Overrides(fields={"price": "text"})).collection.images[0].fields == {"Price": "9,50"}
    with pytest.raises(TernError, match=r"no field 'prize'.* are Price"):
        load_source(file, Overrides(fields={"prize": "text"}))


def test_clicks_with_a_point_for_thousands_are_not_taken_for_decimals(tmp_path):
    (pairs := tmp_path / "clicks.csv").write_text("query;sku;clicks\nmug;A;1.241\ncup;A;7\n")
    (shop := tmp_path / "shop.csv").write_text("image;sku;cost\na.jpg;A;3\n")
    with pytest.raises(TernError, match=r"clicks is a text field.*number:decimal-comma"):
        load_source(pairs, Overrides(weight_field="clicks"), CatalogueTable(shop))
    for fields in ({"clicks": "number:decimal-comma", "cost": "skip"}, ["clicks=number:decimal-comma", "cost=skip"]):
        overrides = SourceSettings.of({"weight_field": "clicks", "fields": fields}).overrides
        (image,) = load_source(pairs, overrides, CatalogueTable(shop)).collection.images
        assert (image.weights, image.fields) == ((1241, 7), {"sku": "A"})


# The property test

LOCALES = ["en_US", "en_GB", "en_IN", "de_DE", "de_CH", "de_AT", "fr_FR", "fr_CH", "es_ES", "it_IT", "pt_BR", "nl_NL"]
LOCALES += ["pl_PL", "sv_SE", "nb_NO", "da_DK", "cs_CZ", "ru_RU", "tr_TR", "ja_JP"]
DATE_FORMATS = [
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d.%m.%Y",
    "%d-%m-%Y",
    "%m/%d/%y",
    "%d/%m/%y",
    "%y-%m-%d",
    "%d-%b-%y",
    "%B %d, %Y",
]
MOMENT_FORMATS = ["%Y:%m:%d %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%d/%m/%Y %H:%M:%S", "%Y-%m-%dT%H:%M:%S", "%c"]


def random_numbers(rng, count):
    locale = rng.choice(LOCALES)
    style = rng.choice(["decimal", "ungrouped", "currency", "code", "accounting", "percent"])
    places = rng.choice([0, 1, 2, 3]) if style in ("decimal", "ungrouped") else 2
    digits = rng.choice([3, 4, 6, 9])
    values = [Decimal(rng.randrange(-(10**digits) // 4, 10**digits)).scaleb(-places) for _ in range(count)]
    currency = numbers.get_territory_currencies(locale[-2:], date(2024, 1, 1))[0]

    def write(value):
        if style in ("decimal", "ungrouped"):
            return numbers.format_decimal(value, locale=locale, group_separator=style == "decimal")
        if style == "percent":
            return numbers.format_percent(value / 100, locale=locale, decimal_quantization=False)
        pattern = "#,##0.00 ¤¤" if style == "code" else None
        format_type = "accounting" if style == "accounting" else "standard"
        return numbers.format_currency(value, currency, pattern, locale, currency_digits=False, format_type=format_type)

    is_point = numbers.get_decimal_symbol(locale) == "."
    return list(map(float, values)), list(map(write, values)), f"number:decimal-{'point' if is_point else 'comma'}"


def random_dates(rng, count):
    moments = [datetime(1995, 1, 1) + timedelta(seconds=rng.randrange(10**9)) for _ in range(count)]
    days = [moment.date().isoformat() for moment in moments]
    style = rng.choice(["day", "day", "moment", "named"])
    if style == "named":
        locale, width = rng.choice(LOCALES), rng.choice(["long", "full"])
        if locale in ("ja_JP", "tr_TR"):  # they write the weekday last
            width = "long"
        return days, [dates.format_date(moment, width, locale) for moment in moments], "date"
    pattern = rng.choice(DATE_FORMATS if style == "day" else MOMENT_FORMATS)
    values = days if style == "day" else [moment.isoformat() for moment in moments]
    return values, [moment.strftime(pattern) for moment in moments], f"date:{pattern}"


def random_booleans(rng, count):
    values = [rng.random() < 0.5 for _ in range(count)]
    case = rng.choice([str.lower, str.upper, str.title])
    return values, [case(str(value)) for value in values], "boolean"


def random_codes(rng, count):
    values = [f"0{rng.randrange(10**4)}"] + [str(rng.randrange(10**5)) for _ in range(count - 1)]
    return values, values, "text"


def test_a_random_table_is_read_back_equal_or_its_ambiguity_is_named(tmp_path):
    outcomes = {"equal": 0, "ambiguous": 0}
    for seed in range(120):
        rng = random.Random(seed)
        count = rng.choice([1, 2, 3, 8])
        makers = {"price": random_numbers, "stock": random_numbers, "added": random_dates, "sold": random_dates}
        makers |= {"active": random_booleans, "article": random_codes}
        values, cells, choices = {}, {}, {}
        for name in rng.sample(list(makers), len(makers)):
            values[name], cells[name], choices[name] = makers[name](rng, count)
            if count > 1 and name != "article" and rng.random() < 0.3:
                values[name][-1], cells[name][-1] = None, rng.choice(["", "n/a", "NULL", "-", "NaN"])
        dialect = {
            "quoting": rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
            "lineterminator": rng.choice(["\n", "\r\n"]),
        }
        file = save(tmp_path, cells, rng.choice(CONTAINERS), rng.choice(["utf-8", "utf-8-sig", "utf-16"]), **dialect)

        shop = read_catalogue(file, None)
        settled = read_catalogue(file, None, fields=choices)
        for name in makers:
            found = [row.get(name) for row in shop.fields.values()]
            if found == values[name]:
                outcomes["equal"] += 1
            else:
                assert found == [cell or None for cell in cells[name]], (seed, cells[name])
                assert re.search(f"{name} stays text: .* is ambiguous", str(shop.source)), (seed, cells[name])
                outcomes["ambiguous"] += 1
            assert [row.get(name) for row in settled.fields.values()] == values[name], (seed, cells[name])
    assert 0 < outcomes["ambiguous"] < outcomes["equal"] / 5


@pytest.mark.parametrize("argument", ["{price:number}", "['price=number']"])
def test_hydra_takes_kinds(argument, tern, tmp_path):
    file = save(tmp_path, {"caption": ["A mug", "A cup"], "price": ["007", "8"]})
    np.savez(tmp_path / "e.npz", images=np.eye(2), captions=np.eye(2))
    options = [f"embeddings={tmp_path / 'e.npz'}", f"data.path={file}", "relevance=[]", f"out={tmp_path / 'out'}"]
    tern("evaluate", *options, "by=price", f"data.fields={argument}")
    assert list(json.loads((tmp_path / "out/metrics.json").read_text())["by"]["values"]) == ["7", "8"]
    refusal = tern("evaluate", *options, "data.fields={price:boolean}", status=1).err
    assert "data.fields=\"['price=text']\"" in refusal
