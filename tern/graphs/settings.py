"""What a user may set of the graph score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from tern.errors import TernError, check_at_least, check_choice

ABLATIONS = ("global_node", "object_nodes", "edges", "weights")


@dataclass(frozen=True, kw_only=True)
class GraphSettings:
    """conf/evaluate.yaml explains each field."""

    alpha: float = 0.4
    beta: float = 0.4
    without: Sequence[str] = ()
    weight: float | None = None

    @staticmethod
    def of(given: Mapping[str, Any]) -> "GraphSettings":
        for key in given:
            check_choice("A graph setting", key, (field.name for field in fields(GraphSettings)))
        return GraphSettings(**given)

    def __post_init__(self) -> None:
        parts = self.without if isinstance(self.without, list | tuple) else str(self.without).split(",")
        object.__setattr__(self, "without", tuple(parts))
        for part in self.without:
            check_choice("graph.without", part, ABLATIONS)
        check_at_least("graph.alpha", self.alpha, 0.0)
        check_at_least("graph.beta", self.beta, 0.0)
        if self.weight is not None:
            check_at_least("graph.weight", self.weight, 0.0)
        if self.alpha + self.beta > 1 + 1e-9 or self.weight == float("inf"):
            raise TernError("graph.alpha and graph.beta may add up to 1 at most, and graph.weight must be finite.")
        if sum(self.shares) < 1e-9:
            raise TernError("These graph settings leave nothing to score. Keep a node or the edges.")

    def check_for_texts(self) -> None:
        if replace(self, weight=None) != GraphSettings():
            raise TernError("alpha, beta and without apply between two photos. A text query takes only the weight.")

    @property
    def shares(self) -> tuple[float, float, float]:
        """Those of the local, global and edge terms. An ablated term has none."""
        return (
            self.alpha * ("object_nodes" not in self.without),
            self.beta * ("global_node" not in self.without),
            max(1 - self.alpha - self.beta, 0) * ("edges" not in self.without),
        )
