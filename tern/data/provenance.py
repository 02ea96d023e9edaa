"""Which pretrained weights made a store, a run or an index, as their manifests record it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tern.io.files import relative_path


@dataclass(frozen=True)
class Weights:
    """Tells the weights of a pretrained model from any others under its name."""

    sha256: str
    revision: str | None = None  # the commit, for a model from the hub
    folder: Path | None = None  # for a local model: where it lies if it has moved along with the manifest


def record_weights(models: Mapping[str, Weights], holder: Path) -> dict[str, Any]:
    """The entry `pretrained` of a manifest in the folder `holder`, from each model's name."""
    records = {}
    for name, weights in models.items():
        folder = weights.folder and (Path(name) if Path(name).is_dir() else weights.folder)
        relative = folder and relative_path(folder, holder)
        records[name] = {"sha256": weights.sha256, "revision": weights.revision, "relative": relative}
    return records


def recorded_weights(manifest: Mapping[str, Any], holder: Path) -> dict[str, Weights]:
    """The reverse. Empty for a manifest of tern 0.1."""
    return {
        name: Weights(own["sha256"], own["revision"], own["relative"] and (holder / own["relative"]).resolve())
        for name, own in manifest.get("pretrained", {}).items()
    }
