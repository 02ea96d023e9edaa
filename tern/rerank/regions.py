"""How an index keeps the regions of `--regions`: as a reranker's arrays, at one byte a dimension.

Unlike other rerankers' arrays, they come from the index's own model, with each image's encoding.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tern.data.reranker_data import ImageArrays, RerankerData

if TYPE_CHECKING:  # this imports torch, which takes seconds
    from tern.models.encoding import Encoding

REGIONS = "regions"  # their name among the rerankers' arrays


def region_data(images: "Encoding") -> RerankerData:
    """The arrays to store for the encodings' `regions`. Empty if they have none."""
    if images.regions is None:
        return RerankerData()
    vectors = images.regions.values.cpu().numpy()
    # The vectors have unit length, so their scales need not be stored.
    scales = 127 / np.abs(vectors).max(1, keepdims=True).clip(min=1e-12)
    arrays = {"codes": (vectors * scales).round().astype(np.int8)}
    if images.region_boxes is not None:
        arrays["boxes"] = images.region_boxes.values.cpu().numpy().astype(np.float16)
    return RerankerData({REGIONS: ImageArrays(counts=images.regions.lengths.astype(np.int32), per_region=arrays)})


def with_stored_regions(images: "Encoding", stored: ImageArrays) -> "Encoding":
    """The encodings with the regions that `region_data` stored for the same images."""
    import torch

    from tern.data.ragged import Ragged

    vectors = torch.from_numpy(stored.per_region["codes"]).float()
    vectors /= vectors.norm(dim=1, keepdim=True).clamp(min=1)
    regions = Ragged(vectors, stored.counts.astype(np.int64))
    boxes = stored.per_region.get("boxes")
    region_boxes = None if boxes is None else regions.with_values(torch.from_numpy(boxes).float())
    return replace(images, regions=regions, region_boxes=region_boxes)
