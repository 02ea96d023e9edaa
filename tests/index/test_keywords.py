"""Text fields: what keywords match, how they blend with photos, and how they follow an index's changes."""

import csv
import json
import math
import random
import shutil
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tern as library
from tern.data.scenes import draw_scenes
from tern.index import blending
from tern.index.keywords import bitmaps, inverted_index
from tern.index.queries import Query, SearchOptions
from tern.index.search import Searcher

# title, brand, notes, price
PRODUCTS = [
    ("Sony WH-1000XM4 headphones", "Sony", "", 300),
    ("Sony WH-1000XM5 headphones", "SONY", "", 350),
    ("Hermès silk scarf", "Hermès", "supplier Zanzibar", 400),
    ("Nike blue running shoes", "Nike", "", 80),
    ("Nike blue running shoes for kids", "nike", "", 40),
    ("Blue striped shirt", "Straße", "goes with a scarf", 30),
    ("Blue T-shirt", "Bjørn", "", 15),
    ("Mayhem sunglasses 9002-201", "Mayhem", "", 25),
    ("Mayhem sunglasses 9002-202", "Mayhem", "", 25),
    ("红色连衣裙", "", "", 60),
    ("Красное платье", "", "", 60),
    ("", "", "", 5),
]


def write_table(file, products):
    rows = [(f"{number:04}.jpg", *product) for number, product in enumerate(products)]
    with file.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([("image", "title", "brand", "notes", "price"), *rows])
    return file


def numbers(hits):
    return [int(hit.id[:4]) for hit in hits]


def scores(hits):
    return {hit.id: hit.score for hit in hits}


def by_words(index, text, **options):
    return numbers(index.search(text, 99, match="words", **options))


@pytest.fixture(scope="module")
def built(siglip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keywords") / "shop"
    draw_scenes(folder, {"test": len(PRODUCTS)})
    table = write_table(folder / "shop.csv", PRODUCTS)
    library.Index.build(table, folder / "index", model=siglip, text_fields=["title", "notes"])
    return folder


@pytest.fixture(scope="module")
def index(built):
    return library.Index.open(built / "index")


@pytest.fixture
def folder(built, tmp_path):
    """A copy to change."""
    return Path(shutil.copytree(built, tmp_path / "shop"))


@pytest.mark.parametrize(
    ("text", "first"),
    [
        *[(text, 0) for text in ("WH-1000XM4", "wh1000xm4", "WH 1000 XM4", "1000xm4", "sony xm4")],
        *[(text, 1) for text in ("WH-1000XM5", "(wh1000xm5)")],
        *[(text, 8) for text in ("9002-202", "9002202", "9002 202")],
        *[(text, 2) for text in ("hermes", "HERMÈS", unicodedata.normalize("NFD", "Hermès"), "Hermès™")],
        *[(text, 2) for text in ("hermse", "herms", "hermmes", "hernes")],  # each kind of typo
        *[(text, 5) for text in ("shirts", "shrits", "stripes")],
        *[(text, 6) for text in ("tshirt", "t-shirts", "T shirt", "T-shrit")],
        ("slk", 2),
        ("kid's runnign shoe", 4),
        ("连衣裙", 9),
        ("ПЛАТЬЕ", 10),
        ("плаьте", 10),
    ],
)
def test_model_numbers_accents_case_and_one_typo_match(index, text, first):
    best, *others = index.search(text, match="words")
    assert numbers([best]) == [first]
    assert all(hit.score < best.score for hit in others)


@pytest.mark.parametrize("text", ["hremse", "9003", "fox", "!!!", "zzzz"])
def test_two_typos_other_numbers_and_short_words_do_not_match(index, text):
    assert by_words(index, text) == []
    assert scores(index.search(text)) == pytest.approx(scores(index.search(text, match="photos")))


def test_a_querys_text_is_never_syntax(index):
    for text in ('"scarf', "-scarf", "scarf*", "NOT scarf", "title: scarf", "(scarf", "scarf\\", "~scarf", "scarf\0"):
        assert by_words(index, text) == [2, 5], text
    assert by_words(index, " ".join(["scarf", *(f"word{number}" for number in range(500)), "x" * 100_000]))[0] == 2


def test_the_keyword_score_is_the_share_of_the_querys_idf(index):
    blue, nike = (math.log(1 + (12 - rows + 0.5) / (rows + 0.5)) for rows in (4, 2))
    expected = {"0003.jpg": 1, "0004.jpg": 1, "0005.jpg": blue / (blue + nike), "0006.jpg": blue / (blue + nike)}
    assert scores(index.search("blue for nike", match="words")) == pytest.approx(expected, abs=0.01)
    with_unknown_word = {name: score * 2 / 3 for name, score in expected.items()}
    assert scores(index.search("blue nike zzzz", match="words")) == pytest.approx(with_unknown_word, abs=0.01)
    assert scores(index.search("scarf", match="words")) == pytest.approx({"0002.jpg": 1, "0005.jpg": 0.8}, abs=0.01)
    whole = scores(index.search("nike BLUE  running shoes", 2, match="words"))
    assert whole == pytest.approx({"0003.jpg": 2, "0004.jpg": 1})


def test_an_exact_title_comes_first(index):
    for number, (title, *_) in enumerate(PRODUCTS[:-1]):
        assert numbers(index.search(title, 1)) == [number]


def test_hits_say_which_matched(index, built):
    photos = scores(index.search("blue", 99, match="photos"))
    threshold = np.mean(list(photos.values())) + np.std(list(photos.values()))
    for hit in index.search("blue", 99):
        with_word = "both" if photos[hit.id] >= threshold else "words"
        assert hit.matched == (with_word if "blue" in hit.fields.get("title", "").lower() else "photos")
    assert index.search("silk", 1, like="0003.jpg")[0].matched in ("words", "both")
    assert index.search("blue", 1, match="words")[0].matched == "words"
    assert index.search(built / "0001.jpg", 1)[0].matched is None


def test_the_command_prints_ids_and_titles(built, tern):
    line, _ = tern("search", built / "index", "scarf", "--match", "words").out.splitlines()
    assert line == "   1.000  0002.jpg  Hermès silk scarf"
    (hit,) = json.loads(tern("search", built / "index", "silk", "--match", "words", "--json").out)
    assert (hit["id"], hit["matched"]) == ("0002.jpg", "words")


def test_words_alone_need_a_text_alone_and_a_text_field(index, shop):
    for options in ({"like": "0001.jpg"}, {"without": "red"}):
        with pytest.raises(library.TernError, match="one text alone"):
            index.search("blue", match="words", **options)
    with pytest.raises(library.TernError, match="photos, words or both"):
        index.search("blue", match="titles")
    with pytest.raises(library.TernError, match="no text field"):
        shop.search("blue", match="words")


def test_a_search_of_some_text_fields_is_that_of_an_index_with_only_those(built, folder):
    for allowed in (["title"], ["notes"], []):
        only = library.Index.build(folder / "shop.csv", folder / "index", text_fields=allowed)
        queries = [Query(text=text) for text in ("zanzibar", "zanzibra silk", "blue scarf", "supplier Zanzibar")]
        options = SearchOptions(text_fields=[*allowed, "brand"])
        for query, hits in zip(queries, Searcher(built / "index").search(queries, options), strict=True):
            expected = only.search(query.text)
            assert [(hit.id, hit.matched) for hit in hits] == [(hit.id, hit.matched) for hit in expected]
            assert scores(hits) == pytest.approx(scores(expected), abs=1e-4)


def test_text_fields_come_and_go_without_encoding(folder, tern, encoded):
    update = ["index", folder / "shop.csv", "--out", folder / "index"]
    assert "Keywords search brand, price." in tern(*update, "--text-field", "Brand", "--text-field", "price").out
    tern(*update)
    index = library.Index.open(folder / "index")
    assert [by_words(index, text) for text in ("bjorn", "strasse", "350", "scarf")] == [[6], [5], [1], []]
    tern(*update, "--no-text-fields")
    assert library.Index.open(folder / "index").text_fields == []
    assert not list(folder.rglob("keywords.*"))
    assert by_words(index, "sony") == [0, 1]  # an open index answers as it did
    assert encoded == []


def test_the_captions_and_the_ids_can_be_text_fields_too(folder, siglip):
    table = folder / "captions.csv"
    table.write_text("image,image_id,caption\n0000.jpg,0000-AB,a red boat\n0001.jpg,0001-CD,a green tree\n")
    library.Index.build(table, folder / "new", model=siglip, text_fields=["caption", "image_id"])
    table.write_text(table.read_text().replace("boat", "kite"))
    index = library.Index.build(table, folder / "new")
    assert [by_words(index, text) for text in ("kite", "0001cd")] == [[0], [1]]
    assert len(index.search(folder / "0000.jpg", captions=True)) == 2


def test_an_unknown_text_field_is_refused_before_encoding(folder, siglip, encoded):
    with pytest.raises(library.TernError, match=r"no field 'name' to search by keywords.*title"):
        library.Index.build(folder / "shop.csv", folder / "new", model=siglip, text_fields=["name"])
    assert encoded == []
    assert not (folder / "new").exists()


def test_keywords_follow_every_change(folder):
    index = library.Index.open(folder / "index")
    index.add([folder / "0000.jpg"], ids=["0099"], fields=[{"title": ["Wool hat", "Mütze"]}])
    assert by_words(index, "mutze") == by_words(index, "wool") == [99]
    index.delete(["0002.jpg"])
    assert by_words(index, "scarf") == [5]
    index.update(["0003.jpg"], fields=[{"title": "Puma trainers"}])
    write_table(folder / "shop.csv", [("Bose speaker", "", "", 1), *PRODUCTS[1:]])
    index = library.Index.build(folder / "shop.csv", folder / "index")
    assert [by_words(index, text) for text in ("bose", "sony", "hat", "puma", "nike")] == [[0], [1], [99], [3], [4]]


def test_a_search_writes_nothing_into_the_index(folder):
    before = sorted((folder / "index").rglob("*"))
    assert by_words(library.Index.open(folder / "index"), "silk") == [2]
    assert sorted((folder / "index").rglob("*")) == before


def test_damaged_keywords_are_named(folder):
    (file,) = folder.rglob("keywords.zip")
    content = file.read_bytes()
    file.write_bytes(content[:100] + bytes(100) + content[200:])
    with pytest.raises(library.TernError, match=r"keywords\.zip is damaged"):
        library.Index.open(folder / "index").search("silk")
    file.write_bytes(content[:100])
    with pytest.raises(library.TernError, match="cut short"):
        library.Index.open(folder / "index")


def test_a_full_disk_is_an_os_error(full_disk, tmp_path):
    with full_disk(2000), pytest.raises(OSError, match=r"Cannot write the keywords"):
        inverted_index.write_keywords(tmp_path, ["title"], ({"title": f"item {number}"} for number in range(3000)))


def test_threads_share_an_index_from_its_first_search(built, index):
    fresh = library.Index.open(built / "index")
    texts = [f"{word} unseen{number}" for number in range(10) for word in ("hermse", "blue", "wh1000xm4")]
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda text: by_words(fresh, text), texts))
    assert found == [by_words(index, text) for text in texts]


def test_filters_ignore_letter_case_and_groups_do_not(index):
    def kept(where):
        return sorted(numbers(index.search("boat", 99, where=where)))

    assert kept("brand=nike") == kept({"brand": "NIKE"}) == [3, 4]
    assert kept("brand=sony|STRASSE") == [0, 1, 5]
    assert kept({"brand": unicodedata.normalize("NFD", "HERMÈS")}) == [2]
    assert kept("brand=hermes") == kept("brand=nik") == []
    assert kept(["brand!=Nike", "price>=40"]) == [0, 1, 2, 9, 10]
    assert by_words(index, "nike", group_by="brand") == [3, 4]


@pytest.mark.parametrize("size", [1, 63, 64, 200])
def test_sums_of_bitmaps_equal_sums_of_numbers(size):
    generator = np.random.default_rng(size)
    terms, expected = [], np.zeros(size, int)
    for value in generator.integers(1, 43, 6).tolist():
        mask, start = generator.random(size) < 0.3, int(generator.integers(size))
        bitmap = bitmaps.empty_bitmap(size)
        bitmaps.add_rows(bitmap, np.flatnonzero(mask[:start]))
        bitmaps.add_packed(bitmap, np.packbits(mask[start:]), start)
        terms.append((value, bitmap))
        expected += value * mask
    sums = bitmaps.BitSlicedSums(terms)
    assert sums.at(np.arange(size)).tolist() == expected.tolist()
    among = generator.random(size) < 0.7
    ranking = [row for row in np.argsort(-expected, kind="stable").tolist() if expected[row] and among[row]]
    for count in range(1, size + 2):
        assert sums.top_rows(count, bitmaps.bitmap_of(among)).tolist() == ranking[:count]


@pytest.fixture(scope="module")
def random_shop(siglip, tmp_path_factory):
    """300 random titles, in several segments and with deleted rows. Its commonest words have bitmaps."""
    folder = tmp_path_factory.mktemp("random") / "shop"
    draw_scenes(folder, {"test": 300})
    generator = random.Random(0)
    words = ["red", "blue", "green", "boat", "tree", "house", "star", "small", "large", "old"]

    def title():
        return " ".join(generator.choices(words, range(1, 11), k=generator.randint(1, 4)))

    products = [(title(), f"brand {generator.randrange(25)}", "", generator.randrange(100)) for _ in range(300)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inverted_index, "_MIN_ROWS_FOR_BITMAP", 60)
        table = write_table(folder / "shop.csv", products)
        index = library.Index.build(table, folder / "index", model=siglip, text_fields=["title"])
    replaced = [f"{number:04}.jpg" for number in generator.sample(range(300), 30)]
    fields = [{"title": title(), "brand": "brand 0", "price": 7} for _ in range(20)]
    index.add([folder / name for name in replaced[:20]], ids=replaced[:20], fields=fields)
    index.delete(replaced[20:])
    return index, [title() for _ in range(8)]


def test_keyword_scores_equal_a_loop_over_all_titles(random_shop):
    index, texts = random_shop
    titles = {hit.id: hit.fields["title"] for hit in index.search("boat", 999, match="photos")}
    for text in texts:
        rows = {word: sum(word in title.split() for title in titles.values()) for word in text.split()}
        idf = {word: math.log(1 + (len(titles) - count + 0.5) / (count + 0.5)) for word, count in rows.items()}
        expected = {
            name: sum(idf.get(word, 0) for word in set(title.split())) / sum(idf.values()) + (title == text)
            for name, title in titles.items()
        }
        expected = {name: score for name, score in expected.items() if score}
        everything = index.search(text, 999, match="words")
        assert scores(everything) == pytest.approx(expected, abs=0.02)
        assert index.search(text, 7, offset=5, match="words") == everything[5:12]


def test_a_blend_equals_scoring_every_image(random_shop, monkeypatch):
    index, texts = random_shop
    monkeypatch.setattr(blending, "WORDS_WEIGHT", 2.0)  # so that the best are often first in neither source
    for text in texts:
        photos = index.search(text, 999, match="photos")
        words = scores(index.search(text, 999, match="words"))
        everything = index.search(text, 999)
        bonuses = {hit.id: scores(everything)[hit.id] - hit.score for hit in photos}
        std = np.std([hit.score for hit in photos])
        expected = {name: 2.0 * std * words.get(name, 0) ** blending.WORDS_EXPONENT for name in bonuses}
        assert bonuses == pytest.approx(expected, rel=0.1, abs=1e-6)  # the index takes `std` from a sample

        assert numbers(index.search(text, 10, offset=30)) == numbers(everything[30:40])
        cheap = [hit for hit in everything if hit.fields["price"] < 50]
        assert numbers(index.search(text, 20, where="price<50")) == numbers(cheap[:20])
        firsts = {}
        for hit in everything:
            firsts.setdefault(hit.fields["brand"], hit)
        assert numbers(index.search(text, 10, group_by="brand")) == numbers(list(firsts.values())[:10])


def test_pages_of_a_large_index_do_not_overlap(random_shop, monkeypatch):
    index, texts = random_shop
    monkeypatch.setattr(blending, "_MAX_IMAGES_FOR_EXACT_BLEND", 0)
    for text in texts[:3]:
        pages = [index.search(text, 25, offset=offset) for offset in range(0, 300, 25)]
        assert len({hit.id for page in pages for hit in page}) == sum(map(len, pages)) == len(index)
        assert all(page == sorted(page, key=lambda hit: -hit.score) for page in pages)


def test_late_interaction_rescores_what_keywords_find(trained):
    scenes, _, run, out = trained()
    table = write_table(scenes / "shop.csv", PRODUCTS)
    index = library.Index.build(table, out, model=run, text_fields=["title"])
    photos = scores(index.search("silk", 99, match="photos"))
    bonus = blending.WORDS_WEIGHT * np.std(list(photos.values()))
    assert scores(index.search("silk", 99)) == pytest.approx(
        photos | {"0002.jpg": photos["0002.jpg"] + bonus}, abs=1e-4
    )
