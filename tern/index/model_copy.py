"""An index has its own copy of the model, so that training on cannot change what a query means."""

import logging
from pathlib import Path
from typing import Any

import torch

from tern.errors import TernError
from tern.index.format import INDEX, MODEL, blank_manifest, file_sizes, has_whole_model, read_manifest, write_manifest
from tern.io.files import replacing_folder
from tern.models.dual_encoder import DualEncoder
from tern.models.run import DIGESTS, SavedRun
from tern.models.saving import describe_model, is_stopped, load_model, save_weights, step_of

log = logging.getLogger(__name__)


def load_own_model(index: Path, device: torch.device, trust_code: bool) -> DualEncoder:
    manifest = read_manifest(index)
    try:
        if has_whole_model(index, manifest):
            return load_model(index / MODEL, device, trust_code=trust_code)
    except TernError as error:
        if manifest["model_sizes"] or str(index / MODEL) not in str(error) or "--trust-code" in str(error):
            raise
    raise TernError(
        f"The copy of the model in {index} is damaged. To mend it, run `tern index` again with "
        f"--model {manifest['model']['path']}."
    )


def adopt_model(
    index: Path, model: DualEncoder, identity: dict[str, Any], precision: str | None, trust_code: bool
) -> dict[str, Any]:
    """Begin the index in `precision`, or check that it has this model and mend its copy. Returns its manifest."""
    manifest = read_manifest(index) if INDEX.holds(index) else None
    if manifest and (identity["sha256"] == manifest["model"]["sha256"] or _is_the_copy(index, identity)):
        if (held := manifest["model"].get("dimensions")) != model.dimensions:
            raise TernError(
                f"{index} holds vectors of {held or 'all'} dimensions, not {model.width}. "
                "Leave out --dimensions, or choose a new folder."
            )
        if not _is_whole(index, manifest, trust_code):
            log.warning("The copy of the model in %s is damaged, so it is written again.", index)
            with replacing_folder(index / MODEL) as folder:
                _write_copy(folder, model, manifest["model"])
        return manifest | {"model_sizes": file_sizes(index / MODEL)}
    if manifest and manifest["generation"] is not None:
        own = manifest["model"]
        raise TernError(
            f"{index} was built with the model {own['path']} ({own['sha256']:.12}), not with "
            f"{identity['path']} ({identity['sha256']:.12}). Leave out --model, or choose a new folder."
        )
    INDEX.check_disposable(index)
    with replacing_folder(index) as folder:
        _write_copy(folder / MODEL, model, identity)
        write_manifest(
            folder, blank_manifest(identity) | {"model_sizes": file_sizes(folder / MODEL), "precision": precision}
        )
    return read_manifest(index)


def _is_the_copy(index: Path, identity: dict[str, Any]) -> bool:
    return identity["sha256"] == SavedRun.open(index / MODEL).weights_hash()


def _is_whole(index: Path, manifest: dict[str, Any], trust_code: bool) -> bool:
    if manifest["model_sizes"]:
        return has_whole_model(index, manifest)
    try:  # tern 0.1 noted no sizes
        load_own_model(index, torch.device("cpu"), trust_code)
    except TernError:
        return False
    return True


def _write_copy(folder: Path, model: DualEncoder, identity: dict[str, Any]) -> None:
    """With what the run says of its training, so that an evaluation of the index can say so too."""
    run = model.run
    training = {"finished": not is_stopped(run), "roles": run.roles} if run else {}
    describe_model(folder, model, {"copied_from": identity} | training)
    save_weights(folder, model, step_of(run) if run else None)
    if run and (seen := run.seen_photos()):
        seen.write(folder / DIGESTS)
