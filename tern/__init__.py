"""Train, evaluate and search with image-text retrieval models.

`load`, `Index`, `evaluate` and `TernError` are the whole Python interface; the submodules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tern.errors import TernError

if TYPE_CHECKING:
    from tern.evaluation.metrics import evaluate
    from tern.index.api import Index
    from tern.retriever import load

__version__ = "0.1.0"
__all__ = ["Index", "TernError", "evaluate", "load"]

# Imported on first use: torch takes seconds to load, and FAISS must stay out of training and evaluation.
_HOMES = {"Index": "tern.index.api", "evaluate": "tern.evaluation.metrics", "load": "tern.retriever"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tern' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
