"""Finds, downloads and loads the spaCy model that parses captions."""

import importlib.metadata
import importlib.util
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from tern.errors import TernError
from tern.runtime.hub import begin_download

if TYPE_CHECKING:
    from spacy.language import Language

DEFAULT_MODEL = "en_core_web_sm"
HUB_REPOSITORY = f"spacy/{DEFAULT_MODEL}"

_NEEDED_COMPONENTS = ("tagger", "parser", "attribute_ruler", "lemmatizer")
_REMEDY = (
    f"Install it with `python -m spacy download {DEFAULT_MODEL}` or as conda-forge's "
    f"spacy-model-{DEFAULT_MODEL}, or give its folder as `spacy_model`."
)


class ParserUnavailable(TernError):
    """Captions cannot be parsed because there is no usable spaCy model. The message says how to get one."""


@dataclass(frozen=True)
class SpacyModel:
    """A spaCy model on disk. Only `load` imports spaCy, which takes seconds."""

    folder: Path
    name: str  # includes the model's version and spaCy's version

    @property
    def files(self) -> list[Path]:
        return sorted(filter(Path.is_file, self.folder.rglob("*")))

    def load(self) -> "Language":
        import spacy

        try:
            return spacy.load(self.folder, exclude=["ner", "senter"])
        except Exception as error:  # each component's reader fails in its own way
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ParserUnavailable(f"The model in {self.folder} does not load ({cause}). {_REMEDY}") from error


def find_spacy_model(folder_or_package: str | None = None) -> SpacyModel:
    """Find the named model. The default is `DEFAULT_MODEL`, from its installed package or else from the hub."""
    try:
        spacy_version = importlib.metadata.version("spacy")
    except importlib.metadata.PackageNotFoundError:
        raise ParserUnavailable("Parsing texts needs spaCy. Install it with `pip install spacy`.") from None

    if folder_or_package is None:
        root = _package_folder(DEFAULT_MODEL) or _download()
    else:
        root = _package_folder(folder_or_package) or Path(folder_or_package).expanduser()
    # A package keeps its model one level down, in a folder named for the version.
    configs = [*root.glob("config.cfg"), *sorted(root.glob("*/config.cfg"))]
    if not configs:
        raise ParserUnavailable(
            f"Parsing texts needs a spaCy model, and {folder_or_package or root} is none. {_REMEDY}"
        )
    folder = configs[0].parent
    return SpacyModel(folder, f"{_read_name(folder)}, spaCy {spacy_version}")


@cache
def load_parser(folder_or_package: str | None = None) -> "Language":
    """The model that `find_spacy_model` finds, loaded once for all of a process's queries."""
    return find_spacy_model(folder_or_package).load()


def _package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    return Path(spec.origin).parent if spec and spec.origin else None


def _download() -> Path:
    from huggingface_hub import snapshot_download

    with suppress(FileNotFoundError):
        return Path(snapshot_download(HUB_REPOSITORY, ignore_patterns="*.whl", local_files_only=True))
    try:
        begin_download(HUB_REPOSITORY)
        return Path(snapshot_download(HUB_REPOSITORY, ignore_patterns="*.whl"))
    except Exception as error:  # the hub's HTTP client, and so its errors, differ between versions
        raise ParserUnavailable(
            f"Parsing texts needs spaCy's {DEFAULT_MODEL}, which is not installed, and the hub did not give "
            f"{HUB_REPOSITORY} ({type(error.__cause__ or error).__name__}). {_REMEDY}"
        ) from error


def _read_name(folder: Path) -> str:
    """The model's name and version. Refuses one that is not English or lacks a component that the parser needs."""
    try:
        meta = json.loads((folder / "meta.json").read_bytes())
        name = f"{meta['lang']}_{meta['name']} {meta['version']}"
        suitable = meta["lang"] == "en" and set(_NEEDED_COMPONENTS) <= set(meta["pipeline"])
    except (OSError, ValueError, KeyError, TypeError):
        raise ParserUnavailable(f"The model in {folder} has no readable meta.json. {_REMEDY}") from None
    if not suitable:
        raise ParserUnavailable(
            f"Parsing texts needs an English model with a {', '.join(_NEEDED_COMPONENTS)}, such as {DEFAULT_MODEL}; "
            f"{name} is not one. {_REMEDY}"
        )
    return name
