"""How well every caption describes every image, by ROUGE-L or SPICE: the gains of nDCG."""

from tern.evaluation.relevance.matrices import METRICS, RelevanceOptions, relevance
from tern.evaluation.relevance.source import Relevance
from tern.language.spacy_model import ParserUnavailable

__all__ = ["METRICS", "ParserUnavailable", "Relevance", "RelevanceOptions", "relevance"]
