"""A text query does without transformers once a model's facts are kept, and gives what transformers would."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tern.backbones.clip_text import ClipText
from tern.backbones.kept_tokenizer import KeptTokenizer, open_tokenizer
from tern.backbones.token_pipeline import TokenPipeline, take_apart
from tern.backbones.tokenizer import Tokenizer
from tern.data.scenes import draw_scenes
from tern.errors import TernError
from tern.runtime.kept import kept
from tests.support import WORDS, finish, save_dual_encoder, start

PIECES = [*WORDS, *"abcdeo", " ", "  ", "\n", "<eos>", "<b>", "é", "漢", "🐕", "Σ", "\0"]


def test_a_search_imports_only_what_a_text_needs(siglip, tern, tmp_path):
    draw_scenes(tmp_path / "scenes", {"test": 3})
    tern("index", tmp_path / "scenes", "--model", siglip, "--out", tmp_path / "index")
    search = ["search", tmp_path / "index", "a red dog", "--json"]
    hits, imports = finish(start("-X", "importtime", "-m", "tern", *search))
    assert hits == tern(*search).out
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "tokenizers" in imported
    assert not imported & {"transformers", "torch._dynamo", "torchvision", "scipy.special", "numba", "pyarrow", "spacy"}


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_weights_keep_transformers_names_and_order(family, tmp_path):
    """Checkpoints know a weight's optimiser state by its place."""
    own = ClipText(str(save_dual_encoder(tmp_path, family))).model
    theirs = transformers.AutoModel.from_pretrained(tmp_path).text_model
    assert [name for name, _ in own.named_parameters()] == [name for name, _ in theirs.named_parameters()]


@pytest.mark.parametrize("form", ["shards", "pickle", "bfloat16", "relu"])
def test_any_form_of_a_model_gives_transformers_vector(form, siglip, tmp_path):
    folder = shutil.copytree(siglip, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    model = transformers.AutoModel.from_pretrained(siglip)
    if form == "pickle":
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    else:
        model.config.text_config.hidden_act = "relu" if form == "relu" else "gelu"
        model.to(torch.bfloat16 if form == "bfloat16" else torch.float32)
        model.save_pretrained(folder, max_shard_size="8KB" if form == "shards" else "1GB")
    backbone = ClipText(str(folder))
    ids = backbone.tokenizer(["a red dog"])
    padded = torch.nn.functional.pad(ids.values, (0, 64 - len(ids.values)))[None]
    theirs = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32).text_model(padded).pooler_output
    torch.testing.assert_close(backbone(ids).last(), theirs, atol=1e-5, rtol=0)


def test_a_missing_weight_is_named(siglip, tmp_path):
    folder = shutil.copytree(siglip, tmp_path / "model")
    weights = safetensors.torch.load_file(siglip / "model.safetensors")
    del weights["text_model.head.bias"]
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(TernError, match=r"It has no 'text_model\.head\.bias'"):
        ClipText(str(folder))


@pytest.fixture(scope="module", params=["gemma", "clip"])
def byte_pairs(request):
    """A small tokenizer of SigLIP 2's or of CLIP's kind."""
    is_gemma = request.param == "gemma"
    options = {} if is_gemma else {"end_of_word_suffix": "</w>"}
    own = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=is_gemma, **options))
    if is_gemma:
        own.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    else:
        own.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    reserved = ["<unk>", "<eos>", "<b>", *(f"<0x{byte:02X}>" for byte in range(240))]  # a dog's first byte is left out
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=420, special_tokens=reserved, show_progress=False, **options)
    own.train_from_iterator((" ".join(np.random.default_rng(seed).choice(WORDS, 4)) for seed in range(99)), trainer)
    steps = json.loads(own.to_str())
    steps["added_tokens"] = [added | {"special": added["content"] != "<b>"} for added in steps["added_tokens"][:3]]
    own = tokenizers.Tokenizer.from_str(json.dumps(steps))
    own.encode_special_tokens = True
    return own


@settings(deadline=None)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), min_size=1, max_size=3))
def test_an_excerpt_of_a_vocabulary_splits_texts_as_all_of_it_does(byte_pairs, texts):
    pipeline = TokenPipeline(take_apart(byte_pairs.to_str()))
    found, expected = (
        [(own.ids, own.offsets, own.word_ids) for own in encode(texts)]
        for encode in (pipeline.encode, byte_pairs.encode_batch)
    )
    assert found == expected
    assert "whole" not in vars(pipeline)


def test_many_texts_take_the_whole_vocabulary(byte_pairs):
    pipeline, texts = TokenPipeline(take_apart(byte_pairs.to_str())), [" ".join(PIECES)] * 200
    assert pipeline.encode(texts)[-1].ids == byte_pairs.encode(texts[-1]).ids
    assert pipeline.whole.get_vocab() == byte_pairs.get_vocab()


@pytest.mark.hub
def test_siglip2s_kept_tokenizer_equals_transformers(shared):
    name = "google/siglip2-base-patch16-224"
    own, theirs = open_tokenizer(name, 64, lower_case=True), Tokenizer(name, 64, lower_case=True)
    assert isinstance(own, KeptTokenizer)
    captions = json.loads((shared / "data/coco-photos/captions.json").read_text())["annotations"]
    for texts in ([caption["caption"] for caption in captions[:100]], PIECES, ["".join(PIECES), "ΟΔΟΣ <TABLE>\t\t猫"]):
        assert torch.equal(own(texts).values, theirs(texts).values)


def test_facts_are_kept_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("TERN_CACHE", str(tmp_path / "cache"))
    file, reads = tmp_path / "file", []

    def ask():
        def read():
            reads.append(file.read_text())
            return {"text": reads[-1], "array": np.arange(len(reads[-1]))}

        facts = kept("label", lambda: [file], read)
        return facts["text"], facts["array"].tolist(), len(reads)

    file.write_text("a")
    assert ask() == ask() == ("a", [0], 1)
    file.write_text("bc")
    assert ask() == ask() == ("bc", [0, 1], 2)
    (entry,) = (tmp_path / "cache/models").iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    assert ask() == ask() == ("bc", [0, 1], 3)
    monkeypatch.setenv("TERN_CACHE", str(file))  # where no folder can be made
    assert (ask(), ask()) == (("bc", [0, 1], 4), ("bc", [0, 1], 5))
