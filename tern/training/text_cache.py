"""A frozen text backbone reads each caption once; its states are kept on disk for every epoch and run."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from tern.data.arrays import ArrayWriter
from tern.data.ragged import Ragged
from tern.distributed import batches_of
from tern.files import cache_folder, replacing_file
from tern.models.text import TextBackbone
from tern.progress import progress


def frozen_states(backbone: TextBackbone, ids: Ragged) -> Ragged:
    """[tokens, width] in fp16, memory-mapped."""
    file = cache_folder("text") / f"{_key(backbone, ids)}.npy"
    # A lock rather than a leader, since nodes may or may not share their cache.
    with FileLock(file.with_suffix(".lock")):
        try:
            states = np.load(file, mmap_mode="c")
        except (FileNotFoundError, ValueError, EOFError):
            _encode(backbone, ids, file)
            states = np.load(file, mmap_mode="c")
    return ids.with_values(torch.from_numpy(states))


def _key(backbone: TextBackbone, ids: Ragged) -> str:
    digest = hashlib.sha256(backbone.architecture.model_type.encode())
    for tensor in (*backbone.state_dict().values(), ids.values, torch.from_numpy(ids.lengths)):
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()


@torch.no_grad()
def _encode(backbone: TextBackbone, ids: Ragged, file: Path) -> None:
    device = next(backbone.parameters()).device
    with (
        replacing_file(file) as draft,
        ArrayWriter(draft, np.float16, (backbone.width,)) as states,
        progress("Reading captions", len(ids)) as advance,
    ):
        for batch in batches_of(ids, 128):
            states.append(backbone(batch.to(device)).values.cpu().numpy())
            advance(len(batch))
