"""Train, evaluate and search with image-text retrieval models.

`load`, `train`, `evaluate`, `export_transformers`, `upload`, `Index`, `create_app`, `TernError` and the module
`tern.parts` are the whole Python interface. The other submodules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tern.errors import TernError
from tern.runtime.allocator import use_huge_pages
from tern.runtime.threads import let_idle_threads_sleep
from tern.version import __version__ as __version__

if TYPE_CHECKING:
    from tern.evaluation.api import evaluate
    from tern.export.transformers import export_transformers
    from tern.export.upload_api import upload
    from tern.index.api import Index
    from tern.models.retriever import load
    from tern.training.api import train
    from tern.web.app import create_app

__all__ = ["Index", "TernError", "create_app", "evaluate", "export_transformers", "load", "train", "upload"]

# Here, since these must come before torch is imported.
let_idle_threads_sleep()
use_huge_pages()

# Imported on first use: torch takes seconds to load, and FAISS must stay out of training and evaluation.
_HOMES = {
    "Index": "tern.index.api",
    "create_app": "tern.web.app",
    "evaluate": "tern.evaluation.api",
    "export_transformers": "tern.export.transformers",
    "load": "tern.models.retriever",
    "train": "tern.training.api",
    "upload": "tern.export.upload_api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tern' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
