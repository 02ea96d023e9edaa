"""Reads runs of format version 1, in which a model's weights were not grouped by tower."""

from typing import Any, TypeVar

from tern.models.settings import HEADS, REASONING, ZERO_SHOT

T = TypeVar("T")

_ARCHITECTURES = {"reasoning": REASONING, "heads": HEADS, "zero-shot": ZERO_SHOT}
_PREFIXES = {
    "image_tower.": "image.",
    "image_": "image.",
    "vision.": "image.backbone.",
    "text_": "text.",
    "fingerprint": "text.backbone.fingerprint",
    "alignment.region_head.": "image.region_head.",
    "alignment.": "text.",
}


def model_of_version_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """The manifest's `model`, as version 2 writes it."""
    settings = dict(manifest["model"])
    if manifest["architecture"] != "reasoning":  # both follow from the features
        del settings["name"], settings["width"]
    if "imported_from" in manifest["origin"]:
        settings["floor_regions"] = settings["pooling"] != "cls"
    kind = "tern" if settings.get("pooling", "cls") == "cls" else "teran"
    return {"_target_": _ARCHITECTURES[manifest["architecture"]], "kind": kind, **settings}


def renamed(weights: dict[str, T], prefix: str = "") -> dict[str, T]:
    """The weights in their order, under today's names. Those that have such a name already keep it."""

    def new_name(name: str) -> str:
        old = next((old for old in _PREFIXES if name.startswith(prefix + old)), None)
        return name if old is None else prefix + _PREFIXES[old] + name.removeprefix(prefix + old)

    return {new_name(name): tensor for name, tensor in weights.items()}
