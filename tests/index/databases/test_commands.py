"""`tern search` and `tern evaluate` over a collection, and what they print of its URL."""

import json
from pathlib import Path

import pytest

import tern as library
from tern.index.location import locate_index
from tern.io.urls import printable_url


def all_text(folder):
    """The names and contents of all files."""
    return " ".join(f"{file} {file.read_bytes() if file.is_file() else ''}" for file in folder.rglob("*"))


def test_search_prints_what_a_local_index_does(catalogue, database, tern):
    library.upload(catalogue.indexes["tern"], database.url, "shop")
    search = "a red ball", "--where", "price<50", "-k", 3
    printed = tern("search", database.url, *search, "--collection", "shop", "--model", catalogue.runs["tern"])
    assert printed.out == tern("search", catalogue.indexes["tern"], *search).out
    refusal = tern("search", database.url, "dog", "--collection", "absent", status=1).err
    assert "absent" in refusal and "s3cret" not in printed.err + refusal


def test_evaluate_gives_a_local_indexs_metrics_and_records_no_password(catalogue, database, tern, tmp_path):
    library.upload(catalogue.indexes["tern"], database.url, "shop")
    tern("evaluate", f"index={catalogue.indexes['tern']}", "relevance=[rouge_l]", f"out={tmp_path / 'local'}")
    collection = "collection=shop", f"data.path={catalogue.photos}", "relevance=[rouge_l]"
    respelt = database.url + ("/" if database.url.startswith("http") else "?sslmode=disable")
    sweep = "--multirun", f"index={database.url},{respelt}", f"hydra.sweep.dir={tmp_path / 'hydra'}"
    printed = tern("evaluate", *collection, *sweep, f"checkpoint={catalogue.runs['tern']}", f"out={tmp_path / 'db'}")

    expected = json.loads((tmp_path / "local/metrics.json").read_text())
    summaries = [json.loads(file.read_text()) for file in sorted((tmp_path / "db").glob("*/metrics.json"))]
    assert [summary["metrics"] for summary in summaries] == [pytest.approx(expected["metrics"])] * 2
    assert summaries[0]["model"] == expected["model"] | {"path": f"{printable_url(database.url)}#shop"}
    assert "s3cret" not in all_text(tmp_path) + printed.out + printed.err
    assert (tmp_path / "hydra/multirun.yaml").exists()
    tern("compare", tmp_path / "local", tmp_path / "db")


URL = "postgresql://ann:s3cret,${x}@/shop"  # each command refuses it before it connects


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["search", URL, "dog"], "Give --collection"),
        (["serve", URL], "Give --collection"),
        (["search", URL.replace("//", "/"), "dog", "--collection", "shop"], "both slashes"),
        (["search", URL.replace("postgresql", "mysql"), "dog", "--collection", "shop"], "is no database's URL"),
        (["search", "folder", "dog", "--collection", "shop"], "--collection goes with a database's URL"),
        (["search", "folder", "dog", "--model", "run"], "Leave out --model"),
        (["duplicates", URL, "--collection", "shop"], "cannot list duplicates"),
        (["index", URL, "--out", "index"], "cannot be the source of an index"),
        (["index", ".", "--out", URL], "tern export"),
        (["evaluate", f"index={URL}", "data.path=.", "out=out"], "Give collection"),
        (["evaluate", f"index='{URL}'", "data.path=.", "out=out"], "Give collection"),
        (["evaluate", f"index={URL}", "collection=shop", "out=out"], "holds no captions"),
        (["evaluate", f"index=[{URL}]", "out=out"], "index"),
        (["evaluate", f"checkpoint={URL}", "data.path=.", "out=out"], "postgresql:"),
        (["export", URL, "--out", "vectors.parquet"], "postgresql:"),
        (["evaluate", URL], "postgresql:"),
        (["export", ".", "--to", URL], "--to must be one of"),
        (["export", ".", "--to", "postgres:///shop?password=s3cret"], "--to must be one of"),
        (["export", ".", "--out", URL], "--url"),
        (["index", URL.replace("postgresql", "postgresql+psycopg"), "--out", "index"], "does not exist"),
    ],
)
def test_a_misplaced_url_is_refused_without_its_password(tern, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    refusal = tern(*arguments, status=1).err
    assert message in refusal and "s3cret" not in refusal + all_text(tmp_path)


@pytest.mark.parametrize("arguments", [[URL], ["export", ".", "--to", "postgres", URL], ["serve", "shop", URL]])
def test_a_usage_error_shows_no_password(tern, arguments):
    refusal = tern(*arguments, status=2).err
    assert "Usage:" in refusal and "postgresql://..." in refusal and "s3cret" not in refusal


def test_python_never_shows_a_password():
    address = locate_index(URL, "shop")
    assert str(address) == "postgresql:///shop#shop" and "s3cret" not in repr(address)
    with pytest.raises(library.TernError, match=r"^Give the database's URL as a str[^@]*$"):
        library.Index.open(Path(URL), collection="shop")
