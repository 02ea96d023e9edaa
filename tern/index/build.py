"""`tern index`: makes an index hold what a source does, and encodes only what is new."""

import json
import logging
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tern.backbones.pretrained import DEFAULT_MODEL
from tern.data.embeddings import open_embeddings
from tern.data.graphs import graph_origin, had_graphs
from tern.data.precision import is_finer, recorded_precision
from tern.data.store import Store
from tern.errors import TernError
from tern.index.changes import apply, sweep
from tern.index.format import DRAFT, INDEX, SIDES, has_sizes, mend_manifest, read_manifest, segment_folder
from tern.index.gallery import Item
from tern.index.listing import Listing, warn_of_unreachable
from tern.index.mirroring import Mirror
from tern.index.model_copy import adopt_model, load_own_model
from tern.index.segments import Side
from tern.index.shortlist import empty_index
from tern.index.sources import PhotosSource, Source, open_source
from tern.index.version_1 import migrate
from tern.io.files import locate_path, record_path, sole_writer
from tern.models.saving import load_model, model_identity
from tern.runtime.distributed import from_leader, is_leader

log = logging.getLogger(__name__)

_RECOGNITION_SAMPLE = 50


def build_index(listing: Listing, out: Path, run: Path | None, device: torch.device) -> dict[str, Any]:
    """Returns the manifest. An update keeps the index's model."""
    options, path = listing.options, listing.path
    with ExitStack() as stack:
        from_leader(lambda: _claim(out, stack))
        if run is None and INDEX.holds(out):
            model, identity = load_own_model(out, device, options.trust_code), read_manifest(out)["model"]
            model.cut_to(options.dimensions)
        elif run is None and listing.kind == "embeddings" and not open_embeddings(path).setting("model_sha256"):
            raise TernError(f"{path} does not say which model made its vectors. Give that model with --model.")
        else:
            run, held = run or Path(DEFAULT_MODEL), read_manifest(out)["model"] if INDEX.holds(out) else {}
            dimensions = held.get("dimensions") if options.dimensions is None else options.dimensions
            model = load_model(run, device, trust_code=options.trust_code, dimensions=dimensions)
            identity = model_identity(run, model)
        brings_graphs = listing.kind == "store" and Store(path).graphs is not None
        graphs = options.graphs or options.boxes is not None or brings_graphs or had_graphs(INDEX, out)
        earlier, recorded = graph_origin(INDEX, out), from_leader(lambda: recorded_precision(INDEX, out))
        source = open_source(listing, model, identity["sha256"], graphs=graphs, earlier=earlier, recorded=recorded)
        return write_source(source, listing, out, identity)


def _claim(out: Path, stack: ExitStack) -> None:
    stack.enter_context(sole_writer(out))
    mend_manifest(out)
    INDEX.check_replaceable(out)


def write_source(source: Source, listing: Listing, out: Path, identity: dict[str, str]) -> dict[str, Any]:
    """Every rank encodes, and the first writes."""
    if listing.options.factory not in (None, "auto"):
        empty_index(str(listing.options.factory), source.model.width)  # a misspelt one should not cost the encoding
    with ExitStack() as stack:
        update = _Update(source, listing, out, stack)
        for entries in source.images(from_leader(lambda: update.begin(identity))):
            if is_leader():
                update.mirrors["images"].add(entries)
        for entries in source.captions(from_leader(update.plan_captions)):
            if is_leader():
                update.mirrors["captions"].add(entries)
        return from_leader(update.finish)


class _Update:
    def __init__(self, source: Source, listing: Listing, out: Path, stack: ExitStack) -> None:
        self.source, self.listing, self.options, self.out, self.stack = source, listing, listing.options, out, stack
        self.has_tokens = source.model.scorer.uses_tokens

    def begin(self, identity: dict[str, str]) -> list[int]:
        """Returns the places of the images to encode."""
        source, is_new = self.source, not INDEX.holds(self.out)
        self.manifest = adopt_model(self.out, source.model, identity, source.precision, self.options.trust_code)
        if is_new:
            self.stack.push(self._discard_if_refused)
        sweep(self.out)
        sides = {name: self._open(name) for name in SIDES}
        self._open_draft()
        self.files = self.stack.enter_context(ExitStack())
        self.mirrors = {n: Mirror(sides[n], self.out / DRAFT / n, self.has_tokens, self.files) for n in SIDES}
        images = self.mirrors["images"]
        if not self.options.replace:
            self._check_is_same_source()
            self.added = {own for own, (_, item) in images.held.items() if item.is_added}
        else:
            self.added = set()
        images.keep(self.added)
        if anew := bool(images.held) and is_finer(source.precision, self.manifest["precision"]):
            log.info("The index is in %s, so all is encoded again in %s.", self.manifest["precision"], source.precision)
        places = images.plan(source.image_items, source.is_current, source.renewed, self.added, anew)
        if images.copied:
            log.info("Renewed the fields or the place of %d photos.", images.copied)
        if len(places) < len(source.image_items):
            log.info(
                "Kept %d unchanged photos; %d are new or changed.", len(source.image_items) - len(places), len(places)
            )
        return places

    def plan_captions(self) -> list[int]:
        """Once it is known which photos could be read. One that could not stays as it was indexed."""
        source, (images, captions) = self.source, self.mirrors.values()
        if isinstance(source, PhotosSource):
            source.report_unread()
        warn_of_unreachable(self.listing)
        closed = tuple(f"{name}/" for name in self.listing.unreachable)
        out_of_reach = {own for own in images.held if f"{own}/".startswith(closed)} | images.held.keys() & source.unread
        if out_of_reach - images.staying and not self.options.replace:
            log.warning("Kept %d photos as they were indexed, since they cannot be read now.", len(out_of_reach))
            offered = {item.id: item.fields for item in source.image_items if self.listing.kind == "table"}
            for own in sorted(out_of_reach - images.staying):
                row, item = images.held[own]
                fields = offered.get(own, item.fields)
                images.keep([own]) if fields == item.fields else images.copy({row: item._replace(fields=fields)})
        self._check_graphs([images.held[own][1] for own in self.added | out_of_reach if not self.options.replace])
        absent = source.unread.keys() - (set() if self.options.replace else out_of_reach)
        captions.keep(own for own, (_, item) in captions.held.items() if item.image in self.added)

        def renewed(held: Item, offered: Item) -> Item | None:
            return offered if (held.text, held.stamp) == (offered.text, offered.stamp) else None

        return captions.plan(source.caption_items, Item.__eq__, renewed, absent | self.added)

    def finish(self) -> dict[str, Any]:
        source, structure = self.source, self.options.structure(self.manifest)
        rewrites_all = not (self.manifest["generation"] and structure.items() <= self.manifest.items())
        changes = {name: mirror.change(rewrites_all) for name, mirror in self.mirrors.items()}
        self.files.close()
        unread = [item.file for item in source.image_items if item.id in source.unread and item.file]
        manifest = self.manifest | structure | {"graphs": source.graph_origin, "precision": source.precision}
        manifest["photo_folder"] = record_path(source.collection.photo_folder, self.out)
        manifest["fields"] = (self.manifest["fields"] if self.added else {}) | dict(source.kinds)
        manifest |= {"group_field": source.collection.group_field, "id_field": source.collection.id_field}
        manifest["source"] = self.listing.record(self.out, unread)
        if gone := len(self.mirrors["images"].held.keys() - self.mirrors["images"].staying - {*self._offered_ids()}):
            log.info("Removed %d images that the source no longer has.", gone)
        manifest = apply(self.out, manifest, changes, source.model)
        shutil.rmtree(self.out / DRAFT, ignore_errors=True)
        return manifest

    def _offered_ids(self) -> list[str]:
        return [item.id for item in self.source.image_items]

    def _open(self, name: str) -> Side:
        """A damaged side is made again from the source, unless that would lose what `Index.add` has put in."""
        records = self.manifest.get(name, {}).get("segments", [])
        try:
            with INDEX.opening(self.out, RuntimeError):  # how FAISS reports a torn file
                if not all(has_sizes(segment_folder(self.out, name, own), own["sizes"]) for own in records):
                    raise ValueError("a file is cut short or gone")
                if self.manifest["version"] == 1 and records:
                    self.manifest = migrate(self.out, self.manifest, self.source.model)
                return Side.open(self.out, name, self.manifest, self.has_tokens)
        except TernError as error:
            if self.manifest["has_added"] and name == "images" and not self.options.replace:
                raise TernError(
                    f"The index {self.out} is damaged, and holds added photos that {self.listing.path} does not. "
                    "Restore it, or give --replace to make it again without them."
                ) from error
        log.warning("The %s of %s are damaged, so they are encoded again.", name, self.out)
        self.manifest["version"] = INDEX.version
        return Side([], [], [])

    def _open_draft(self) -> None:
        """Rows that an interrupted update left are of no use if they have other graphs or another precision."""
        note, origin = self.out / DRAFT / "origin.json", [self.source.graph_origin, self.source.precision]
        if not (note.exists() and note.read_bytes() == json.dumps(origin).encode()):
            shutil.rmtree(note.parent, ignore_errors=True)
            note.parent.mkdir()
            note.write_bytes(json.dumps(origin).encode())

    def _check_is_same_source(self) -> None:
        held = [item for _, item in self.mirrors["images"].held.values() if not item.is_added]
        if not (before := self.manifest["source"]) or not held:
            return
        path, kind = locate_path(before["path"], self.out), before["kind"]
        if kind in (self.listing.kind, None):
            offered = {item.id: item for item in self.source.image_items}
            sample = [held[n] for n in np.unique(np.linspace(0, len(held) - 1, _RECOGNITION_SAMPLE).astype(int))]
            if path == self.listing.path.resolve():
                return
            alike = sum(own.id in offered and self.source.is_same_image(own, offered[own.id]) for own in sample)
            if 2 * alike >= len(sample):
                log.info("These are the index's own images, in another place.")
                return
        raise TernError(
            f"{self.out} was made from {f'the {kind} {path}' if path else 'another source'}, and indexing the "
            f"{self.listing.kind} {self.listing.path} would drop what it holds. "
            "Give --replace for that, or another --out."
        )

    def _check_graphs(self, kept: list[Item]) -> None:
        if kept and self.source.graph_origin and not self.manifest["graphs"]:
            raise TernError(
                f"Graphs are needed for every photo, and {kept[0].id} was added by a program or cannot be read. "
                "Give --replace to drop such photos, or leave out --graphs."
            )

    def _discard_if_refused(self, failure: type[BaseException] | None, *_: object) -> None:
        """Bad input that was refused before any row was written leaves no empty index behind."""
        if failure is TernError and not any(self.out.glob(f"{DRAFT}/*/")):
            shutil.rmtree(self.out)
