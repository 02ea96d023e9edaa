"""A data set that can be learnt and models with random weights, for a machine with no data and no network."""

import io
import itertools
import tarfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import transformers
from PIL import Image
from synthetic import REGIONS

from tern.data.collection import CaptionedImage, Collection
from tern.data.regions import READY_FEATURES, Regions, Unreadable
from tern.data.store import Store
from tern.data.store_writer import write_store

THINGS, FILLERS = [f"thing{n}" for n in range(100)], [f"word{n}" for n in range(20)]
THINGS_AN_IMAGE, CAPTIONS_AN_IMAGE = 6, 5
SHORTEST, LONGEST = 8, 20  # in words, about as in COCO
COLOURS = np.array(list(itertools.product((40, 215), repeat=3)))


class Things:
    """Each region is a noisy code of one of its image's things, and each caption names most of them."""

    extractor = READY_FEATURES

    def __init__(self, splits: dict[str, int], width: int) -> None:
        self.random = np.random.default_rng(0)
        self.codes = self.random.standard_normal((len(THINGS), width), dtype=np.float32)
        names = [split for split, count in splits.items() for _ in range(count)]
        self.shown = [self.random.choice(len(THINGS), THINGS_AN_IMAGE, replace=False) for _ in names]
        self.collection = Collection(images=tuple(map(self._image, range(len(names)), names)))

    def store(self, folder: Path) -> Store:
        write_store(self.collection, self, folder)
        return Store(folder)

    def stamp(self, image: CaptionedImage) -> str:
        return ""

    def read(self, images: Sequence[CaptionedImage]) -> list[Regions | Unreadable]:
        return [self._regions(self.shown[int(image.id)]) for image in images]

    def _regions(self, shown: np.ndarray) -> Regions:
        codes = self.codes[np.resize(shown, REGIONS)]
        corners = np.sort(self.random.random((REGIONS, 2, 2), dtype=np.float32), axis=1)
        noise = self.random.standard_normal(codes.shape, dtype=np.float32)
        return Regions((codes + 0.5 * noise).clip(min=0), corners.reshape(-1, 4))

    def _image(self, number: int, split: str) -> CaptionedImage:
        captions = tuple(self._caption(self.shown[number]) for _ in range(CAPTIONS_AN_IMAGE))
        ids = tuple(f"{number}#{place}" for place in range(CAPTIONS_AN_IMAGE))
        return CaptionedImage(id=str(number), captions=captions, caption_ids=ids, split=split)

    def _caption(self, shown: np.ndarray) -> str:
        named = [THINGS[thing] for thing in self.random.permutation(shown)[1:]]
        length = min(SHORTEST + self.random.geometric(0.25) - 1, LONGEST)
        return " ".join(self.random.permutation([*named, *self.random.choice(FILLERS, length - len(named))]))


def save_shards(folder: Path, counts: dict[str, int], photos_a_shard: int, size: tuple[int, int]) -> Path:
    """So many WebDataset shards for each split. A photo is noise around a colour, which its caption names many times.

    That is easy enough for adapters on random weights to learn in a few dozen steps.
    """

    def save(number: int, split: str) -> None:
        random = np.random.default_rng(number)
        with tarfile.open(folder / f"{split}-{number:04}.tar", "w") as archive:
            for place in range(photos_a_shard):
                colour = random.integers(len(COLOURS))
                pixels = (COLOURS[colour] + random.integers(-40, 40, (48, 64, 3))).astype(np.uint8)
                Image.fromarray(pixels).resize(size).save(photo := io.BytesIO(), "JPEG")
                caption = " ".join([*[THINGS[colour]] * 40, *random.choice(FILLERS, 6)])
                for suffix, content in (("jpg", photo.getvalue()), ("txt", caption.encode())):
                    member = tarfile.TarInfo(f"{number:04}{place:04}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))

    folder.mkdir(parents=True)
    splits = [split for split, count in counts.items() for _ in range(count)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(save, itertools.count(), splits))
    return folder


def save_tokenizer(folder: Path) -> None:
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", *THINGS, *FILLERS]
    transformers.BertTokenizer({piece: number for number, piece in enumerate(pieces)}).save_pretrained(folder)


def save_bert(folder: Path, **sizes: int) -> Path:
    """Of bert-base-uncased's sizes, unless others are given."""
    save_tokenizer(folder)
    transformers.BertModel(transformers.BertConfig(**{"num_hidden_layers": 6} | sizes)).save_pretrained(folder)
    return folder


def save_siglip(folder: Path, text_layers: int = 1, image_size: int = 224, **sizes: int) -> Path:
    """Its image half has the sizes of SigLIP base, unless others are given."""
    save_tokenizer(folder)
    text = sizes | {"num_hidden_layers": text_layers, "vocab_size": 200, "bos_token_id": 2, "eos_token_id": 3}
    vision = sizes | {"image_size": image_size}
    transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=vision)).save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": image_size, "width": image_size}).save_pretrained(folder)
    return folder
