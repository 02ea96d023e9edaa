"""The first stage of a search: the interface that retrieves ids for the model to rescore. See docs/plugins.md."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from tern.index.conditions import Condition
from tern.models.dual_encoder import DualEncoder

DEFAULT_CANDIDATES = "faiss"


@dataclass(frozen=True, eq=False)
class CandidateQuery:
    """A query, as a source of candidates sees it."""

    vector: np.ndarray  # float32 [width], to compare by inner product. A weighted sum if the query has several parts
    text: str | None  # as the user wrote it, if the query has one
    # For a query that is one text, to a model that scores words. A source that can give the model's score itself may
    # return only the `top` candidates by that score, since the search keeps no others.
    words: np.ndarray | None = None  # float32 [words, width]
    top: int | None = None


@runtime_checkable
class Candidates(Protocol):
    """Finds the items that are worth scoring for a query.

    `conf/candidates/NAME.yaml` names the class and its settings. It is constructed as `Class(gallery, **settings)`,
    with the `Gallery` of the index's images, and again whenever the index changes. A second instance serves the
    captions. Several threads may call an instance at once.
    """

    @abstractmethod
    def best_ids(self, query: CandidateQuery, count: int, conditions: Sequence[Condition]) -> Sequence[str]:
        """The ids of the `count` best items that meet all `conditions`; fewer only if there are no more.

        Their order does not matter, since the model ranks them. An id that the gallery lacks is ignored.
        """
        ...


def candidates_for_top_ten(model: DualEncoder) -> int:
    """How many candidates a search for ten results takes, and so the k at which a shortlist's recall@k is measured.

    A late-interaction model needs more, since its single vectors only approximate its scores.
    """
    return 100 if model.scorer.uses_tokens else 10
