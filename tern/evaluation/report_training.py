"""The curves of a run in report.html: its training loss and its validation figure, by step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import numpy as np

from tern.evaluation.models.base import EvaluatedModel
from tern.models.history import LOSS, Point
from tern.models.run import WEIGHTS
from tern.runtime.batching import batches_of

_MOST_LOSSES = 150  # that a chart has room for; a longer run shows means over several steps
_MOST_INTERVALS = 5  # between the ticks of an axis


@dataclass(frozen=True)
class Axis:
    """A linear scale from values to a chart's coordinates, with ticks at round values."""

    low: float
    high: float
    start: float  # the coordinate of `low`
    end: float  # the coordinate of `high`
    spacing: float  # of the ticks

    @classmethod
    def of_values(cls, values: Sequence[float], start: float, end: float) -> Self:
        """An axis that encloses the values, and begins and ends at a tick."""
        spacing = _round_spacing(max(values) - min(values) or abs(values[0]) or 1)
        low = math.floor(min(values) / spacing)
        high = max(math.ceil(max(values) / spacing), low + 1)
        return cls(low * spacing, high * spacing, start, end, spacing)

    @classmethod
    def of_steps(cls, last: int, start: float, end: float) -> Self:
        return cls(0, last, start, end, max(_round_spacing(last), 1))

    @property
    def ticks(self) -> dict[str, float]:
        """Each tick's label and coordinate."""
        decimals = max(-math.floor(math.log10(self.spacing)), 0)
        values = np.arange(self.low, self.high + self.spacing / 1000, self.spacing)
        return {f"{value:z,.{decimals}f}": self.place(value) for value in values}

    def place(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * (value - self.low) / (self.high - self.low), 1)


@dataclass(frozen=True)
class TrainingCurves:
    """A run's history, ready to draw."""

    losses: list[Point]
    steps_per_loss: int  # each of `losses` is the mean over this many steps, up to its own
    validations: list[Point]  # with WiSE-FT's interpolations
    chosen_step: int  # the step that the evaluated weights are from
    chosen: Point | None  # their validation, if they had one

    @classmethod
    def of(cls, model: EvaluatedModel) -> Self:
        """The curves of a run that has a history."""
        losses = [point for point in model.history if point.metric == LOSS]
        steps_per_loss = max(math.ceil(len(losses) / _MOST_LOSSES), 1)
        means = [
            Point(group[-1].step, LOSS, fmean(point.value for point in group))
            for group in batches_of(losses, steps_per_loss)
        ]
        validations = [point for point in model.history if point.metric != LOSS]
        step = model.origin["step"] or 0
        candidates = [point for point in validations if point.step == step]
        if model.origin["weights"] != WEIGHTS:  # a checkpoint never holds an interpolation
            candidates = [point for point in candidates if point.alpha == 1]
        chosen = max(candidates, key=lambda point: point.value, default=None)
        return cls(means, steps_per_loss, validations, step, chosen)

    @property
    def last_step(self) -> int:
        """Where the charts end."""
        return max(1, self.chosen_step, *(point.step for point in (*self.losses, *self.validations)))

    @property
    def start(self) -> Point | None:
        """The validation of the starting weights, if they had one."""
        return next((point for point in self.validations if point.step == 0), None)


def _round_spacing(span: float) -> float:
    """The smallest of 1, 2 or 5 times a power of ten that divides `span` into few enough intervals.

    >>> _round_spacing(100), _round_spacing(101), _round_spacing(0.4)
    (20.0, 50.0, 0.1)
    """
    power = 10.0 ** math.floor(math.log10(span / _MOST_INTERVALS))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power * _MOST_INTERVALS >= span)
