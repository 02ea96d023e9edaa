"""Exports a fine-tuned run as a plain CLIP or SigLIP model, for transformers and sentence-transformers.

See docs/model-export.md.
"""

import logging
import os
import shutil
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from tern.backbones.clip_like import load_dual_encoder
from tern.backbones.deferred import full_network
from tern.backbones.pretrained import load_pretrained, quiet_transformers
from tern.backbones.weights import extractor_source
from tern.errors import TernError
from tern.export.transformers_obstacles import why_not_plain
from tern.export.transformers_processor import plain_image_processor, plain_tokenizer, write_sentence_transformers_files
from tern.io.manifest import FolderFormat
from tern.models.dual_encoder import DualEncoder
from tern.models.retriever import Retriever
from tern.models.run import SavedRun, find_model
from tern.models.saving import is_stopped, load_model, step_of

log = logging.getLogger(__name__)

_CONTENTS = (
    "config.json",
    "model.safetensors",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "spiece.model",
    "added_tokens.json",
    "modules.json",
    "sentence_bert_config.json",
)
PLAIN_MODEL = FolderFormat(kind="export", version=1, made_by="`tern export --transformers`", contents=_CONTENTS)
_TOLERANCE = 1e-4
_PROBES = ["A Red dog on a BOAT.", "a tree", "Café & 漢字"]


def export_transformers(run: str | os.PathLike[str], out: str | os.PathLike[str]) -> None:
    """Write a run of `experiment=finetune` to the folder `out`, as a plain CLIP or SigLIP model with its processor.

    `run` is a run's folder, one of its checkpoints, or its name on the Hugging Face hub. A run that has more than the
    pretrained model's own weights is refused. Nothing is written unless transformers reproduces the run's vectors.
    """
    saved = find_model(Path(run))
    if isinstance(saved, str):
        raise TernError(f"{run} is a pretrained model already. Give a run of experiment=finetune.")
    obstacle = why_not_plain(saved)
    if obstacle:
        raise TernError(f"{run} cannot be a plain CLIP or SigLIP model. {obstacle}")
    if Path(out).resolve() == Path(extractor_source(saved.features)):
        raise TernError(f"{out} is the model that {run} was fine-tuned from, and still needs. Choose a new folder.")
    with PLAIN_MODEL.replacing(Path(out)) as folder:
        difference = write_plain_model(saved, folder)
    log.info("Wrote %s. In transformers, its vectors were within %.0e of the run's.", out, difference)
    if step_of(saved) == 0 and not is_stopped(saved):  # loading has already given a stopped run's step
        log.warning("These are the weights that %s started with, since no step beat them on validation.", run)


@torch.no_grad()
def write_plain_model(run: SavedRun, folder: Path, **config: Any) -> float:
    """Fill `folder`, for a run that `why_not_plain` accepts. Any `config` is added to the model's config.json.

    Returns the largest difference between the vectors of the written model and of the run.
    """
    model = load_model(run.weights, torch.device("cpu"))
    _save(model, folder, config)
    difference = _largest_difference(model, folder)
    if not difference <= _TOLERANCE:  # also true of NaN
        raise TernError(
            f"In transformers, this run's vectors would differ by {difference:.2g}, where {_TOLERANCE} is allowed. "
            "Use the run through `tern.load`."
        )
    PLAIN_MODEL.write(folder, {"run_sha256": run.weights_hash()})
    return difference


def _save(model: DualEncoder, folder: Path, config: dict[str, Any]) -> None:
    pretrained = extractor_source(model.features)
    text: Any = full_network(model.text.backbone)
    merged = _merged_model(pretrained, model.image.backbone.network, text)
    merged.config.update(config)
    image_processor = plain_image_processor(pretrained)
    tokenizer = plain_tokenizer(pretrained, text.tokenizer, text.padded_length, image_processor)
    try:
        with quiet_transformers():
            for component in (merged, image_processor, tokenizer):
                component.save_pretrained(folder)
    except Exception as error:  # safetensors and tokenizers report a full disk with errors of their own
        raise OSError(f"Cannot write the model to {folder}: {error}") from error
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # safetensors lets only the owner read it
    write_sentence_transformers_files(folder, text.padded_length)


def _merged_model(pretrained: str, image: Any, text: Any) -> Any:
    """transformers' whole model, with the weights of the run's two backbones, whose adapters are merged already."""
    merged, _ = load_dual_encoder(pretrained)
    tuned_modules = {"vision_model": image.model, "text_model": text.model}
    if hasattr(merged, "visual_projection"):  # SigLIP's projections are inside those two
        tuned_modules |= {"visual_projection": image.projection, "text_projection": text.projection}
    for name, tuned in tuned_modules.items():
        module = merged.get_submodule(name)
        # Attributes lead through peft's wrappers to the merged weights, whereas `state_dict` would rename them.
        module.load_state_dict({key: attrgetter(key)(tuned) for key in module.state_dict()}, assign=True)
    return merged


def _largest_difference(model: DualEncoder, folder: Path) -> float:
    """Compare the run with the folder as transformers loads it, on a few texts and a photo of noise."""
    from transformers import AutoProcessor  # slow to import

    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 120, 3), dtype=np.uint8))
    inputs = load_pretrained(AutoProcessor, str(folder))(text=_PROBES, images=[photo], return_tensors="pt")
    written, _ = load_dual_encoder(str(folder))
    found = written(**inputs)
    retriever = Retriever(model, "fp32")
    expected = torch.cat([retriever.encode_texts(_PROBES).vectors, retriever.encode_images([photo]).vectors])
    return float((torch.cat([found.text_embeds, found.image_embeds]) - expected).abs().max())
