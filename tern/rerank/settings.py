"""What a user may set of the graph score."""

from typing import Annotated, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from tern.errors import TernError
from tern.runtime.settings import Amount, Settings

Ablation = Literal["global_node", "object_nodes", "edges", "weights"]
ABLATIONS = get_args(Ablation)


class GraphSettings(Settings):
    """conf/evaluate.yaml explains each field."""

    alpha: Amount = 0.4
    beta: Amount = 0.4
    without: Annotated[tuple[Ablation, ...], BeforeValidator(lambda v: v.split(",") if isinstance(v, str) else v)] = ()
    weight: Annotated[Amount, Field(allow_inf_nan=False)] | None = None

    @model_validator(mode="after")
    def _check_shares(self) -> Self:
        if self.alpha + self.beta > 1 + 1e-9:
            raise TernError("graph.alpha and graph.beta may add up to 1 at most.")
        if sum(self.shares) < 1e-9:
            raise TernError("These graph settings leave nothing to score. Keep a node or the edges.")
        return self

    def check_for_texts(self) -> None:
        if self != GraphSettings(weight=self.weight):
            raise TernError("alpha, beta and without apply between two photos. A text query takes only the weight.")

    @property
    def shares(self) -> tuple[float, float, float]:
        """The shares of the local, global and edge terms in the score. An ablated term has none."""
        return (
            self.alpha * ("object_nodes" not in self.without),
            self.beta * ("global_node" not in self.without),
            max(1 - self.alpha - self.beta, 0) * ("edges" not in self.without),
        )
