"""The accuracy on each kind of contrast item, the mean over the kinds, and their bootstrap samples."""

from collections.abc import Sequence

import numpy as np

from tern.data.contrast_items import MEAN
from tern.evaluation.metrics import BOOTSTRAP_SAMPLES
from tern.evaluation.outcomes import CONTRAST


class Accuracies:
    """Percentages of right items, under the keys of metrics.json. Each argument has one value for each item.

    Args:
        clusters: equal for the items of one photo, from 0 without gaps.
    """

    def __init__(self, kinds: Sequence[str], clusters: np.ndarray, is_right: np.ndarray) -> None:
        numbers = {kind: number for number, kind in enumerate(dict.fromkeys(kinds))}
        self._keys = [CONTRAST + name for name in (*numbers, MEAN)]
        self._kinds = np.array([numbers[kind] for kind in kinds])
        self._clusters = clusters
        self._is_right = is_right
        self._observed = 100 * np.bincount(self._kinds, is_right) / np.bincount(self._kinds)  # [kinds]

    def metrics(self) -> dict[str, float]:
        return dict(zip(self._keys, _with_mean(self._observed).tolist(), strict=True))

    def samples(self) -> dict[str, np.ndarray]:
        """[samples] of each metric. Photos are drawn with replacement, and bring their items of all kinds along.

        The draws depend on the number of photos alone, so two models' samples are paired.
        """
        generator = np.random.default_rng(0)
        photos = int(self._clusters.max()) + 1
        samples = []
        for _ in range(BOOTSTRAP_SAMPLES):
            weights = np.bincount(generator.integers(photos, size=photos), minlength=photos)[self._clusters]
            drawn = np.bincount(self._kinds, weights)
            right = np.bincount(self._kinds, weights * self._is_right)
            # A rare kind may not be drawn at all. It keeps its observed accuracy, so the mean is over the same kinds.
            samples.append(_with_mean(np.divide(100 * right, drawn, out=self._observed.copy(), where=drawn > 0)))
        return dict(zip(self._keys, np.transpose(samples), strict=True))


def _with_mean(accuracies: np.ndarray) -> np.ndarray:
    """[kinds] -> [kinds + 1]"""
    return np.append(accuracies, accuracies.mean())
