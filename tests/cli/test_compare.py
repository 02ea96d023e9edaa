import csv
import json
import shutil
import subprocess

import numpy as np
import pytest

from tern.evaluation.latex_text import latex_text
from tests.support import tiny_overrides


def rows_of(tern, *arguments):
    return list(csv.DictReader(tern("compare", *arguments, "--format", "csv").out.splitlines()))


@pytest.fixture
def evaluated(tern, tmp_path):
    """Evaluates a model that finds the first so many of 100 images and puts the others last."""

    def run(name, found, *overrides, word="dog"):
        (data := tmp_path / "c.csv").write_text(
            "image,caption\n" + "".join(f"{n}.jpg,{word} {n}\n" for n in range(100))
        )
        np.save(file := tmp_path / f"{name}.npy", np.diag(np.where(np.arange(100) < found, 1.0, -1.0)))
        arguments = [f"scores={file}", "scores_rows=captions", f"data.path={data}", "relevance=[rouge_l]"]
        tern("evaluate", *arguments, f"out={tmp_path / name}", *overrides)
        return tmp_path / name

    return run


@pytest.mark.slow
def test_a_sweep_is_evaluated_and_becomes_a_row_for_each_model(tern, text_model, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sweep = ["model=tern,teran", "seed=0,1", "trainer.max_epochs=1"]
    tern("train", "--multirun", *tiny_overrides(text_model, store.folder, "runs", *sweep))
    common = ["evaluate", "--multirun", f"data.path={store.folder}", "relevance=[]"]
    tern(*common, "checkpoint=runs/*", "out=results")
    rsums = {
        summary["model"]["path"]: summary["metrics"]["rsum"]
        for summary in (json.loads(file.read_text()) for file in tmp_path.glob("results/*/metrics.json"))
    }
    rows = rows_of(tern, "results")
    assert [(row["model"], row["seeds"]) for row in rows] == [("model=teran", "2"), ("model=tern", "2")]
    for row in rows:
        one, other = (rsums[f"runs/{row['model']},seed={seed}"] for seed in (0, 1))
        assert one != other
        assert (float(row["rsum"]), float(row["rsum std"])) == pytest.approx(
            ((one + other) / 2, abs(one - other) / 2**0.5)
        )
    assert float(rows[1]["rsum low"]) < float(rows[1]["rsum difference"]) < float(rows[1]["rsum high"])

    tern(*common, "checkpoint=runs/model=tern,seed=0,runs/model=tern,seed=0/last.ckpt", "out=listed")
    assert [row["seeds"] for row in rows_of(tern, "listed", "results")] == ["2", "1", "2", "1"]


def test_the_table_has_the_papers_order_the_best_in_bold_and_paired_intervals(evaluated, tern):
    folders = evaluated("a", 50), evaluated("b", 60)
    head, _, first, second, difference = tern("compare", *folders, "--format", "markdown").out.splitlines()[:5]
    assert head.startswith("| model | text → image R@1 | text → image R@5 | text → image R@10 | image → text R@1 |")
    assert first.startswith("| a.npy | 50.0 |")
    assert second.startswith("| b.npy | **60.0** |")
    assert difference.startswith("| *difference* | +10.0 [")
    row = rows_of(tern, *folders)[1]
    spread = 100 * 1.96 * np.sqrt(0.1 * 0.9 / 100)
    assert (float(row["t2i/r1 low"]), float(row["t2i/r1 high"])) == pytest.approx((10 - spread, 10 + spread), abs=1.2)
    assert "+10.0" in tern("compare", *folders).out
    assert "| **40.6** |" in tern("compare", *folders, "--metric", "t2i/meanr", "--format", "markdown").out


@pytest.mark.slow
def test_names_stay_text_and_the_latex_compiles(evaluated, tern, tmp_path):
    arguments = [evaluated("a", 50), evaluated("b", 60), "--name", "=1+1", "--name", r"[\stop{x}] 5% a_b & #1 ^~$|<é>"]
    assert rows_of(tern, *arguments)[0]["model"] == "'=1+1"
    assert r"a\_b \& #1 ^\~\$\|\<é\>" in tern("compare", *arguments, "--format", "markdown").out
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    table = tern("compare", *arguments, "--format", "latex").out
    start = r"\documentclass{article}\setlength{\textwidth}{6.5in}\begin{document}\noindent"
    (tmp_path / "t.tex").write_text(f"{start}\n{table}\\end{{document}}", "utf-8")
    done = subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, capture_output=True, check=False)
    assert b"Output written on t.pdf (1 page" in done.stdout
    assert b"Overfull" not in done.stdout


def test_latex_gets_commands_for_symbols_and_stand_ins_for_what_its_fonts_lack(caplog):
    assert latex_text("λ≥0.5, Δ² e\u0301") == r"$\lambda$$\geq$0.5, $\Delta$$^2$ é"
    assert not caplog.text
    assert latex_text("ą") == r"\ifdefined\Umathchar ą\else a\fi{}"
    assert "pdfLaTeX will show stand-ins" in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_any_character_compiles(tmp_path):
    characters = [chr(code) for code in (*range(0x20, 0x500), *range(0x2010, 0x2300), 0x2605, 0x72AC, 0x1F415)]
    lines = "\n\n".join(latex_text(f"a{character}") for character in characters if character.isprintable())
    (tmp_path / "t.tex").write_text(
        f"\\documentclass{{article}}\\begin{{document}}\n{lines}\n\\end{{document}}", "utf-8"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, capture_output=True, check=False)
    assert b"Output written on t.pdf" in done.stdout, done.stdout[-500:]


@pytest.mark.parametrize(
    ("override", "word", "message"),
    [
        ("folds=2", "dog", "number of folds: 1 against 2"),
        ("gain=linear", "dog", "nDCG gain: exponential against linear"),
        ("rouge_variant=rouge-score", "dog", "rouge_l relevance: paper against rouge-score"),
        ("folds=null", "cat", "differ in their captions"),
    ],
)
def test_other_data_or_protocols_are_refused(override, word, message, evaluated, tern):
    assert message in tern("compare", evaluated("a", 50), evaluated("b", 60, override, word=word), status=1).err


def test_what_is_no_whole_evaluation_is_refused(evaluated, tern, tmp_path):
    folder = evaluated("a", 50)
    assert "COCO's test split" in tern("compare", folder, "--published", status=1).err
    assert "does not exist" in tern("compare", tmp_path / "absent", status=1).err
    head, *rows = (table := folder / "queries.csv").read_bytes().splitlines(keepends=True)
    for changed in (rows[::-1], rows[:-1]):
        table.write_bytes(b"".join([head, *changed]))
        assert "sorted, edited or cut short" in tern("compare", folder, status=1).err
    table.unlink()
    assert "is damaged" in tern("compare", folder, status=1).err


@pytest.mark.slow
def test_a_sweep_over_long_paths_gets_a_folder_for_each(evaluated, tern, tmp_path):
    evaluated("a", 50), evaluated("b", 60)
    (deep := tmp_path / ("x" * 150) / ("y" * 150)).mkdir(parents=True)
    for file in tmp_path.glob("*.npy"):
        shutil.copy(file, deep)
    arguments = [f"scores={deep}/*.npy", "scores_rows=captions", f"data.path={tmp_path / 'c.csv'}", "relevance=[]"]
    assert "add --multirun" in tern("evaluate", *arguments, f"out={tmp_path / 'all'}", status=1).err
    tern("evaluate", "--multirun", *arguments, f"out={tmp_path / 'all'}")
    assert {row["model"]: float(row["t2i/r1"]) for row in rows_of(tern, tmp_path / "all")} == {"a.npy": 50, "b.npy": 60}
