"""`tern export --out`: checks what is to be encoded and how, and writes it to a file or a folder."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tern.errors import TernError, check_choice, check_exists
from tern.io.urls import is_url

if TYPE_CHECKING:  # imports torch, which takes seconds
    from tern.export.sources import ExportSource

_FILE_SUFFIXES = (".npz", ".parquet")


@dataclass(frozen=True, kw_only=True)
class VectorOptions:
    """The command's options, each None or False where it is not given."""

    reading: dict[str, Any]  # how to read the source, by the names of `SourceSettings`
    model: Path | None
    split: str | None
    tokens: bool | None
    no_captions: bool
    precision: str | None
    dimensions: int | None
    devices: int | None
    replace: bool
    trust_code: bool

    @property
    def describes_source(self) -> bool:
        return any(self.reading.values()) or self.split not in (None, "all")


def export_vectors(source: Path, out: str, options: VectorOptions) -> None:
    """`out` is as it was typed, since a slash at its end makes it a folder."""
    from tern.data.export_folder import is_export_folder
    from tern.data.precision import check_precision

    if is_url(out):  # it would become a folder, named after any password in it
        raise TernError("--out takes a path, not a URL. For a database, give --to, --url and --collection.")
    target = Path(out)
    is_folder = out.endswith(("/", os.sep)) or not target.suffix or is_export_folder(target)
    if not is_folder and target.suffix not in _FILE_SUFFIXES:
        raise TernError(f"--out takes a folder, such as vectors/, or a .npz file or a .parquet file; got {out}.")
    if not is_folder and (options.no_captions or options.precision or options.replace):
        raise TernError(
            "--no-captions, --precision and --replace are for a folder. Leave them out, or give --out DIR/."
        )
    check_choice("split", options.split or "test", ("train", "val", "test", "all"))
    check_precision(options.precision)
    check_exists("SOURCE", source)
    if is_folder and source.resolve().is_relative_to(target.resolve()):
        raise TernError(f"{source} cannot be exported to a folder that holds it. Choose another --out.")

    kind = _kind_of(source)
    if kind in ("An index", "An export"):
        _copy(source, kind, target, is_folder, options)
        return
    if options.model is None:
        raise TernError(f"Give the model that is to encode {source}, as --model RUN or --model siglip2.")
    from tern.models.run import find_model

    find_model(options.model)
    if is_folder and kind is None:
        _encode_to_folder(source, options.model, target, options)
    else:
        _encode_in_order(source, kind is not None, options.model, target, is_folder, options)


def _kind_of(source: Path) -> str | None:
    """What a message calls one of tern's own folders. None for any other source."""
    from tern.data.export_folder import EXPORT_FOLDER, is_export_folder
    from tern.data.sources import is_store
    from tern.data.store import STORE
    from tern.index.format import INDEX

    # By the manifest's name too, so that a damaged one is reported as that.
    for name, kind, is_one in (
        ("A store", STORE, is_store(source)),
        ("An index", INDEX, INDEX.holds(source) or (source / "index.json").is_file()),
        ("An export", EXPORT_FOLDER, is_export_folder(source)),
    ):
        if is_one:
            kind.check(source)
            return name
    return None


def _copy(source: Path, kind: str, out: Path, is_folder: bool, options: VectorOptions) -> None:
    if options.describes_source:
        raise TernError(f"{kind} is exported whole. Leave out --split, --images and the names of fields.")
    if options.model or options.devices or options.dimensions or options.precision:
        raise TernError(
            f"{kind} holds its vectors already. Leave out --model, --devices, --dimensions and --precision."
        )
    from tern.export.sources import open_encoded

    _write(open_encoded(source, options.trust_code), out, is_folder, options)


def _encode_to_folder(source: Path, run: Path, out: Path, options: VectorOptions) -> None:
    """The source is read as `tern index` reads it, and each rank writes what it encodes."""
    from tern.data.settings import SourceSettings

    reading = dict(options.reading)
    if reading["catalogue"] or reading["weight_field"]:
        raise TernError("A folder holds no pairs, so leave out --catalogue and --weight-field. Export the catalogue.")
    id_field = reading.pop("id_field")  # here the source's own, and not a catalogue's
    settings = SourceSettings.of(reading)
    settings.check_paths()

    from tern.export.folder.job import FolderOptions, encode_to_folder
    from tern.runtime.launch import on_devices

    folder_options = FolderOptions(
        overrides=replace(settings.overrides, id_field=id_field),
        split=options.split or "all",
        tokens=options.tokens,
        captions=not options.no_captions,
        precision=options.precision,
        dimensions=options.dimensions,
        replace=options.replace,
        trust_code=options.trust_code,
    )
    with on_devices(options.devices) as device:
        encode_to_folder(source, run, out, folder_options, device)


def _encode_in_order(
    source: Path, is_store: bool, run: Path, out: Path, is_folder: bool, options: VectorOptions
) -> None:
    """The ranks take turns with the batches, and rank 0 writes them."""
    from tern.data.settings import SourceSettings
    from tern.data.sources import is_photo_folder, open_images

    if options.precision:
        raise TernError("A store is encoded in fp32. Leave out --precision, or export its photos.")
    settings = SourceSettings.of(options.reading)
    settings.check_paths()
    is_photos = not is_store and not options.describes_source and is_photo_folder(source)
    images = None if is_photos else open_images(source, settings.overrides, settings.catalogue_table)

    from tern.export.sources import from_photos, from_split
    from tern.runtime.launch import on_devices

    split = options.split or ("all" if is_folder else "test")
    with on_devices(options.devices) as device:
        if images is None:
            encoded = from_photos(source, run, device, options.trust_code, options.dimensions)
        else:
            encoded = from_split(images, split, run, device, options.trust_code, options.dimensions)
        _write(encoded, out, is_folder, options)


def _write(source: "ExportSource", out: Path, is_folder: bool, options: VectorOptions) -> None:
    if is_folder:
        from tern.export.folder.job import copy_to_folder

        copy_to_folder(source, out, tokens=options.tokens, captions=not options.no_captions, replace=options.replace)
    else:
        from tern.export.embeddings import export_embeddings

        export_embeddings(source, out, bool(options.tokens))
