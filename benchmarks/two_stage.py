"""Recalls of two-stage search through a real index, beside exhaustive TERAN and other shortlists of 100.

Usage: python benchmarks/two_stage.py STORE RUN [--split val] [--rivals] [--export FILE.npz]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from measure import print_table

from tern.data.store import Store
from tern.index.build import TERAN_SHORTLIST, IndexOptions, write_generation
from tern.index.search import Searcher
from tern.index.sources import StoreSource, for_search
from tern.models.inference import encode_captions, encode_store
from tern.models.saving import load_model, model_identity
from tern.models.encoding import Encoding

DEPTHS = (1, 5, 10)


def recall_cells(found: np.ndarray, right: np.ndarray) -> list[str]:
    """`found`, [queries, 10], holds the image of each result, and `right`, [queries], that of each query."""
    return [f"{100 * (found[:, :k] == right[:, None]).any(1).mean():.2f}" for k in DEPTHS]


def word_by_word(captions: Encoding, images: Encoding, neighbours: int = 256) -> torch.Tensor:
    """[captions, images]: what a search of all regions for each word knows. An image that a word does not find is
    given that word's last neighbour's cosine, as in XTR."""
    rows = []
    for start in range(0, len(captions), 100):
        words = captions[start : start + 100].tokens
        cosines = words.values @ images.tokens.values.T
        floor = cosines.topk(neighbours).values[:, -1:]
        rows.append(words.with_values(images.tokens.padding.pad(cosines.T).amax(1).T.maximum(floor)).sum())
    return torch.cat(rows)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--rivals", action="store_true", help="also try the other ways to make a shortlist")
    parser.add_argument("--export", type=Path, help="also write the vectors for plaid.py")
    arguments = parser.parse_args()
    store, model = Store(arguments.store), load_model(arguments.run, torch.device("cpu"))
    split = store.collection.split(arguments.split)
    images = Encoding.cat(list(encode_store(model, store, split)))
    captions = Encoding.cat(list(encode_captions(model, split.captions)))
    scores, owners, each_image = model.score(captions, images), split.caption_images, np.arange(len(split))
    by_text, by_image = for_search(captions, model), for_search(images, model)

    def rescored(estimates: torch.Tensor) -> list[str]:
        kept = estimates.topk(TERAN_SHORTLIST).indices
        return recall_cells(kept.gather(1, scores.gather(1, kept).topk(10).indices).numpy(), owners) + [""] * 3

    with tempfile.TemporaryDirectory() as scratch:
        write_generation(
            StoreSource(store, split, model), Path(scratch), model, model_identity(arguments.run, model), IndexOptions()
        )
        searcher, places = (
            Searcher(Path(scratch)),
            dict(zip(split.image_ids + split.caption_ids, [*each_image, *owners], strict=True)),
        )
        t2i, i2t = (
            np.array([[places[hit.id] for hit in hits] for hits in results])
            for results in (
                searcher.nearest(by_text, 10, by_text=True),
                searcher.nearest(by_image, 10, by_text=False, captions=True),
            )
        )
    rows = {
        "exhaustive": recall_cells(scores.topk(10).indices.numpy(), owners)
        + recall_cells(owners[scores.T.topk(10).indices], each_image),
        "tern's index": recall_cells(t2i, owners) + recall_cells(i2t, each_image),
    }
    if arguments.rivals:
        rows |= {
            "shortlist by position 0": rescored(captions.vectors @ images.vectors.T),
            "shortlist by mean word and region": rescored(
                captions.tokens.sum() @ torch.nn.functional.normalize(images.tokens.sum()).T
            ),
            "shortlist word by word": rescored(word_by_word(captions, images)),
        }
    headings = [f"{direction} R@{k}" for direction in ("t2i", "i2t") for k in DEPTHS]
    print_table([arguments.run.name, *headings], [[name, *cells] for name, cells in rows.items()])
    if arguments.export:
        words = {"words": captions.tokens.values, "word_counts": captions.tokens.lengths}
        np.savez(arguments.export, regions=images.tokens.padded(), answers=owners[:, None], **words)


if __name__ == "__main__":
    main()
