"""Saves a run's scores by its single vectors alone, so that `tern compare` can show what its regions add.

Usage: python benchmarks/single_vectors.py RUN SOURCE SCORES.npy

It scores the test split, through the cache that `tern evaluate` fills. Give the file to that command as `scores`.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from tern.data.layout import Overrides
from tern.data.sources import open_images
from tern.models.inference import encode_captions, encode_collection
from tern.models.saving import load_model


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("source", type=Path)
    parser.add_argument("scores", type=Path)
    arguments = parser.parse_args()
    model = load_model(arguments.run, torch.device("cpu"))
    images = open_images(arguments.source, Overrides(), None)
    test = images.collection.split("test")
    caption_vectors = torch.cat([model.for_search(batch).vectors for batch in encode_captions(model, test.captions)])
    image_vectors = torch.cat([model.for_search(batch).vectors for batch in encode_collection(model, images, test)])
    np.save(arguments.scores, (caption_vectors @ image_vectors.T).numpy())


if __name__ == "__main__":
    main()
