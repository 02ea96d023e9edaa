"""Says why a run cannot be exported as a plain CLIP or SigLIP model, and which settings would avoid that."""

from tern.backbones.clip import ClipFamily
from tern.backbones.family import family_of
from tern.backbones.siglip import SiglipFamily
from tern.backbones.weights import extractor_source
from tern.models.run import SavedRun
from tern.models.settings import HEADS, PARTS, HeadSettings, architecture_settings, is_same_architecture
from tern.runtime.targets import TARGET


def why_not_plain(run: SavedRun) -> str | None:
    """The reason and the remedy, as sentences. None if the run has only the pretrained model's own weights."""
    if not is_same_architecture(run.model[TARGET], HEADS):
        architecture = run.model[TARGET].rpartition(".")[2]
        return (
            f"Its architecture, {architecture}, has layers of its own, as TERN and TERAN do over regions. "
            "Train with experiment=finetune."
        )
    extras = _extras(run)
    if extras:
        listed = "; ".join(f"{extra} (avoid with {setting})" for extra, setting in extras.items())
        return f"Such a model has no place for its {listed}. Train a new run of experiment=finetune that way."
    if run.dimensions:
        return f"It is an index's copy of a run, cut to {run.dimensions} dimensions. Give the run itself."
    if type(family_of(extractor_source(run.features))) not in (ClipFamily, SiglipFamily):
        return (
            f"It was trained from {run.features.extractor}, which is not transformers' CLIP or SigLIP. "
            "Train with one of those as model.pretrained."
        )
    return None


def _extras(run: SavedRun) -> dict[str, str]:
    """What the run adds to its pretrained model, each with the setting that leaves it out."""
    arguments = {key: value for key, value in architecture_settings(run.model).items() if key != TARGET}
    settings = HeadSettings.of(arguments, "model")
    extras = {f"custom {part.replace('_', ' ')}": f"no model.{part}" for part in PARTS if run.model.get(part)}
    if settings.vector_heads:
        extras["heads on the single vectors"] = "model.vector_heads=false"
    if settings.hubness:
        extras["hubness correction"] = "model.hubness=0"
    if settings.pooling != "cls":
        extras["scores of words and regions"] = "model=tern"
    if settings.rotate:
        extras["rotation for loss.dimensions"] = "+model.rotate=false"
    return extras
