"""An index holds a copy of its model, so that training the run further cannot change what a query means."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tern.errors import TernError
from tern.index.format import INDEX, MODEL_FOLDER, file_sizes
from tern.index.manifest import (
    Manifest,
    ModelRecord,
    has_whole_model,
    read_manifest,
    read_manifest_if_any,
    write_manifest,
)
from tern.index.version_1.model_copy import has_unloadable_model, shows_damaged_model
from tern.io.files import replacing_folder
from tern.models.dual_encoder import DualEncoder
from tern.models.run import DIGESTS, SavedRun
from tern.models.saving import describe_model, is_stopped, load_model, save_weights, step_of

log = logging.getLogger(__name__)


def load_model_copy(index: Path, manifest: Manifest, device: torch.device, trust_code: bool) -> DualEncoder:
    if has_whole_model(index, manifest):
        try:
            return load_model(index / MODEL_FOLDER, device, trust_code=trust_code)
        except TernError as error:
            if not shows_damaged_model(error, index, manifest):
                raise
    raise TernError(
        f"The copy of the model in {index} is damaged. To mend it, run `tern index` again, and give it the model "
        f"{manifest.model.path}."
    )


def adopt_model(
    index: Path, model: DualEncoder, identity: ModelRecord, precision: str | None, trust_code: bool
) -> Manifest:
    """Create an empty index for `model`, or check that the existing one has that model. Returns the manifest."""
    manifest = read_manifest_if_any(index)
    if manifest and _has_model(index, manifest, identity):
        if manifest.model.dimensions != model.dimensions:
            raise TernError(
                f"{index} holds vectors of {manifest.model.dimensions or 'all'} dimensions, not {model.width}. "
                "Leave out `dimensions`. To change them, give this index as the source, with `model` and a new `out`."
            )
        if not has_whole_model(index, manifest) or has_unloadable_model(index, manifest, trust_code):
            log.warning("The copy of the model in %s is damaged, so it is written again.", index)
            with replacing_folder(index / MODEL_FOLDER) as folder:
                _write_copy(folder, model, manifest.model)
        return replace(manifest, model_sizes=file_sizes(index / MODEL_FOLDER))

    if manifest and manifest.generation is not None:
        raise TernError(
            f"{index} was built with the model {manifest.model.path} ({manifest.model.sha256:.12}), not with "
            f"{identity.path} ({identity.sha256:.12}). Leave out `model`. To move to that model with all that the "
            "index holds, give the index as the source, and a new `out`."
        )
    INDEX.check_disposable(index)
    with replacing_folder(index) as folder:
        _write_copy(folder / MODEL_FOLDER, model, identity)
        sizes = file_sizes(folder / MODEL_FOLDER)
        write_manifest(folder, Manifest(model=identity, model_sizes=sizes, precision=precision))
    return read_manifest(index)


def _has_model(index: Path, manifest: Manifest, identity: ModelRecord) -> bool:
    """Whether `identity` is that of the model that the index was built with, or of the index's copy of it."""
    if identity.sha256 == manifest.model.sha256:
        return True
    return identity.sha256 == SavedRun.open(index / MODEL_FOLDER).weights_hash()


def _write_copy(folder: Path, model: DualEncoder, identity: ModelRecord) -> None:
    """The copy includes the run's training metadata, so that an evaluation of the index can report it too."""
    run = model.run
    description: dict[str, Any] = {"copied_from": identity.as_json()}
    if run:
        description |= {"finished": not is_stopped(run), "roles": run.roles}
    describe_model(folder, model, description)
    save_weights(folder, model, step_of(run) if run else None)
    seen_photos = run.seen_photos() if run else None
    if seen_photos:
        seen_photos.write(folder / DIGESTS)
