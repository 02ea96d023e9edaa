"""The Hugging Face hub and its cache: which commit a name means, and whether the hub can be reached.

Its client would ask the hub at every load, and try for minutes on a node without a network.
"""

import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tern.errors import TernError
from tern.io.files import replacing_file

log = logging.getLogger(__name__)

REPOSITORY = r"\w[\w.-]*/[\w.-]+"
_SECONDS_FOR_AN_ANSWER = 10


@cache  # so once for a model, whose files are fetched in several goes
def begin_download(repository: str) -> None:
    """Say that a download begins, which should not look like a hang; or refuse at once if it cannot."""
    from huggingface_hub import constants, get_session, hf_hub_url, utils

    try:
        get_session().head(hf_hub_url(repository, "config.json"), timeout=_SECONDS_FOR_AN_ANSWER)
    except Exception as error:  # the hub's HTTP client, and so its errors, differ between versions
        raise TernError(
            f"{repository} is not on disk, and the Hugging Face hub cannot be reached ({type(error).__name__}). "
            "Run `tern fetch` on a machine that reaches it and has the same HF_HOME."
        ) from error
    log.info("Fetching %s from the Hugging Face hub, for this and later commands.", repository)
    if sys.stderr.isatty() and not constants.HF_HUB_DISABLE_PROGRESS_BARS:
        utils.enable_progress_bars()


def is_hub_name(path: Path) -> bool:
    """`owner/name` is one unless the folder `owner` exists, so that a mistyped run is reported as missing rather than
    looked for on the hub. `owner/name@commit` is one unless it exists itself."""
    name, _, commit = path.as_posix().partition("@")
    if not re.fullmatch(REPOSITORY, name) or path.exists():
        return False
    is_pinned = bool(re.fullmatch("[0-9a-f]{40}", commit))
    if commit and not is_pinned and not path.parent.exists():
        raise TernError(f"{path} does not exist. For a commit on the hub, give all 40 of its characters after the @.")
    return is_pinned or not path.parent.exists()


class Commit(NamedTuple):
    """One state of a repository."""

    repository: str
    sha: str
    files: list[str]
    is_latest: bool = False  # whether the hub has just given it for the bare name

    @property
    def name(self) -> str:
        return f"{self.repository}@{self.sha}"

    def download(self, files: Iterable[str]) -> Path:
        """The folder in the cache that holds these files. The hub is asked only for those that it lacks."""
        from huggingface_hub import hf_hub_download

        folder = _cache(self.repository) / "snapshots" / self.sha
        for file in (file for file in files if not (folder / file).is_file()):
            begin_download(self.repository)
            with asking_hub(f"fetch {self.repository}"):
                hf_hub_download(self.repository, file, revision=self.sha)
        if self.is_latest:
            self.make_current()
        return folder

    def make_current(self) -> None:
        """Let the bare name mean this commit. Only once its files are there, so that a broken download loses none."""
        _write(_cache(self.repository) / "refs" / "main", self.sha)


def cached_snapshot(name: str) -> Path | None:
    """The folder in the cache with whichever files of a model for transformers have been downloaded."""
    folder = _cache(name) / "snapshots" / (sha := _cached_sha(name))
    return folder if sha and (folder / "config.json").is_file() else None


def files_on_disk(name: str) -> list[str]:
    """Those that the cache has of `repository` or `repository@commit`."""
    folder = _cache(name) / "snapshots" / (sha := _cached_sha(name))
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()] if sha else []


def find_commit(name: str) -> Commit:
    """The commit that `name` means on this machine: the one it gives, else the cached one, else the latest.

    Its list of files is kept in the cache. Without that, a file that was never downloaded would look like one that
    the repository lacks.
    """
    repository, sha = name.partition("@")[0], _cached_sha(name)
    with suppress(OSError, ValueError):
        return Commit(repository, sha, json.loads(_listing(repository, sha).read_bytes()))
    if not files_on_disk(name):
        return ask_for_commit(f"{repository}@{sha}" if "@" in name else repository)
    return _commit_of_another_program(repository, sha)


def ask_for_commit(name: str) -> Commit:
    """The commit that `name` gives, or else the latest."""
    from huggingface_hub import HfApi

    repository, _, sha = name.partition("@")
    begin_download(repository)
    with asking_hub(f"load the model {name!r}"):
        found = HfApi().model_info(repository, revision=sha or None, timeout=_SECONDS_FOR_AN_ANSWER)
    commit = Commit(repository, str(found.sha), [file.rfilename for file in found.siblings or ()], not sha)
    _write(_listing(repository, commit.sha), json.dumps(commit.files))
    return commit


def forget_current(repository: str) -> None:
    """Have the bare name looked up again when it is next loaded. Cached commits stay."""
    (_cache(repository) / "refs" / "main").unlink(missing_ok=True)


@contextmanager
def asking_hub(aim: str) -> Iterator[None]:
    """For a block of calls to the hub's client: their failure is one line, which says that tern cannot `aim`."""
    try:
        yield
    except TernError:
        raise
    except Exception as error:  # as above
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = getattr(error, "server_message", None) or str(error).strip().partition("\n")[0] or type(error).__name__
        remedy = "Check the name, and that `hf auth login` has a token with the right to do that."
        raise TernError(
            f"Cannot {aim}: {cause.removesuffix('.')}. {remedy if status in (401, 403, 404) else 'Try again.'}"
        ) from error


@cache  # or each look at the name would wait for the hub again
def _commit_of_another_program(repository: str, sha: str) -> Commit:
    """What `hf download` has put in the cache must do where the hub does not answer."""
    try:
        return ask_for_commit(f"{repository}@{sha}")
    except TernError:
        return Commit(repository, sha, files_on_disk(f"{repository}@{sha}"))


def _cache(name: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{name.partition('@')[0].replace('/', '--')}")


def _cached_sha(name: str) -> str:
    current = _cache(name) / "refs" / "main"
    return name.partition("@")[2] or (current.read_text().strip() if current.is_file() else "")


def _listing(repository: str, sha: str) -> Path:
    return _cache(repository) / ".tern" / f"{sha}.json"


def _write(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing_file(file) as draft:
        draft.write_text(text, encoding="utf-8")
