"""`tern export`: checks the options for a file, ONNX, transformers, a database or the hub, and calls that exporter."""

from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tern.cli.export_vectors import VectorOptions, export_vectors
from tern.cli.options import (
    CaptionField,
    Catalogue,
    Devices,
    Dimensions,
    Encoding,
    FieldKinds,
    GroupField,
    ImageField,
    Images,
    Precision,
    SplitField,
    TrustCode,
    WeightField,
)
from tern.errors import TernError, check_choice, check_exists

_VECTOR_OPTIONS = ("--model", "--tokens", "--no-tokens", "--no-captions", "--precision", "--dimensions", "--devices")
_SOURCE_OPTIONS = (
    *("--images", "--encoding", "--image-field", "--caption-field", "--split-field"),
    *("--group-field", "--weight-field", "--catalogue", "--id-field", "--field"),
)
_UPLOAD_OPTIONS = (("--url", "--collection"), ("--allow-removal", "--replace", "--trust-code"))
# For each --to, the options that it needs, and those that it also takes.
_OPTIONS = {
    "file": (("--out",), (*_VECTOR_OPTIONS, "--split", "--replace", "--trust-code", *_SOURCE_OPTIONS)),
    "postgres": _UPLOAD_OPTIONS,
    "qdrant": _UPLOAD_OPTIONS,
    "hub": (("--repo",), ("--model", "--evaluation", "--public")),
}


def export(
    source: Annotated[
        Path | None, Argument(help="Photos, a table, shards, a store, an index or an export; for a model, a run.")
    ] = None,
    model: Annotated[
        Path | None, Option(metavar="RUN", help="A run, or siglip2, or a CLIP or SigLIP model. An index has its own.")
    ] = None,
    out: Annotated[
        str | None, Option(metavar="DIR/|FILE", help="A folder for any number of photos, or a .npz or a .parquet file.")
    ] = None,
    tokens: Annotated[
        bool | None,
        Option("--tokens/--no-tokens", help="Add the region and word vectors. A folder has them by default."),
    ] = None,
    no_captions: Annotated[bool, Option("--no-captions", help="Encode no captions for a folder.")] = False,
    split: Annotated[
        str | None, Option(help="train, val, test or all. By default test for a file, and all for a folder.")
    ] = None,
    images: Images = None,
    encoding: Encoding = None,
    image_field: ImageField = None,
    caption_field: CaptionField = None,
    split_field: SplitField = None,
    group_field: GroupField = None,
    weight_field: WeightField = None,
    catalogue: Catalogue = None,
    id_field: Annotated[
        str | None, Option(metavar="NAME", help="The field with each photo's id; for a file, in the --catalogue.")
    ] = None,
    fields: FieldKinds = None,
    onnx: Annotated[Path | None, Option(metavar="DIR", help="Write the model's encoders there, for ONNX.")] = None,
    transformers: Annotated[
        Path | None, Option(metavar="DIR", help="Write a fine-tuned run there, as a plain CLIP or SigLIP model.")
    ] = None,
    to: Annotated[str, Option(help="file, postgres, qdrant or hub.")] = "file",
    url: Annotated[
        str | None, Option(help="The database's address. A secret is read from PGPASSWORD or QDRANT_API_KEY.")
    ] = None,
    collection: Annotated[str | None, Option(metavar="NAME", help="The collection to make or update.")] = None,
    allow_removal: Annotated[
        bool, Option("--allow-removal", help="Let over a fifth of the collection's images go.")
    ] = False,
    replace: Annotated[bool, Option("--replace", help="Give the folder or the collection another source.")] = False,
    repo: Annotated[str | None, Option(metavar="USER/NAME", help="The repository on the Hugging Face hub.")] = None,
    evaluation: Annotated[Path | None, Option(metavar="DIR", help="The run's evaluation, for its model card.")] = None,
    public: Annotated[bool, Option("--public", help="Let anyone see the repository.")] = False,
    precision: Precision = None,
    dimensions: Dimensions = None,
    devices: Devices = None,
    trust_code: TrustCode = False,
) -> None:
    """Write vectors to a file, PostgreSQL or Qdrant, or a run to ONNX, transformers or the Hugging Face hub."""
    reading = {  # how to read the source, by the names of `SourceSettings`
        "images": images and str(images),
        "encoding": encoding,
        "image_field": image_field,
        "caption_field": caption_field,
        "split_field": split_field,
        "group_field": group_field,
        "weight_field": weight_field,
        "catalogue": catalogue and str(catalogue),
        "id_field": id_field,
    }
    values = {
        **{f"--{name.replace('_', '-')}": value for name, value in reading.items()},
        "--field": fields,
        "--model": model,
        "--out": out,
        "--tokens": tokens,
        "--no-tokens": tokens is False,
        "--no-captions": no_captions,
        "--precision": precision,
        "--split": split,
        "--devices": devices,
        "--trust-code": trust_code,
        "--url": url,
        "--collection": collection,
        "--allow-removal": allow_removal,
        "--replace": replace,
        "--repo": repo,
        "--evaluation": evaluation,
        "--public": public,
        "--dimensions": dimensions,
        "--onnx": onnx,
        "--transformers": transformers,
    }
    given = [name for name, value in values.items() if value]
    if (onnx or transformers) and to != "file":
        given.append("--to")
    if onnx:
        _to_onnx(source, model, onnx, given, dimensions, trust_code)
        return
    if transformers:
        _to_transformers(source, model, transformers, given)
        return
    _check_options(to, given)
    if repo:
        run = _named_run(source, model, "tern export RUN --to hub --repo USER/NAME")
        from tern.export.hub import push_run

        print(push_run(run, repo, evaluation, public))
    elif source is None:
        choices = (
            "a caption file, a store, a folder of photos or an index"
            if to == "file"
            else "an index or an export's folder"
        )
        raise TernError(f"Name what to export: {choices}.")
    elif url and collection:
        _to_database(source, to, url, collection, allow_removal, replace, trust_code)
    elif out:
        options = VectorOptions(
            reading=reading | {"fields": fields},
            model=model,
            split=split,
            tokens=tokens,
            no_captions=no_captions,
            precision=precision,
            dimensions=dimensions,
            devices=devices,
            replace=replace,
            trust_code=trust_code,
        )
        export_vectors(source, out, options)


def _check_options(to: str, given: list[str]) -> None:
    check_choice("--to", to, _OPTIONS)
    needed, optional = _OPTIONS[to]
    for name in given:
        if name not in needed + optional:
            fitting = " or ".join(other for other, options in _OPTIONS.items() if name in chain(*options))
            raise TernError(f"{name} goes with --to {fitting}, not with --to {to}. Leave it out, or change --to.")
    missing = [name for name in needed if name not in given]
    if missing:
        raise TernError(f"Exporting to {'a file' if to == 'file' else to} needs {' and '.join(missing)}.")


def _named_run(source: Path | None, model: Path | None, usage: str) -> Path:
    """The run, which may be given as the argument or as --model."""
    run = source or model
    if run is None or (source and model):
        raise TernError(f"Name the run once: {usage}.")
    return run


def _to_onnx(
    source: Path | None, model: Path | None, out: Path, given: list[str], dimensions: int | None, trust_code: bool
) -> None:
    others = [name for name in given if name not in ("--onnx", "--model", "--dimensions", "--trust-code")]
    if others:
        raise TernError(f"--onnx writes a model's encoders, and takes no {others[0]}. Leave out one of the two.")
    run = _named_run(source, model, "tern export --model RUN --onnx DIR")
    from tern.export.onnx import export_onnx

    export_onnx(run, out, trust_code, dimensions)


def _to_transformers(source: Path | None, model: Path | None, out: Path, given: list[str]) -> None:
    others = [name for name in given if name not in ("--transformers", "--model")]
    if others:
        raise TernError(f"--transformers writes a whole model, and takes no {others[0]}. Leave out one of the two.")
    run = _named_run(source, model, "tern export --model RUN --transformers DIR")
    from tern.export.transformers import export_transformers

    export_transformers(run, out)


def _to_database(
    source: Path, to: str, url: str, collection: str, allow_removal: bool, replace: bool, trust_code: bool
) -> None:
    check_exists("SOURCE", source)
    from tern.export.upload_api import upload
    from tern.index.databases.connecting import database_of

    if database_of(url) != to:
        raise TernError(f"This --url goes with --to {database_of(url)}, not with --to {to}. Change one of the two.")
    upload(source, url, collection, allow_removal=allow_removal, replace=replace, trust_code=trust_code)
