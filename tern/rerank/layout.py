"""Stored graphs, unfolded into the nodes, edges and weights that matching reads."""

from dataclasses import dataclass

import numpy as np

from tern.data.graphs import Graphs

_CALIBRATING_OBJECTS = 20_000
_LEAST_SPREAD = 1e-3  # of a cosine; a gallery of one object has none
_SCENE_SHARPNESS = 100.0


@dataclass(frozen=True)
class Calibration:
    """Each attribute's mean and standard deviation over a gallery, to standardise cosines, which vary by prompt."""

    mean: np.ndarray
    spread: np.ndarray

    @staticmethod
    def of(gallery: Graphs) -> "Calibration":
        sample = gallery.attributes[:: len(gallery.attributes) // _CALIBRATING_OBJECTS + 1].astype(np.float64)
        if not len(sample):
            sample = np.zeros((1, sample.shape[1]))
        return Calibration(sample.mean(0), np.maximum(sample.std(0), _LEAST_SPREAD))


class Layout:
    """A batch of graphs, padded to a common number of objects. Padding has the class b"" and no weight."""

    def __init__(self, graphs: Graphs, calibration: Calibration) -> None:
        self.real = np.arange(max(graphs.counts.max(), 1)) < graphs.counts[:, None]  # [graphs, objects]
        self.classes = self._padded(graphs.classes)
        self.boxes = self._padded(graphs.boxes.astype(np.float64))
        self.attributes = self._padded((graphs.attributes - calibration.mean) / calibration.spread)
        self.scenes = scene_probabilities(graphs.scenes)
        self.areas = np.maximum((self.boxes[..., 2:] - self.boxes[..., :2]).prod(-1), 1e-6) * self.real
        self.weights = self.areas / np.maximum(self.areas.sum(1, keepdims=True), 1e-12)
        self.even_weights = self.real / np.maximum(self.real.sum(1, keepdims=True), 1)
        sides = np.stack([graphs.aspects, np.ones(len(graphs))], axis=1)
        # In units of the image's diagonal, so that resizing changes nothing.
        self.centres = (self.boxes[..., :2] + self.boxes[..., 2:]) / 2 * (sides / np.hypot(*sides.T)[:, None])[:, None]

    def overlaps(self) -> np.ndarray:
        """[graphs, objects, objects]: the area that two boxes share, over the smaller one's area."""
        one, other = self.boxes[:, :, None], self.boxes[:, None]
        sides = np.minimum(one[..., 2:], other[..., 2:]) - np.maximum(one[..., :2], other[..., :2])
        return sides.clip(min=0).prod(-1) / np.maximum(np.minimum(self.areas[:, :, None], self.areas[:, None]), 1e-12)

    def edges(self) -> np.ndarray:
        """[graphs, objects, objects, 3]: distance, angle and overlap.

        The diagonal holds each object's edge to the global node: distance and angle to the mean of all centres,
        and its share of the image.
        """
        each = np.arange(self.real.shape[1])
        middle = self.centres.sum(1, keepdims=True) / np.maximum(self.real.sum(1), 1)[:, None, None]
        offsets, third = self.centres[:, :, None] - self.centres[:, None], self.overlaps()
        offsets[:, each, each], third[:, each, each] = self.centres - middle, self.areas
        across, down = np.moveaxis(np.abs(offsets), -1, 0)
        distance = np.hypot(across, down)
        # Where two centres coincide, rounding alone would choose the angle.
        return np.stack([distance, np.arctan2(down, across) * (distance > 1e-6), third], axis=-1)

    def _padded(self, values: np.ndarray) -> np.ndarray:
        padded = np.zeros((*self.real.shape, *values.shape[1:]), values.dtype)
        padded[self.real] = values
        return padded


def scene_probabilities(cosines: np.ndarray) -> np.ndarray:
    """[graphs, scenes]: the softmax of the images' cosines with the scene prompts."""
    odds = np.exp(_SCENE_SHARPNESS * cosines.astype(np.float64))
    return odds / odds.sum(1, keepdims=True)
