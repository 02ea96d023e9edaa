"""The built-in scorers by name, as a file of embeddings gives them."""

from tern.models.heads import Fused
from tern.models.hubness import PenalisedCosine
from tern.models.maxsim import MaxSim
from tern.models.scorer import Cosine, Scorer

_OF_WORDS = "sum over words of max over regions of word . region"
_OF_REGIONS = "sum over regions of max over words of word . region"
FORMULAS = {
    "cls": "caption vector . image vector",
    "MrSw": _OF_WORDS,
    "MwSr": _OF_REGIONS,
    "Symm": f"{_OF_WORDS} + {_OF_REGIONS}",
    "MrAVGw": "mean over words of max over regions of word . region",
    "fused": f"caption vector . image vector + {_OF_WORDS}",
}


def pooling_of(scorer: Scorer) -> str:
    """One of `FORMULAS`, or the class's name for a user's own scorer."""
    if type(scorer) is MaxSim:
        return scorer.pooling
    names: dict[type[Scorer], str] = {Cosine: "cls", PenalisedCosine: "cls", Fused: "fused"}
    return names.get(type(scorer), type(scorer).__name__)


def floors_regions(scorer: Scorer) -> bool:
    return isinstance(scorer, MaxSim) and scorer.pooling in ("MwSr", "Symm") and scorer.region_floor is not None


def token_scorer(pooling: str, floor_regions: bool) -> Scorer:
    return Fused() if pooling == "fused" else MaxSim(pooling, floor_regions)
