"""Pushes a trained run to the Hugging Face hub, without this machine's paths, so that others can load it by name.

A run that can be a plain CLIP or SigLIP model is pushed as that too, for transformers and sentence-transformers.
"""

import json
import logging
import re
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo

from tern.errors import TernError, abridge
from tern.evaluation.origin import flattened
from tern.export.hub_card import model_card
from tern.export.transformers import PLAIN_MODEL, write_plain_model
from tern.export.transformers_obstacles import why_not_plain
from tern.models.run import (
    DIGESTS,
    RUN,
    RUN_SUBFOLDER,
    RUN_SUBFOLDER_KEY,
    TEXT_FILES,
    WEIGHTS,
    SavedRun,
    files_needed_to_load,
    find_model,
    run_prefix,
)
from tern.models.saving import is_stopped
from tern.runtime.hub import REPOSITORY, asking_hub, look_up_commit

log = logging.getLogger(__name__)


def push_run(run: Path, repository: str, evaluation: Path | None, public: bool) -> str:
    """Commit the run's best weights, with a card made from `evaluation`. Returns `user/name@commit`."""
    if not re.fullmatch(REPOSITORY, repository):
        raise TernError(f"{repository!r} is no name for a repository. Give it as user/name.")
    saved = find_model(run)
    if isinstance(saved, str):
        raise TernError(f"{run} is a pretrained model. Give a run, from `tern train` or `tern import`.")
    if saved.weights.name != WEIGHTS:
        raise TernError(f"{run} is a checkpoint. Give its run, {saved.folder}, whose best weights are then pushed.")
    published = _without_paths(saved)
    obstacle = why_not_plain(saved)
    card = model_card(published, repository, evaluation, is_plain=obstacle is None)
    with TemporaryDirectory() as scratch:
        files = _files(published)
        if obstacle is None:
            files = _with_plain_model(files, saved, Path(scratch))
        commit = _commit(repository, files | {"README.md": card.encode()}, public)

    try:
        look_up_commit(repository).make_current()
    except TernError as error:
        log.warning("The run was pushed, but here %s may mean an earlier commit. %s", repository, error)
    if obstacle:
        log.info("Only tern loads this run, since it cannot be a plain CLIP or SigLIP model. %s", obstacle)
    if saved.model.get("hubness"):
        log.warning("For its hubness correction, the pushed run holds the vectors of training captions and photos.")
    if published.features.extractor != saved.features.extractor:
        log.warning(
            "%s is a folder on this machine. To load the run with tern, others need a copy of it in TERN_MODELS.",
            saved.features.extractor,
        )
    return f"{repository}@{commit}"


def _with_plain_model(run_files: dict[str, Path | bytes], run: SavedRun, folder: Path) -> dict[str, Path | bytes]:
    """The files of a repository with the plain model, which is written to `folder`, at its top and the run below it."""
    write_plain_model(run, folder, **{RUN_SUBFOLDER_KEY: RUN_SUBFOLDER})
    plain_files = {name: folder / name for name in PLAIN_MODEL.contents if (folder / name).exists()}
    return {f"{RUN_SUBFOLDER}/{name}": content for name, content in run_files.items()} | plain_files


def _commit(repository: str, files: dict[str, Path | bytes], public: bool) -> str:
    """Replace what an earlier push left in the repository with these files. Returns the new commit's hash."""
    hub = HfApi()
    with asking_hub(f"push to {repository}"):
        hub.create_repo(repository, private=not public, exist_ok=True)
        before = hub.model_info(repository)
        existing = [file.rfilename for file in before.siblings or () if file.rfilename != ".gitattributes"]
        _check_replaceable(hub, before, existing, public)
        changes: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, content) for name, content in files.items()),
            *(CommitOperationDelete(name) for name in _pushed_earlier(existing) if name not in files),
        ]
        # With its parent named, the commit fails if another has come since the check.
        commit = hub.create_commit(repository, changes, commit_message="Push a tern run", parent_commit=before.sha)
        if public and before.private:
            hub.update_repo_settings(repository, private=False)
    return commit.oid


def _pushed_earlier(existing: list[str]) -> list[str]:
    """Those of a repository's files that a push wrote, as opposed to any that its owner has added."""
    prefix = run_prefix(existing)
    if prefix is None:
        return []
    plain_files = [name for name in existing if name in PLAIN_MODEL.contents] if prefix else []
    return files_needed_to_load(existing, prefix) + plain_files


def _check_replaceable(hub: HfApi, repository: ModelInfo, existing: list[str], public: bool) -> None:
    """Refuse a repository that holds something other than a run, or is public when that was not asked for."""
    name = repository.id
    prefix = run_prefix(existing)
    with TemporaryDirectory() as scratch:
        if prefix is not None:
            hub.hf_hub_download(name, f"{prefix}run.json", revision=repository.sha, local_dir=scratch)
        if existing and not RUN.holds(Path(scratch, prefix or "")):
            raise TernError(
                f"{name} holds {abridge(existing, 3)}, and is not a tern run. Choose a new or empty repository."
            )
    if not (public or repository.private):
        raise TernError(
            f"{name} is public. Give `public=True` to publish this run there, or choose another repository."
        )


def _without_paths(run: SavedRun) -> SavedRun:
    """The run as others get it. A local model is left its folder's name and its hash, by which TERN_MODELS finds it."""

    def portable(name: str) -> str:
        return f"/{PureWindowsPath(name).name}" if _is_absolute(name) else name

    model = dict(run.model)
    extractor = run.features.extractor
    text_model = model.get("text_model")  # only a label, since the run holds its text encoder
    if text_model and (Path(text_model).exists() or not re.fullmatch(rf"{REPOSITORY}(@\w+)?", text_model)):
        model["text_model"] = re.sub(r"[^\w@.-]", "_", PureWindowsPath(text_model).name).lstrip(".-") or "local"
    for key, value in flattened(model, "model.").items():
        values = value if isinstance(value, list) else [value]
        if any(isinstance(item, str) and _is_absolute(item) for item in values):
            raise TernError(
                f"{key} is {value}, a path that others do not have. Put a name on the hub in its place in "
                f"{run.folder / 'run.json'}."
            )
    # The extractor comes last, to prevail over another folder of its name.
    names = sorted(run.pretrained, key=lambda name: name == extractor)
    pretrained = {portable(name): run.pretrained[name] for name in names}
    features = replace(run.features, extractor=extractor and portable(extractor))
    origin = {key: value for key, value in run.origin.items() if key not in ("copied_from", "fixed_settings")}
    origin["finished"] = not is_stopped(run)
    return run._replace(model=model, features=features, origin=origin, pretrained=pretrained)


def _files(run: SavedRun) -> dict[str, Path | bytes]:
    """What loading needs, by its path in the repository."""
    pretrained = {
        name: {"sha256": weights.sha256, "revision": weights.revision, "relative": None}
        for name, weights in run.pretrained.items()
    }
    with TemporaryDirectory() as scratch:
        fields = {"model": run.model, "features": run.features.record, "origin": run.origin, "pretrained": pretrained}
        RUN.write(Path(scratch), fields | {"dimensions": run.dimensions})
        files: dict[str, Path | bytes] = {"run.json": Path(scratch, "run.json").read_bytes(), WEIGHTS: run.weights}
    if (run.folder / DIGESTS).exists():
        files[DIGESTS] = run.folder / DIGESTS
    with RUN.opening(run.folder):
        for file in sorted((run.folder / TEXT_FILES).rglob("[!.]*")):
            name = file.relative_to(run.folder).as_posix()
            if file.name in ("config.json", "tokenizer_config.json"):
                files[name] = json.dumps(json.loads(file.read_bytes(), object_hook=_without_sources), indent=2).encode()
            elif file.is_file():
                files[name] = file
    return files


def _without_sources(settings: dict[str, Any]) -> dict[str, Any]:
    """A config without the paths from which it was read, which some versions of transformers note in it."""
    return {
        key: value
        for key, value in settings.items()
        if not (key.endswith(("name_or_path", "_file")) and isinstance(value, str))
    }


def _is_absolute(name: str) -> bool:
    """On any system, since a run may come from another."""
    return bool(re.match(r"[/\\]\S|[A-Za-z]:[/\\]", name))
