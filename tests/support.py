"""Tiny models and data that tests build on."""

import csv
import io
import itertools
import os
import socket
import string
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from tern.data.batches import ImageBatch
from tern.data.collection import CaptionedImage, Collection
from tern.data.ragged import Ragged
from tern.data.regions import Regions, Unreadable
from tern.data.store import FeatureSpec, Store
from tern.data.store_writer import write_store
from tern.models.architecture import build_model
from tern.models.encoding import Encoding
from tern.models.heads import Fused
from tern.models.maxsim import MaxSim
from tern.models.scorer import Cosine
from tern.models.settings import REASONING
from tern.training.batch import Pairs
from tern.training.losses.hinge import HingeLoss
from tern.training.settings import DataSettings
from tern.training.sources.collection_batches import CollectionBatches
from tern.training.step import batch_loss

ROOT = Path(__file__).parents[1]
WORDS = "red blue green white black dog cat horse bird boat car tree".split()  # noqa: SIM905
WIDTH = 16
SPEC = FeatureSpec(extractor="features", width=WIDTH, has_boxes=True, has_whole=False)
POOLINGS = ["cls", "MrSw", "MwSr", "Symm", "MrAVGw"]
UNPERTURBED = ["model.dropout=0", "data.region_dropout=0", "data.word_masking=0"]
TINY_SIZES = {"width": 16, "reasoning_layers": 1, "final_layers": 1, "heads": 2, "feedforward": 24, "text_layers": 1}


def save_tokenizer(folder):
    from transformers import BertTokenizer

    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "and", *WORDS, *string.ascii_lowercase]
    pieces += [f"##{letter}" for letter in string.ascii_lowercase]
    BertTokenizer({piece: number for number, piece in enumerate(pieces)}).save_pretrained(folder)
    return len(pieces)


def save_dual_encoder(folder, family="siglip", layers=1):
    """A tiny CLIP, SigLIP or NaFlex SigLIP 2, with the real SigLIP's 14 x 14 patches."""
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": layers, "num_attention_heads": 2}
    text = {"vocab_size": save_tokenizer(folder), "max_position_embeddings": 64, "eos_token_id": 3, "bos_token_id": 2}
    vision = {"patch_size": 4} | ({"num_patches": 196} if family == "siglip2" else {"image_size": 56})
    config = transformers.AutoConfig.for_model(family, text_config=sizes | text, vision_config=sizes | vision)
    config.projection_dim = 12  # CLIP's
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    if family == "clip":
        processor = transformers.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56)
    elif family == "siglip2":
        processor = transformers.Siglip2ImageProcessor(patch_size=4, max_num_patches=196)
    else:
        processor = transformers.SiglipImageProcessor(size={"height": 56, "width": 56})
    processor.save_pretrained(folder)
    return folder


def save_detector(folder):
    """A tiny DETR that is sure of five objects in any photo."""
    import transformers

    backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4] * 4, depths=[1] * 4, layer_type="basic")
    sizes = {f"{side}_{size}": n for side in ("encoder", "decoder") for size, n in (("layers", 1), ("ffn_dim", 8))}
    labels = dict(enumerate(["dog", "cat", "person"]))
    config = transformers.DetrConfig(backbone_config=backbone, d_model=16, num_queries=5, id2label=labels, **sizes)
    config.init_std = 0.4
    torch.manual_seed(0)
    model = transformers.DetrForObjectDetection(config)
    with torch.no_grad():
        model.class_labels_classifier.weight.mul_(1000)
        model.class_labels_classifier.bias[-1] = -1e6  # "no object"
    model.save_pretrained(folder)
    transformers.DetrImageProcessor().save_pretrained(folder)
    return folder


def save_text_model(folder):
    from transformers import BertConfig, BertModel

    pieces = save_tokenizer(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.2}
    BertModel(BertConfig(vocab_size=pieces, max_position_embeddings=64, **sizes, **still)).save_pretrained(folder)
    return folder


def tiny_model(text_model, pooling="MrSw", features=SPEC, **changes):
    settings = {"pooling": pooling, "share_final": pooling == "cls", "dropout": 0.0, "text_model": str(text_model)}
    torch.manual_seed(0)
    return build_model({"_target_": REASONING} | settings | TINY_SIZES | changes, features)


def scorer_for(pooling):
    return {"cls": Cosine, "fused": Fused}.get(pooling, lambda: MaxSim(pooling))()


class ArraySource:
    """Regions from a dict, by image id."""

    extractor = "features"

    def __init__(self, regions):
        self.regions, self.asked = regions, []

    def stamp(self, image):
        return ""

    def read(self, images):
        self.asked += [image.id for image in images]
        return [self.regions.get(image.id, Unreadable("It is absent.")) for image in images]


def collection_of(captions, splits=None, ids=None):
    """`captions` holds a list for each image."""
    ids = ids or [str(number) for number in range(len(captions))]
    images = (
        CaptionedImage(
            id=name, captions=tuple(texts), caption_ids=tuple(f"{name}#{n}" for n in range(len(texts))), split=split
        )
        for name, texts, split in zip(ids, captions, splits or [None] * len(captions), strict=True)
    )
    return Collection(images=tuple(images))


def toy_data(splits, seed=0):
    """Images whose regions are noisy codes of the words in their captions; both come in varying numbers."""
    random = np.random.default_rng(seed)
    codes = random.normal(size=(len(WORDS), WIDTH))
    captions, regions = [], {}
    for number in range(len(splits)):
        shown = random.choice(len(WORDS), size=random.integers(3, 6), replace=False)
        corners = random.uniform(0, 0.5, size=(len(shown), 2))
        features = codes[shown] + 0.1 * random.normal(size=(len(shown), WIDTH))
        regions[str(number)] = Regions(features, np.hstack([corners, corners + 0.4]))
        captions.append(
            [" ".join(WORDS[word] for word in random.permutation(shown)) for _ in range(random.integers(2, 5))]
        )
    return collection_of(captions, splits), regions


def toy_store(folder, splits, seed=0):
    collection, regions = toy_data(splits, seed)
    write_store(collection, ArraySource(regions), folder)
    return Store(folder)


def shop_data(products=24, splits=None, seed=0):
    """A click log. Each product has two photos, which are noisy codes of its title's words.

    Its title has clicks on both; its first word is a query with one click, and its last was passed over on another.
    """
    random = np.random.default_rng(seed)
    codes, images, regions = random.normal(size=(len(WORDS), WIDTH)), [], {}
    titles = random.permutation(list(itertools.combinations(range(len(WORDS)), 3)))[:products]
    for number, title in enumerate(titles):
        words = [WORDS[word] for word in title]
        for view in "ab":
            name, captions = f"{number}{view}", (" ".join(words), words[0])
            regions[name] = Regions(
                codes[title] + 0.1 * random.normal(size=(3, WIDTH)), np.tile([0, 0, 1, 1.0], (3, 1))
            )
            images.append(
                CaptionedImage(
                    id=name,
                    captions=captions,
                    caption_ids=(f"{name}#0", f"{name}#1"),
                    weights=(float(random.integers(2, 500)), 1.0),
                    negatives=(WORDS[(title[0] + 1) % len(WORDS)],) if view == "a" else (),
                    split=splits[number] if splits else None,
                    fields={"sku": f"p{number}"},
                )
            )
    return Collection(images=tuple(images), kinds={"sku": "text"}, weight_field="clicks"), regions


def shop_store(folder, products=24, splits=None):
    collection, regions = shop_data(products, splits)
    write_store(collection, ArraySource(regions), folder)
    return Store(folder)


def all_images(store):
    return ImageBatch.read(store, np.arange(len(store.collection)))


def random_encoding(lengths, width=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    vectors, tokens = (
        torch.nn.functional.normalize(torch.randn(count, width, generator=generator), dim=1).requires_grad_()
        for count in (len(lengths), sum(lengths))
    )
    return Encoding(vectors, Ragged(tokens, np.array(lengths)))


def sequences(ragged):
    return ragged.values.split(ragged.lengths.tolist())


def looped_scores(captions, images, pooling):
    """The papers' definitions, one pair at a time."""
    if pooling == "cls":
        return captions.vectors @ images.vectors.T
    if pooling == "fused":
        return looped_scores(captions, images, "cls") + looped_scores(captions, images, "MrSw")

    def score(words, regions):
        cosines = words @ regions.T
        mrsw, mwsr = cosines.max(1).values.sum(), cosines.max(0).values.sum()
        return {"MrSw": mrsw, "MwSr": mwsr, "Symm": mrsw + mwsr, "MrAVGw": mrsw / len(words)}[pooling]

    return torch.stack(
        [torch.stack([score(w, r) for r in sequences(images.tokens)]) for w in sequences(captions.tokens)]
    )


def tiny_overrides(text_model, store, out, *more):
    """Arguments for `tern train` that take well under a second an epoch."""
    sizes = [f"model.{key}={value}" for key, value in TINY_SIZES.items()]
    settings = ["data.batch_size=8", "data.captions_per_image=1", "trainer.max_epochs=2", "trainer.accelerator=cpu"]
    rates = ["optim.lr=5e-3", "optim.warmup_steps=2", "loss.margin=0.2", "model.freeze_text=false"]
    if "~loss" in more:
        rates.remove("loss.margin=0.2")
    if "~optim" in more:
        rates = rates[2:]
    return [f"data.path={store}", f"out={out}", f"model.text_model={text_model}", *sizes, *settings, *rates, *more]


def start(*arguments, **environment):
    """Start Python in a process of its own, with one thread."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)} | environment
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def finish(process, *companions, status=0):
    """Wait for a process and check its status. If that fails, those that work with it are ended too."""
    try:
        out, err = process.communicate(timeout=400)
        assert process.returncode == status, err
    except BaseException:
        for started in (process, *companions):
            started.terminate()
        raise
    return out, err


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def batches_for(model, store, seed=0, **changes):
    settings = DataSettings(path="", **{"batch_size": 8} | changes)
    return CollectionBatches(model, store, store.collection.split("train"), settings, seed)


def pairs_of(image_ids, caption_counts=None, **changes):
    """A batch in which each caption is right for its own image alone. An image may come twice."""
    ids, counts = np.array(image_ids), np.array(caption_counts or [1] * len(image_ids))
    weights = (np.repeat(ids, counts)[:, None] == ids).astype(np.float32)
    plain = {"weights": weights, "pair_weights": np.ones(len(weights)), "region_counts": np.ones(len(ids), int)}
    return Pairs(caption_counts=counts, image_ids=list(map(str, ids)), **plain | changes)


def hinge_loss(batches, *, hardest=True, chunk_size=None):
    """Of the first batch."""
    return batch_loss(batches.model, batches[0], HingeLoss(0.2, 0 if hardest else 1), chunk_size)[0]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters()}


def weights_of(run):
    """The latest weights of a run."""
    return torch.load(Path(run) / "last.ckpt", weights_only=True)["state_dict"]


def logged(run, column):
    """A column of a run's CSV logs, by step."""
    rows = (
        row
        for file in sorted(Path(run).glob("logs/*/metrics.csv"))
        for row in csv.DictReader(io.StringIO(file.read_text()))
    )
    return {int(row["step"]): float(row[column]) for row in rows if row.get(column)}


def assert_same_first_step(run, reference, tolerance=1e-4):
    """After one step, Adam's first moment is a tenth of the gradient."""
    found, expected = (
        [
            state["exp_avg"] * 10
            for state in torch.load(folder / "last.ckpt", "cpu")["optimizer_states"][0]["state"].values()
        ]
        for folder in (run, reference)
    )
    largest = max(gradient.abs().max().item() for gradient in expected)
    assert largest > 0.1
    torch.testing.assert_close(found, expected, atol=tolerance * largest, rtol=0)
    np.testing.assert_allclose(logged(run, "train/loss")[1], logged(reference, "train/loss")[1], rtol=tolerance)


def assert_caching_repeats_dropout(model, store, monkeypatch):
    """The second pass over a chunk must give the gradient of the first, which is found here without caching."""
    batches = batches_for(model, store)

    def step():
        torch.manual_seed(1)
        return gradients(model, hinge_loss(batches, chunk_size=3))

    cached = step()
    monkeypatch.setattr("tern.training.step.checkpoint", lambda function, *inputs, **_: function(*inputs))
    torch.testing.assert_close(cached, step(), atol=1e-4, rtol=1e-4)
