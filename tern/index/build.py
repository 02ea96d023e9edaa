"""Writes or updates an index. See docs/formats.md.

Each build writes a new generation beside the current one, and then points `index.json` at it. So a reader sees
one generation or the other, and the rows of a build that died can still be reused.
"""

import logging
import shutil
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tern.backbones.pretrained import DEFAULT_MODEL
from tern.data.embeddings import open_embeddings
from tern.data.graphs import graph_origin, had_graphs
from tern.data.store import STORE, Store, record_folder
from tern.errors import TernError
from tern.index.format import INDEX
from tern.index.gallery import Entries, Gallery, GalleryWriter
from tern.index.sentences import stock_sentences
from tern.index.shortlist import default_factory, empty_index, filled_index, write_index
from tern.index.sources import Source, open_source
from tern.index.tuning import tune
from tern.io.files import flush_to_disk, replacing_folder, sole_writer
from tern.models.dual_encoder import DualEncoder
from tern.models.inputs import TextInputs
from tern.models.run import SavedRun
from tern.models.saving import describe_model, load_model, model_identity, save_weights
from tern.runtime.distributed import from_leader

log = logging.getLogger(__name__)

TERAN_SHORTLIST, TERN_SHORTLIST = 100, 10
_TUNING_QUERIES = 1000
_SECONDS_BETWEEN_COMMITS = 30.0


@dataclass(frozen=True, kw_only=True)
class IndexOptions:
    factory: str | None = None  # a FAISS factory string; chosen by size if None
    recall: float = 0.95
    graphs: bool = False
    boxes: Path | None = None  # true boxes for the graphs
    trust_code: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.recall <= 1:
            raise TernError(f"recall must be above 0 and at most 1; got {self.recall!r}.")


def shortlist_length(model: DualEncoder) -> int:
    """How many candidates a search takes from FAISS at least, and so the depth at which recall is measured."""
    return TERAN_SHORTLIST if model.scorer.uses_tokens else TERN_SHORTLIST


def build_index(path: Path, out: Path, run: Path | None, options: IndexOptions, device: torch.device) -> dict[str, Any]:
    """Index photos, a store or exported embeddings, and return the manifest. An update keeps the index's model."""
    if run is None and path.is_file() and not INDEX.holds(out) and not open_embeddings(path).setting("model_sha256"):
        raise TernError(f"{path} does not say which model made its vectors. Give that model with --model.")
    run = run or (out / "model" if INDEX.holds(out) else Path(DEFAULT_MODEL))
    model = load_model(run, device, trust_code=options.trust_code)
    identity = model_identity(run, model)
    brings_graphs = STORE.holds(path) and Store(path).graphs is not None
    graphs = options.graphs or options.boxes is not None or brings_graphs or had_graphs(INDEX, out)
    source = open_source(
        path, model, identity["sha256"], graphs=graphs, boxes=options.boxes, earlier=graph_origin(INDEX, out)
    )
    return write_generation(source, out, model, identity, options)


def write_generation(
    source: Source, out: Path, model: DualEncoder, identity: dict[str, str], options: IndexOptions
) -> dict[str, Any]:
    empty_index(options.factory or "Flat", model.width)  # a misspelt factory should not cost the encoding
    with ExitStack() as stack:
        draft = _Draft(stack, out, model)
        from_leader(partial(draft.open, identity))
        for entries in source.images(draft.earlier):
            draft.add("images", entries)
        for entries in source.captions():
            draft.add("captions", entries)
        return from_leader(partial(draft.finish, source, options))


class _Draft:
    """A generation that is not finished yet. It is opened on the first rank alone."""

    def __init__(self, stack: ExitStack, out: Path, model: DualEncoder) -> None:
        self.stack, self.out, self.model = stack, out, model
        self.folder: Path | None = None
        self.earlier: list[Gallery] = []
        self.writers: dict[str, GalleryWriter] = {}
        self.last_commit = time.monotonic()

    def open(self, identity: dict[str, str]) -> None:
        self.stack.enter_context(sole_writer(self.out))
        INDEX.check_replaceable(self.out)
        self.identity = self._adopt(identity)
        self.files = self.stack.enter_context(ExitStack())
        generations = self._generations()
        for number in generations:
            with suppress(OSError, ValueError, EOFError, IndexError):  # a build that died before it saved a row
                self.earlier.append(self._gallery(self.out / f"generation-{number}", "images"))
        self.number = max(generations, default=0) + 1
        self.folder = self.out / f"generation-{self.number}"

    def add(self, side: str, entries: Entries) -> None:
        if self.folder is None:
            return
        if not entries.encoding.vectors.isfinite().all():
            raise TernError(f"The model gives vectors that are not finite, near {entries.items[0].id}.")
        if side not in self.writers:
            self.writers[side] = GalleryWriter(self.folder / side, self.files)
        self.writers[side].add(entries)
        if time.monotonic() - self.last_commit > _SECONDS_BETWEEN_COMMITS:
            self.writers[side].commit()
            self.last_commit = time.monotonic()

    def finish(self, source: Source, options: IndexOptions) -> dict[str, Any]:
        assert self.folder is not None
        for writer in self.writers.values():
            writer.commit()
        self.files.close()
        self.earlier.clear()
        galleries = {side: self._gallery(self.folder, side) for side in self.writers}
        manifest = {"generation": self.number, "model": self.identity, "graphs": source.graph_origin}
        manifest["photo_folder"] = record_folder(source.photo_folder, self.out)
        manifest |= {side: self._write_shortlist(self.folder, side, galleries, options) for side in galleries}
        INDEX.write(self.out, manifest)
        self.folder = None
        for number in set(self._generations()) - {self.number}:
            shutil.rmtree(self.out / f"generation-{number}", ignore_errors=True)  # Windows keeps what is open
        return manifest

    def _adopt(self, identity: dict[str, str]) -> dict[str, str]:
        """Begin the folder with its own copy of the model, so that training on cannot change what a query means."""
        if INDEX.holds(self.out):
            with INDEX.opening(self.out) as manifest:
                own = manifest["model"]
                if identity["sha256"] in (own["sha256"], SavedRun.open(self.out / "model").weights_hash()):
                    return own
                if manifest["generation"] is not None:
                    raise TernError(
                        f"{self.out} was built with the model {own['path']} ({own['sha256']:.12}), not with "
                        f"{identity['path']} ({identity['sha256']:.12}). Leave out --model, or choose a new folder."
                    )
        INDEX.check_disposable(self.out)
        with replacing_folder(self.out) as folder:
            describe_model(folder / "model", self.model, {"copied_from": identity})
            save_weights(folder / "model", self.model)
            INDEX.write(folder, {"generation": None, "model": identity})
        self.stack.push(self._discard_if_refused)
        return identity

    def _discard_if_refused(self, failure: type[BaseException] | None, *_: object) -> None:
        """Bad input that was refused before any row was written leaves no empty index behind."""
        if failure is TernError and not self._generations():
            shutil.rmtree(self.out)

    def _generations(self) -> list[int]:
        return sorted(int(folder.name.partition("-")[2]) for folder in self.out.glob("generation-[0-9]*"))

    def _gallery(self, generation: Path, side: str) -> Gallery:
        return Gallery(generation / side, has_tokens=self.model.scorer.uses_tokens)

    @torch.no_grad()
    def _queries(self, side: str, galleries: dict[str, Gallery]) -> tuple[str, np.ndarray]:
        """What kind of queries this side will get, and a sample of them, [queries, width]."""
        other = "captions" if side == "images" else "images"
        if other in galleries:
            vectors = galleries[other].vectors
            rows = np.random.default_rng(0).choice(len(vectors), min(len(vectors), _TUNING_QUERIES), replace=False)
            return other, vectors[rows].astype(np.float32)
        texts = TextInputs(self.model, stock_sentences(_TUNING_QUERIES))
        parts = (texts.encode(texts.read(rows)) for rows in np.split(np.arange(_TUNING_QUERIES), 10))
        return "stock sentences", torch.cat([self.model.for_search(part).vectors for part in parts]).numpy()

    def _write_shortlist(
        self, generation: Path, side: str, galleries: dict[str, Gallery], options: IndexOptions
    ) -> dict[str, Any]:
        vectors, target, file = galleries[side].vectors, options.recall, generation / side / "shortlist.faiss"
        factory = options.factory or default_factory(*vectors.shape)
        index, facts = filled_index(factory, vectors), {"count": len(vectors), "factory": factory}
        if factory != "Flat":
            (kind, sample), depth = self._queries(side, galleries), shortlist_length(self.model)
            tuning = tune(index, vectors, sample, depth, target)
            facts |= asdict(tuning) | {"depth": depth, "queries": kind}
            if tuning.recall < target:
                log.warning("The %s' shortlist reaches a recall of %.3f, short of %g.", side, tuning.recall, target)
        write_index(index, file)
        flush_to_disk(file)
        return facts
