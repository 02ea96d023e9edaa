"""`protocol=contrast` from the command to metrics.json, the report and `tern compare`."""

import csv
import json
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tern as library
from tern.data.scenes import draw_scenes
from tern.export.hub_card import model_card
from tern.models.run import SavedRun
from tests.support import ROOT, WORDS, finish, start

COLOURS = {"red": [1, 0, 0], "green": [0, 1, 0], "blue": [0, 0, 1], "white": [1, 1, 1]}
PHOTOS = 12


@pytest.fixture(autouse=True)
def project(tiny_defaults, tmp_path, monkeypatch):
    """The working directory has photos, plain ones named by their colour too, and the toy rerankers."""
    monkeypatch.chdir(tmp_path)
    draw_scenes(Path("photos"), {"train": 6, "val": 3, "test": 3})
    for name, colour in COLOURS.items():
        Image.new("RGB", (48, 32), tuple(255 * channel for channel in colour)).save(f"photos/{name}.png")
    shutil.copy(ROOT / "tests/rerank/toy_rerankers.py", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("conf/rerank").mkdir(parents=True)
    colour = {"_target_": "toy_rerankers.ColourReranker", "colours": COLOURS, "weight": None}
    Path("conf/rerank/colour.yaml").write_text(json.dumps(colour))
    monkeypatch.setenv("TERN_CONFIG_DIR", str(tmp_path / "conf"))
    yield
    sys.modules.pop("toy_rerankers", None)


@pytest.fixture
def evaluate(tern):
    def run(*settings, checkpoint="siglip2", items="items.csv", out="out", status=0):
        given = [f"checkpoint={checkpoint}", f"data.path={items}", "data.images=photos", f"out={out}"]
        result = tern("evaluate", "protocol=contrast", *given, *settings, status=status)
        return result.err if status else (json.loads(Path(out, "metrics.json").read_text()), result.out)

    return run


def write_items(rows, header=("image", "caption", "negative_caption", "kind")):
    with Path("items.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([header, *rows])


def random_items(count=60):
    """Texts recur, with other photos and on either side."""
    generator = random.Random(0)
    texts = [" ".join(generator.sample(WORDS, 3)) for _ in range(20)]
    return [(f"{number % PHOTOS:04}.jpg", *generator.sample(texts, 2), "aab"[number % 3]) for number in range(count)]


def table(out="out"):
    with Path(out, "queries.csv").open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def column(name, out="out"):
    return np.array([float(row[name]) for row in table(out)])


def test_scores_are_those_of_transformers_and_accuracies_follow_from_them(evaluate, siglip):
    import transformers

    items = random_items()
    write_items(items)
    summary, printed = evaluate()

    model = transformers.AutoModel.from_pretrained(siglip)
    tokenizer = transformers.AutoTokenizer.from_pretrained(siglip)
    processor = transformers.AutoImageProcessor.from_pretrained(siglip)
    expected = []
    for photo, right, wrong, _ in items:
        ids = tokenizer([right, wrong], padding="max_length", max_length=64, return_tensors="pt").input_ids
        output = model(ids, processor(Image.open(f"photos/{photo}"), return_tensors="pt").pixel_values)
        expected.append((output.text_embeds @ output.image_embeds[0]).tolist())
    right_scores, wrong_scores = column("right_score"), column("wrong_score")
    assert np.column_stack([right_scores, wrong_scores]) == pytest.approx(np.array(expected), abs=2e-3)

    is_right = right_scores > wrong_scores
    a, b = (100 * is_right[[item[3] == kind for item in items]].mean() for kind in "ab")
    assert 0 < a < 100
    assert summary["metrics"] == pytest.approx({"contrast/a": a, "contrast/b": b, "contrast/mean": (a + b) / 2})
    assert (summary["kinds"], summary["counts"]["images"]) == ({"a": 40, "b": 20}, PHOTOS)
    assert "12 images, 60 items" in printed
    assert f"{a:.1f}%" in printed
    settings = ["protocol=contrast", "data.images=photos"]
    assert library.evaluate("siglip2", "items.csv", "python", *settings) == summary["metrics"]
    rows = [{"image": Image.open(f"photos/{p}"), "right": r, "wrong": w, "kind": k} for p, r, w, k in items]
    assert library.evaluate("siglip2", rows, "python", "protocol=contrast") == summary["metrics"]


def test_a_tie_is_wrong_and_a_second_right_caption_must_win_too(evaluate):
    rows = [("red.png", "dog", "", "cat", "once"), ("red.png", "cat", "", "dog", "once")]
    rows += [("red.png", "dog", "cat", "cat", "both"), ("red.png", "cat", "dog", "dog", "both")]
    rows += [("red.png", "dog", "", "DOG", "same tokens")]
    write_items(rows, ("image", "caption", "caption2", "negative_caption", "kind"))
    assert list(evaluate()[0]["metrics"].values()) == pytest.approx([50, 0, 0, 50 / 3])
    assert "a tie" in Path("out/report.html").read_text()


def test_each_photo_and_text_is_encoded_once_and_then_read_from_the_cache(evaluate, monkeypatch, tmp_path):
    from tern.backbones.image_cache import CachedRegions
    from tern.backbones.text_cache import CachedStates

    monkeypatch.setenv("TERN_CACHE", str(tmp_path / "cache"))
    encoded = {CachedRegions: 0, CachedStates: 0}
    for cache in encoded:

        def counting(self, rows, compute=cache._compute):
            encoded[type(self)] += len(rows)
            return compute(self, rows)

        monkeypatch.setattr(cache, "_compute", counting)
    shutil.copy("photos/0000.jpg", "photos/copy.jpg")
    items = random_items()
    write_items([*items, ("copy.jpg", *items[0][1:])])
    for _ in range(2):
        evaluate()
        assert list(encoded.values()) == [PHOTOS, len({text for item in items for text in item[1:3]})]
    assert column("cluster")[-1] == column("cluster")[0]


def test_a_reranker_adds_its_bonus_at_a_weight_that_is_never_tuned_and_is_paired_with_the_model(evaluate, tern):
    pairs = [(right, wrong) for right in COLOURS for wrong in COLOURS if right != wrong]
    splits = dict(zip(COLOURS, ["val", "val", "test", "test"], strict=True))
    write_items([(f"{r}.png", r, w, splits[r]) for r, w in pairs], ("image", "right", "wrong", "split"))
    distances = np.array([np.abs(np.subtract(COLOURS[right], COLOURS[wrong])).sum() for right, wrong in pairs])

    reranked = evaluate("rerank=colour")[0]["reranked"]
    assert (reranked["weight"], reranked["weight_is"], len(table())) == (1, "the default", 6)
    plain, _ = evaluate("split=all", out="plain")
    summary, printed = evaluate("rerank=colour", "graph.weight=3", "split=all")
    assert column("reranked_right_score") == pytest.approx(column("right_score", "plain"))
    assert column("reranked_wrong_score") == pytest.approx(column("wrong_score", "plain") - 3 * distances)
    assert summary["metrics"] == plain["metrics"]
    assert summary["reranked"]["metrics"]["contrast/mean"] == 100
    low, high = summary["intervals"]["contrast/mean"]
    assert low < high
    assert summary["reranked"]["gains"]["contrast/mean"] == pytest.approx([100 - high, 100 - low])
    assert f"{100 - high:+.1f} to {100 - low:+.1f}" in printed

    _, row = csv.DictReader(tern("compare", "out", "--format", "csv").out.splitlines())
    assert row["model"].endswith("(reranked by colour, weight 3)")
    compared = [float(row[f"contrast/mean{suffix}"]) for suffix in ("", " low", " high")]
    assert compared == pytest.approx([100, 100 - high, 100 - low])


def test_a_run_is_scored_without_its_training_photos_and_beside_the_model_that_it_started_as(evaluate, tern):
    recipe = ["experiment=siglip2", "data.batch_size=4", "trainer.max_epochs=1", "trainer.accelerator=cpu"]
    tern("train", "data.path=photos/metadata.jsonl", "out=run", *recipe)
    write_items(random_items())
    summary, printed = evaluate(checkpoint="run")
    assert {row["image"] for row in table()} == {"0009.jpg", "0010.jpg", "0011.jpg"}
    assert "Left out 6 photos that the run trained on" in printed
    assert "Skipped 45 items" in printed

    summary, _ = evaluate("split=all", checkpoint="run")
    zero_shot, _ = evaluate(out="zero-shot")
    assert summary["pretrained"]["metrics"] == zero_shot["metrics"]
    _, row = csv.DictReader(tern("compare", "zero-shot", "out", "--format", "csv").out.splitlines())
    assert [float(row[f"contrast/a {end}"]) for end in ("low", "high")] == summary["pretrained"]["gains"]["contrast/a"]
    assert "| mean |" in model_card(SavedRun.open(Path("run")), "user/name", Path("out"))

    evaluate("split=all", checkpoint="[run,siglip2]", out="both")
    mean = (column("right_score") + column("right_score", "zero-shot")) / 2
    assert column("right_score", "both") == pytest.approx(mean, abs=1e-6)


def test_comparisons_are_paired_by_item_and_refuse_other_items(evaluate, tern):
    items = [(*item[:3], {"a": "swap_att", "b": "=x/map"}[item[3]]) for item in random_items()]
    write_items(items)
    summary, _ = evaluate(out="first")
    evaluate(out="second")
    assert tern("compare", "first", "second").out.count("[+0.0, +0.0]") == 3
    latex = tern("compare", "first", "second", "--format", "latex").out
    assert r"model & swap\_att & =x/map & mean \\" in latex
    assert rf"\textbf{{{summary['metrics']['contrast/=x/map']:.1f}}}" in latex

    write_items([(photo, wrong, right, kind) for photo, right, wrong, kind in items])
    evaluate(out="second")
    assert "differ in their captions" in tern("compare", "first", "second", status=1).err
    file = Path("first/queries.csv")
    file.write_bytes(file.read_bytes().replace(b"contrast/swap_att", b"contrast/other", 1))
    assert "was sorted, edited or cut short" in tern("compare", "first", status=1).err


def test_the_report_shows_failures_alone_and_texts_stay_text(evaluate):
    texts = ["<script>dog</script> red", "=cat red"]
    write_items([("red.png", *texts, "<b>"), ("red.png", *texts[::-1], "<b>")])
    evaluate()
    report = Path("out/report.html").read_text()
    (failed,) = (row for row in table() if row["rank"] == "2")
    assert "Failures in &lt;b&gt; <small>1 of 2" in report
    assert report.count("data:image/jpeg") == 1
    assert report.index(f"{float(failed['right_score']):.4f}") < report.index(f"{float(failed['wrong_score']):.4f}")
    assert "<mark>&lt;script&gt;dog&lt;/script&gt;</mark> red" in report
    assert table()[1]["text"] == "'=cat red"


@pytest.mark.parametrize(
    "setting",
    [
        *("embeddings=a.npz", "scores=a.npy", "index=photos", "folds=2", "save_scores=true", "depth=5"),
        *("judgements=a.csv", "queries=a.csv", "ratings=a.csv", "relevance=[spice]", "gain=linear"),
        *("rouge_variant=rouge-score", "rouge_l_file=a.npy", "spice_file=a.npy", "spacy_model=a"),
        *("data.catalogue=a.csv", "data.group_field=kind", "data.weight_field=kind"),
    ],
)
def test_settings_that_would_do_nothing_are_refused_by_name(evaluate, setting):
    write_items(random_items())
    refusal = evaluate(setting, status=1)
    assert setting.partition("=")[0] in refusal
    assert "protocol=contrast" in refusal


@pytest.mark.slow
def test_two_ranks_give_the_results_of_one_with_a_reranker_that_encodes_texts(evaluate, siglip, spacy_model):
    write_items(random_items())
    settings = ["rerank=phrases", "trainer.accelerator=cpu"]
    given = [f"checkpoint={siglip}", f"data.path={Path('items.csv').resolve()}", f"out={Path('two').resolve()}"]
    finish(start("-m", "tern", "evaluate", "protocol=contrast", *given, *settings, "trainer.devices=2"))
    summary, _ = evaluate(*settings, checkpoint=siglip, items=Path("items.csv").resolve())
    assert json.loads(Path("two/metrics.json").read_text()) == summary


def test_a_few_photos_get_a_note_on_their_intervals(evaluate):
    write_items(random_items(1))
    assert "resample only 1 photo" in evaluate()[1]
    write_items(random_items())
    assert "resample only" not in evaluate()[1]


def test_wrong_captions_under_another_protocol_get_a_hint(tern):
    write_items(random_items(PHOTOS))
    settings = ["checkpoint=siglip2", "data.path=items.csv", "data.images=photos", "relevance=[]", "out=out"]
    assert "wrong captions in 'negative_caption'" in tern("evaluate", *settings).err
    assert "wrong captions" not in tern("evaluate", *settings, "protocol=contrast").err
