"""Where an evaluation's figures came from."""

import hashlib
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from tern import __version__
from tern.evaluation.models import Model

_LIBRARIES = ("numpy", "torch", "transformers")  # spaCy's is part of the SPICE relevance's name


def origin_of(models: Sequence[Model], data: dict[str, str]) -> dict[str, Any]:
    """`origin` in metrics.json."""
    versions = {"tern": __version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in _LIBRARIES}
    return {"models": [model.origin for model in models], "data": data, "versions": versions}


def identity_of(origin: Mapping[str, Any]) -> dict[str, str]:
    """`model` in metrics.json. An ensemble has its members' paths, and a hash of their hashes."""
    paths, hashes = ([model[key] for model in origin["models"]] for key in ("path", "sha256"))
    joint = hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()
    return {"path": " + ".join(paths), "sha256": joint}


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys.

    >>> flattened({"optim": {"lr": 0.1}, "seed": 0})
    {'optim.lr': 0.1, 'seed': 0}
    """
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
