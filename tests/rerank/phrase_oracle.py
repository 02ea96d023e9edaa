"""Phrases against windows by transformers alone: its pooling head runs on each window's patches in turn."""

from functools import cache
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

CAPTIONS = {
    "a red dog and a blue boat": ["red dog", "blue boat"],
    "a blue dog and a red boat": ["blue dog", "red boat"],
    "a white cat in a tree": ["white cat", "tree"],
    "a bird on a green car near a black horse": ["green car", "black horse"],
    "the red dog": ["red dog"],
}


def write_photos(folder, count=5, seed=0):
    """Photos of coloured squares, at the size of the tiny models' input."""
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(seed)
    files = [folder / f"{seed}-{number}.png" for number in range(count)]
    for file in files:
        Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8).repeat(14, 0).repeat(14, 1)).save(file)
    return files


@cache
def _load(siglip):
    from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

    return [part.from_pretrained(siglip) for part in (AutoModel, AutoTokenizer, AutoImageProcessor)]


@torch.no_grad()
def _cosines(siglip, phrases, photos):
    """Each phrase's cosines with the whole photo and then the windows, row by row: [photos, 1 + windows, phrases]."""
    model, tokenizer, processor = _load(siglip)
    ids = tokenizer(phrases, padding="max_length", max_length=64, return_tensors="pt").input_ids
    texts = F.normalize(model.text_model(ids).pooler_output)
    output = model.vision_model(processor([Image.open(photo) for photo in photos], return_tensors="pt").pixel_values)
    patches = output.last_hidden_state.unflatten(1, (14, 14))
    corners = product(range(0, 12, 2), repeat=2)
    windows = [model.vision_model.head(patches[:, y : y + 4, x : x + 4].flatten(1, 2)) for y, x in corners]
    return (F.normalize(torch.stack([output.pooler_output, *windows], dim=1), dim=2) @ texts.T).numpy()


def window_cosines(siglip, phrases, photos):
    return _cosines(siglip, phrases, photos)[:, 1:]


def margins_of(siglip, phrases, photos):
    """[photos, phrases]"""
    cosines = _cosines(siglip, phrases, photos)
    whole, windows = cosines[:, 0], cosines[:, 1:]
    return windows.max(1) - whole / 2 - windows.mean(1) / 2
