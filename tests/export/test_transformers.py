"""Fine-tuned runs as plain models, loaded by transformers and sentence-transformers as their own docs show."""

import io
import json
import shutil
import string
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModel, AutoProcessor, AutoTokenizer

import tern as library
from tern import export_transformers
from tern.data.scenes import draw_scenes
from tern.errors import TernError
from tern.export import transformers as exporter
from tests.backbones.mock_hub import command
from tests.support import ROOT, WORDS, save_dual_encoder

TEXTS = ["A Red DOG on a Boat.", "cat", "a horse, <eos> <|endoftext|> </s> and a bird", "ΟΔΟ É 漢", "a blue car " * 30]
TRAINING = ["experiment=finetune", "model.unfrozen_layers=2", "data.batch_size=10", "data.similar_images=null"]
TRAINING += ["optim.lr=0.03", "optim.pretrained_lr_scale=1", "optim.warmup_steps=0", "validation.shares=null"]
TRAINING += ["trainer.max_steps=2", "trainer.precision=32-true", "data.workers=0"]
slow = pytest.mark.slow


def gemma_tokenizer(_):
    """As SigLIP 2's is published: it keeps capitals, and has no length."""
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *string.ascii_letters, *"οδσς<>,.", "▁a"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    return transformers.GemmaTokenizer(vocabulary, [("▁", "a")], add_bos_token=False, add_eos_token=True)


def clip_tokenizer(_):
    letters = sorted(ByteLevel.alphabet())
    pieces = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    return transformers.CLIPTokenizer({piece: number for number, piece in enumerate(pieces)}, [])


def sentencepiece_tokenizer(folder):
    """SigLIP 1's, which has no tokenizer.json."""
    import sentencepiece

    model = io.BytesIO()
    options = {"vocab_size": 30, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(WORDS), model_writer=model, **options)
    (folder / "spiece.model").write_bytes(model.getvalue())
    return transformers.SiglipTokenizer(str(folder / "spiece.model"))


MODELS = {
    "siglip2": ("siglip", gemma_tokenizer),
    "clip": ("clip", clip_tokenizer),
    "naflex": ("siglip2", gemma_tokenizer),
    "siglip1": ("siglip", sentencepiece_tokenizer),
}


def save_pretrained_model(folder, kind):
    """A tiny model with the kind of tokenizer that the real one has."""
    family, make_tokenizer = MODELS[kind]
    save_dual_encoder(folder, family, layers=3)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    tokenizer = make_tokenizer(folder)
    tokenizer.save_pretrained(folder)
    model = AutoModel.from_pretrained(folder)
    model.config.text_config.update({"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id})
    torch.manual_seed(0)
    AutoModel.from_config(model.config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Trains a run, and returns its last checkpoint. The pretrained model and the store lie beside the run."""

    @cache
    def prepared(kind):
        folder = tmp_path_factory.mktemp(kind)
        draw_scenes(folder / "scenes", {"train": 4, "val": 2, "test": 2})
        model = save_pretrained_model(folder / "pretrained", kind)
        command("prepare", folder / "scenes", "--extractor", model, "--out", folder / "store")
        return folder

    @cache
    def train(kind="siglip2", lora_rank=2):
        run = prepared(kind) / f"run-{lora_rank}"
        library.train(prepared(kind) / "store", run, *TRAINING, f"model.lora_rank={lora_rank}")
        return run / "last.ckpt"

    return train


@pytest.fixture(scope="module")
def photos():
    """Wide, tall, tiny and grey ones."""
    random = np.random.default_rng(0)
    shapes = [(60, 150, 3), (130, 70, 3), (9, 11, 3), (80, 80)]
    return [Image.fromarray(random.integers(0, 256, shape, dtype=np.uint8)) for shape in shapes]


@slow
def test_a_run_with_a_frozen_image_backbone_exports_the_pretrained_one(trained, photos, tmp_path):
    folder = trained().parents[1]
    frozen = ["model.unfrozen_image_layers=0", "model.unfrozen_projections=false"]
    library.train(folder / "store", tmp_path / "run", *TRAINING, *frozen)
    export_transformers(tmp_path / "run/last.ckpt", tmp_path / "plain")
    texts, images = vectors_of(tmp_path / "plain", photos)
    pretrained_texts, pretrained_images = vectors_of(folder / "pretrained", photos)
    assert_close(images, pretrained_images)
    assert_close(texts, vectors_of(tmp_path / "run/last.ckpt", photos)[0])
    assert (texts - pretrained_texts).abs().max() > 0.01


@slow
def test_the_export_says_so_if_a_run_kept_its_starting_weights(tern, trained, tmp_path):
    store = trained().parents[1] / "store"
    library.train(store, tmp_path / "run", *TRAINING, "trainer.steps=2", "optim.lr=0")
    warning = "no step beat them on validation"
    assert warning in tern("export", "--model", tmp_path / "run", "--transformers", tmp_path / "best").err
    assert warning not in tern("export", "--model", tmp_path / "run/last.ckpt", "--transformers", tmp_path / "last").err


def vectors_of(model, photos):
    retriever = library.load(model, "cpu")
    return retriever.encode_texts(TEXTS).vectors, retriever.encode_images(photos).vectors


def assert_close(found, expected):
    torch.testing.assert_close(torch.as_tensor(found), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "lora_rank"),
    [
        ("siglip2", 2),
        pytest.param("clip", "null", marks=slow),
        pytest.param("siglip2", "null", marks=slow),
        pytest.param("clip", 2, marks=slow),
        pytest.param("naflex", 2, marks=slow),
        pytest.param("naflex", "null", marks=slow),
        pytest.param("siglip1", 2, marks=slow),
    ],
)
def test_transformers_and_sentence_transformers_give_the_runs_vectors(kind, lora_rank, trained, photos, tmp_path):
    from sentence_transformers import SentenceTransformer

    run, folder = trained(kind, lora_rank), tmp_path / "plain"
    texts, images = vectors_of(run, photos)
    for tuned, pretrained in zip((texts, images), vectors_of(run.parents[1] / "pretrained", photos), strict=True):
        assert (tuned - pretrained).abs().max() > 0.01
    export_transformers(run, folder)

    model, report = AutoModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    model.requires_grad_(False)
    is_clip = "clip" in kind
    processor, padding = AutoProcessor.from_pretrained(folder), True if is_clip else "max_length"
    for options in ({}, {"padding": padding}):
        outputs = model(**processor(text=TEXTS, images=photos, return_tensors="pt", **options))
        assert_close(outputs.text_embeds, texts)
        assert_close(outputs.image_embeds, images)
    ids = AutoTokenizer.from_pretrained(folder)(TEXTS[:-1], padding=padding, return_tensors="pt")
    assert_close(F.normalize(model.get_text_features(**ids).pooler_output), texts[:-1])

    classify = transformers.pipeline("zero-shot-image-classification", str(folder), device="cpu")
    scores = {row["label"]: row["score"] for row in classify(photos[0], TEXTS[:-1], hypothesis_template="{}")}
    logits = model.logit_scale.exp() * texts[:-1] @ images[0]
    expected = logits.softmax(0) if is_clip else (logits + model.logit_bias).sigmoid()
    assert_close([scores[text] for text in TEXTS[:-1]], expected)

    encoder = SentenceTransformer(str(folder), device="cpu")
    for batch_size in (1, 32):
        assert_close(encoder.encode(TEXTS, batch_size=batch_size), texts)
        assert_close(encoder.encode(photos, batch_size=batch_size), images)

    in_tern = vectors_of(folder, photos)
    assert_close(in_tern[0], texts)
    torch.testing.assert_close(in_tern[1], images, atol=5e-4, rtol=0)  # tern rounds a frozen extractor's output to fp16
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1
    assert not [file for file in folder.iterdir() if str(run.parents[2]).encode() in file.read_bytes()]


@slow
def test_tern_prepares_and_trains_with_the_folder(tern, trained, tmp_path):
    run, folder = trained(), tmp_path / "plain"
    scenes = run.parents[1] / "scenes"
    assert "within" in tern("export", "--model", run, "--transformers", folder).err
    tern("prepare", scenes, "--extractor", folder, "--out", tmp_path / "store")
    still = [*TRAINING, "optim.lr=0", f"out={tmp_path / 'next'}"]
    tern("train", f"data.path={scenes}", f"model.pretrained={folder}", *still)

    def scores(model):
        options = [f"data.path={tmp_path / 'store'}", f"out={tmp_path / 'results'}", "relevance=[]", "save_scores=true"]
        tern("evaluate", f"checkpoint={model}", "split=all", *options)
        return np.load(tmp_path / "results/scores.npy")

    expected = scores(run)
    for model in (folder, tmp_path / "next"):
        np.testing.assert_allclose(scores(model), expected, atol=2e-3)  # a store's vectors are in fp16
    with pytest.raises(TernError, match=r"was fine-tuned from, and still needs"):
        export_transformers(tmp_path / "next", folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vector_heads": True}, r"heads on the single vectors \(avoid with model.vector_heads=false\)"),
        ({"hubness": 0.5, "rotate": True}, r"model.hubness=0\); rotation .*\+model.rotate=false"),
        ({"pooling": "fused"}, r"words and regions \(avoid with model=tern\)"),
        ({"text_tower": {"_target_": "absent.Tower"}}, r"custom text tower \(avoid with no model.text_tower\)"),
    ],
)
def test_a_run_with_more_than_the_models_own_weights_is_refused(changes, message, trained, tmp_path):
    run = shutil.copytree(trained().parent, tmp_path / "run")
    manifest = json.loads((run / "run.json").read_text())
    manifest["model"] |= changes
    (run / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(TernError, match=message):
        export_transformers(run, tmp_path / "plain")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@slow
def test_the_setting_that_a_refusal_names_gives_a_plain_model_with_trained_prefixes(trained, tmp_path):
    store = trained().parents[1] / "store"
    library.train(store, tmp_path / "run", *TRAINING, "loss.dimensions=[4]", "+model.rotate=false")
    export_transformers(tmp_path / "run/last.ckpt", tmp_path / "plain")
    assert (tmp_path / "plain/model.safetensors").exists()


def test_other_mistakes_get_one_clear_error(tern, trained, tmp_path):
    fixtures, out = ROOT / "tests/fixtures/v2", tmp_path / "plain"
    for arguments, message in [
        ([fixtures / "teran"], "over regions. Train with experiment=finetune"),
        ([fixtures / "tuned"], "model.vector_heads=false"),
        ([fixtures / "siglip"], "is a pretrained model already"),
        ([trained(), "--dimensions", "4"], "takes no --dimensions"),
        ([trained(), "--onnx", out], "takes no --transformers"),
        ([], "Name the run once"),
    ]:
        assert message in tern("export", *arguments, "--transformers", out, status=1).err
    assert not out.exists()
    out.mkdir()
    (out / "config.json").write_text("Mine.")
    with pytest.raises(TernError, match="is not a tern export"):
        export_transformers(trained(), out)


@slow
def test_an_earlier_export_is_replaced_only_by_a_whole_and_faithful_one(trained, full_disk, tmp_path, monkeypatch):
    def contents():
        return {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    export_transformers(trained(), tmp_path / "plain")
    before, other = contents(), trained("siglip1")
    with full_disk(after=20_000), pytest.raises(OSError, match="Cannot write the model"):
        export_transformers(trained(), tmp_path / "plain")
    with monkeypatch.context() as patch:
        patch.setattr(exporter, "_merged_model", lambda pretrained, *_: AutoModel.from_pretrained(pretrained))
        with pytest.raises(TernError, match="would differ by"):
            export_transformers(trained(), tmp_path / "plain")
    assert contents() == before
    export_transformers(other, tmp_path / "plain")
    assert not (tmp_path / "plain/tokenizer.json").exists()
    export_transformers(trained(), tmp_path / "plain")
    assert contents() == before
