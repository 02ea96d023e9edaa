"""A run's single vectors for a split, as `embeddings.npz`."""

import logging
from pathlib import Path

import numpy as np
import torch

from tern.data.collection import Collection
from tern.data.store import Store
from tern.errors import TernError
from tern.io.files import replacing_file
from tern.models.inference import encode_captions, encode_store
from tern.models.saving import load_model, model_identity
from tern.runtime.distributed import from_leader

log = logging.getLogger(__name__)


def write_embeddings(
    file: Path, images: np.ndarray, captions: np.ndarray, collection: Collection, model_hash: str
) -> None:
    """Save `images`, [images, width], and `captions`, [captions, width], which are in the collection's order."""
    ids = {"image_ids": np.array(collection.image_ids), "caption_ids": np.array(collection.caption_ids)}
    with replacing_file(file) as draft, draft.open("wb") as stream:
        np.savez(stream, images=images, captions=captions, model_sha256=model_hash, allow_pickle=False, **ids)


def export_embeddings(
    store_folder: Path, run: Path, out: Path, split: str, device: torch.device, trust_code: bool
) -> None:
    store = Store(store_folder)
    collection, model = store.collection.split(split), load_model(run, device, trust_code=trust_code)
    if not collection.captions:
        raise TernError(f"{store_folder} has no captions to export. `tern index` takes it as it is.")
    images = torch.cat([part.vectors for part in encode_store(model, store, collection)]).numpy()
    captions = torch.cat([part.vectors for part in encode_captions(model, collection.captions)]).numpy()
    from_leader(lambda: write_embeddings(out, images, captions, collection, model_identity(run, model)["sha256"]))
    log.info("Wrote %s: %d images and %d captions.", out, len(images), len(captions))
    if not (model.scorer.uses_vectors or model.architecture.distills):
        log.warning(
            "TERAN ranks by regions and words, not by these single vectors, which its loss does not train. "
            "Evaluate it with checkpoint=RUN, and index its store."
        )
    elif model.scorer.uses_tokens:
        log.warning("These single vectors are the model's shortlist; checkpoint=RUN and its store rank by regions too.")
