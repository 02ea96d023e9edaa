"""Tables as shops and labelling tools export them. Training and an index must read them alike."""

import csv
import io
import json

import pytest

from tern.data.captions import read_captions
from tern.data.catalogue import read_catalogue, read_untyped
from tern.data.layout import Contents, Overrides, detect, read
from tern.errors import TernError


@pytest.fixture
def write(tmp_path):
    def write(rows, separator=",", line_end="\n"):
        text = io.StringIO()
        csv.writer(text, delimiter=separator, lineterminator=line_end).writerows(rows)
        (tmp_path / "export.csv").write_bytes(text.getvalue().encode())
        return tmp_path / "export.csv"

    return write


def cells_by_photo(source):
    """What an index is given of each photo. The photos must be those that training gets."""
    catalogue = read_untyped(detect(source, Overrides(contents=Contents.CATALOGUE)))
    assert catalogue.collection.image_ids == read_captions(source).image_ids
    return {photo: rows[0].values for photo, rows in catalogue.rows.items()}


@pytest.mark.parametrize("separator", [", ", ",", ";", " | ", "\n", ",\n"])
@pytest.mark.parametrize(
    "names",
    [
        ["a.jpg", "b.jpg", "c.jpg"],
        ["Mug, red.jpg", "Mug; blue.JPG"],
        ["https://example.com/w_9,h_9/a.jpg?crop=1,2", "https://example.com/w_9,h_9/b.jpg"],
    ],
)
def test_each_photo_in_a_cell_gets_the_row(write, names, separator):
    source = write([["Title", "Images"], ["Mug", separator.join(names) + separator], ["Lamp", "z.jpg"]])
    assert {photo: cells["Title"] for photo, cells in cells_by_photo(source).items()} == {
        **dict.fromkeys(names, "Mug"),
        "z.jpg": "Lamp",
    }
    assert read_captions(source).captions == ["Mug"] * len(names) + ["Lamp"]


@pytest.mark.parametrize(
    ("cell", "names"),
    [
        ("{a.jpg,b.jpg}", ["a.jpg", "b.jpg"]),
        ("[a.jpg, b.jpg]", ["a.jpg", "b.jpg"]),
        ("a.jpg (https://example.com/x),b.jpg (https://example.com/y)", ["a.jpg", "b.jpg"]),
        ("https://example.com/a.jpg, b.jpg", ["https://example.com/a.jpg", "b.jpg"]),
        ("a.jpg, c.mp4, b.jpg, d.mp4", ["a.jpg", "c.mp4", "b.jpg", "d.mp4"]),  # the videos are later listed as skipped
        ("[draft] a (1).jpg", ["[draft] a (1).jpg"]),
    ],
)
def test_other_ways_to_list_photos_in_a_cell(write, cell, names):
    assert list(cells_by_photo(write([["Title", "Gallery"], ["Mug", cell]]))) == names


@pytest.mark.parametrize("name", ["Image", "Image URL", "Product Image File -"])
def test_numbered_photos_each_get_the_row(write, name):
    source = write([["Title", f"{name} 1", f"{name} 2"], ["Mug", "a.jpg", "b.jpg"], ["Lamp", "c.jpg", ""]])
    assert list(cells_by_photo(source)) == ["a.jpg", "b.jpg", "c.jpg"]


@pytest.mark.parametrize(
    "columns",
    [("image_link", "additional_image_link"), ("Image", "Gallery images"), ("main_image_url", "other_image_url1")],
)
def test_a_column_of_further_photos_adds_to_the_main_one(write, columns):
    source = write([["Title", *columns], ["Mug", "a.jpg", "a.jpg,b.jpg,c.jpg"], ["Lamp", "d.jpg", ""]])
    assert read_captions(source).captions == ["Mug", "Mug", "Mug", "Lamp"]
    assert list(cells_by_photo(source)) == ["a.jpg", "b.jpg", "c.jpg", "d.jpg"]
    assert f"photo from {', '.join(columns)}" in str(detect(source))


@pytest.mark.parametrize("handle", ["Handle", "URL handle", "product_id", "slug", "id"])
@pytest.mark.parametrize("order", [1, -1])
def test_rows_under_a_handle_continue_its_product(write, handle, order):
    header = [handle, "Title", "Vendor", "Variant Price", "Variant Compare At Price", "Image Src", "Image Alt Text"]
    rows = [
        ["mug", "Mug", "Acme", "9", "12", "a.jpg", "From above"],
        ["mug", "", "", "11", "", "b.jpg", ""],  # a dearer size, which is not on sale
        ["mug", "", "", "", "", "c.jpg", ""],
        ["lamp", "Lamp", "", "120", "", "d.jpg", ""],
        ["lamp", "", "", "", "", "e.jpg", "Lit"],
    ]
    source = write([header, *rows[::order]])
    assert {photo: list(cells.values()) for photo, cells in cells_by_photo(source).items()} == {
        "a.jpg": rows[0],
        "b.jpg": ["mug", "Mug", "Acme", "11", "", "b.jpg", ""],
        "c.jpg": ["mug", "Mug", "Acme", "9", "12", "c.jpg", ""],
        "d.jpg": rows[3],
        "e.jpg": ["lamp", "Lamp", "", "120", "", "e.jpg", "Lit"],
    }
    layout = detect(source)
    assert f"a row without Title continues the product of its {handle}" in str(layout)
    for _ in ("from detection", "from the file"):
        assert [record.captions[0] for record in read(layout)] == (["Mug"] * 3 + ["Lamp"] * 2)[::order]


def test_a_product_that_repeats_its_title_leaves_the_others_continued(write):
    rows = [["mug", "Mug", "a.jpg"], ["mug", "", "b.jpg"], ["lamp", "Lamp", "c.jpg"], ["lamp", "Lamp", "d.jpg"]]
    assert read_captions(write([["Handle", "Title", "Image Src"], *rows])).captions == ["Mug", "Mug", "Lamp", "Lamp"]


def test_a_variant_goes_to_the_photo_that_it_names_or_else_to_all(write, caplog):
    header = ["Handle", "Title", "Option1 Value", "Variant Price", "Image Src", "Variant Image"]
    rows = [
        ["boot", "Boot", "S", "120", "a.jpg", ""],
        ["boot", "", "M", "40", "", ""],
        ["boot", "", "L", "120", "", ""],
        ["boot", "", "", "", "b.jpg", ""],
        ["bag", "Bag", "Black", "1299", "c.jpg", "d.jpg?v=2"],
        ["bag", "", "Purple", "50", "d.jpg", "c.jpg"],
        ["bag", "", "Red", "60", "", "e.jpg"],
        ["bag", "", "Pink", "50", "", "c.jpg"],
    ]
    source = write([header, *rows])
    assert {photo: list(cells.values())[1:4] for photo, cells in cells_by_photo(source).items()} == {
        "a.jpg": ["Boot", ["S", "M", "L"], ["120", "40"]],
        "b.jpg": ["Boot", ["S", "M", "L"], ["120", "40"]],
        "c.jpg": ["Bag", ["Purple", "Pink"], "50"],
        "d.jpg": ["Bag", "Black", "1299"],
        "e.jpg": ["Bag", "Red", "60"],
    }
    collection = read_captions(source)
    assert collection.captions == ["Boot"] * 2 + ["Bag"] * 3
    assert collection.images[0].fields["Variant Price"] == [120, 40]
    assert "Skipped" not in caplog.text


def test_variants_with_ids_stay_items_of_their_own(write):
    header = ["Handle", "Title", "Variant SKU", "Variant Price", "Image Src"]
    source = write([header, ["boot", "Boot", "S", "120", "a.jpg"], ["boot", "", "M", "40", ""]])
    fields = read_catalogue(source, None, id_field="Variant SKU").fields
    assert {sku: values["Variant Price"] for sku, values in fields.items()} == {"S": 120, "M": 40}


@pytest.mark.parametrize("parent", ["H", "id:11"])
def test_a_parent_takes_the_prices_of_its_variations(write, parent):
    rows = [
        ["ID", "Type", "SKU", "Title", "Regular price", "Images", "Parent"],
        ["11", "variable", "H", "Hat", "", "a.jpg, b.jpg", ""],
        ["12", "variation", "H-1", "Hat - S", "20", "", parent],
        ["13", "variation", "H-2", "Hat - L", "25", "c.jpg", parent],
        ["14", "simple", "", "Bag", "30", "d.jpg", ""],
    ]
    assert {photo: list(cells.values())[3:5] for photo, cells in cells_by_photo(write(rows)).items()} == {
        "a.jpg": ["Hat", ["20", "25"]],
        "b.jpg": ["Hat", ["20", "25"]],
        "c.jpg": ["Hat - L", "25"],
        "d.jpg": ["Bag", "30"],
    }


def test_an_authors_handle_shares_no_title(write):
    rows = [["handle", "title", "image"], ["ann", "A dog", "a.jpg"], ["ann", "A cat", "b.jpg"], ["ann", "", "c.jpg"]]
    assert read_captions(write(rows)).image_ids == ["a.jpg", "b.jpg"]


@pytest.mark.parametrize(("separator", "line_end"), [(",", "\n"), (";", "\r\n"), ("\t", "\n")])
@pytest.mark.parametrize(
    "body",
    [
        "One\ntwo",
        '<p>One</p>\n<p>Two, <img src="z.jpg?v=1">',
        "One, two\nthree; four,\nfive",
        'A 5" "mug"\n\nof clay',
        "Line, line\n" * 8000 + "End",
    ],
    ids=len,
)
@pytest.mark.parametrize("heading", ["Body", "Body\n(HTML)"])
@pytest.mark.parametrize("above", [[], [["Our shop"], []]])
def test_line_breaks_in_the_first_rows_leave_the_header_in_place(write, separator, line_end, body, heading, above):
    rows = [*above, [heading, "Title", "Price", "Src"], [body, "Mug", "9", "a.jpg"], ["Tall", "Lamp", "5", "b.jpg"]]
    assert cells_by_photo(write(rows, separator, line_end)) == {
        "a.jpg": {heading: body, "Title": "Mug", "Price": "9", "Src": "a.jpg"},
        "b.jpg": {heading: "Tall", "Title": "Lamp", "Price": "5", "Src": "b.jpg"},
    }


def splits_of(tmp_path, *tags):
    records = [{"image": f"{number}.jpg", "caption": "A", "tags": value} for number, value in enumerate(tags)]
    (tmp_path / "samples.json").write_text(json.dumps(records))
    return [image.split for image in read_captions(tmp_path / "samples.json", Overrides(split_field="tags")).images]


def test_a_split_may_be_one_of_the_tags(tmp_path, caplog):
    tags = (["train"], ["night", "Validation"], "blurred, test", ["night"], [])
    assert splits_of(tmp_path, *tags) == ["train", "val", "test"]
    assert "in no split (2)" in caplog.text
    with pytest.raises(TernError, match="record 1: the image is tagged as both test and train"):
        splits_of(tmp_path, ["train", "test"])
    with pytest.raises(TernError, match="no tag in tags is train, val or test"):
        splits_of(tmp_path, ["night"], ["day"])
