"""`tern export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tern.cli.options import Devices, Dimensions, TrustCode
from tern.errors import TernError, check_choice, check_exists

# For each --to, the options that it needs, and those that it also takes.
_OPTIONS = {
    "file": (("--out",), ("--model", "--tokens", "--split", "--dimensions", "--devices", "--trust-code")),
    "qdrant": (("--url", "--collection"), ("--trust-code",)),
    "hub": (("--repo",), ("--model", "--evaluation", "--public")),
}


def export(
    source: Annotated[
        Path | None, Argument(help="A store, a folder of photos or an index; for ONNX or the hub, a run.")
    ] = None,
    model: Annotated[
        Path | None, Option(metavar="RUN", help="A run, or siglip2, or a CLIP or SigLIP model. An index has its own.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="A .npz or a .parquet file.")] = None,
    tokens: Annotated[bool, Option("--tokens", help="Add the region and word vectors, and their pooling.")] = False,
    split: Annotated[str | None, Option(help="Of a store: train, val, test or all. By default test.")] = None,
    onnx: Annotated[Path | None, Option(metavar="DIR", help="Write the model's encoders there, for ONNX.")] = None,
    to: Annotated[str, Option(help="file, qdrant or hub.")] = "file",
    url: Annotated[str | None, Option(help="Qdrant's address. Its key is read from QDRANT_API_KEY.")] = None,
    collection: Annotated[str | None, Option(metavar="NAME", help="The Qdrant collection to make or update.")] = None,
    repo: Annotated[str | None, Option(metavar="USER/NAME", help="The repository on the Hugging Face hub.")] = None,
    evaluation: Annotated[Path | None, Option(metavar="DIR", help="The run's evaluation, for its model card.")] = None,
    public: Annotated[bool, Option("--public", help="Let anyone see the repository.")] = False,
    dimensions: Dimensions = None,
    devices: Devices = None,
    trust_code: TrustCode = False,
) -> None:
    """Write vectors to a file, an index to Qdrant, or a run to ONNX or the Hugging Face hub."""
    values: dict[str, object] = {"--model": model, "--out": out, "--tokens": tokens, "--split": split}
    values |= {"--devices": devices, "--trust-code": trust_code, "--url": url, "--collection": collection}
    values |= {"--repo": repo, "--evaluation": evaluation, "--public": public, "--dimensions": dimensions}
    given = [name for name, value in values.items() if value]
    if onnx:
        _to_onnx(source, model, onnx, given + ["--to"] * (to != "file"), dimensions, trust_code)
        return
    _check_options(to, given)
    if repo:
        if not (run := source or model) or (source and model):
            raise TernError("Name the run once: tern export RUN --to hub --repo USER/NAME.")
        from tern.export.hub import push_run

        print(push_run(run, repo, evaluation, public))
    elif source is None:
        raise TernError(f"Name what to export: {'a store, a folder of photos or ' * (to == 'file')}an index.")
    elif url and collection:
        _to_qdrant(source, url, collection, trust_code)
    elif out:
        _to_file(source, model, out, split, tokens, dimensions, devices, trust_code)


def _check_options(to: str, given: list[str]) -> None:
    check_choice("--to", to, _OPTIONS)
    needed, optional = _OPTIONS[to]
    for name in given:
        if name not in needed + optional:
            owners = " or ".join(own for own, (first, second) in _OPTIONS.items() if name in first + second)
            raise TernError(f"{name} goes with --to {owners}, not with --to {to}. Leave it out, or change --to.")
    if missing := [name for name in needed if name not in given]:
        raise TernError(f"Exporting to {'a file' if to == 'file' else to} needs {' and '.join(missing)}.")


def _to_onnx(
    source: Path | None, model: Path | None, out: Path, given: list[str], dimensions: int | None, trust_code: bool
) -> None:
    if others := [name for name in given if name not in ("--model", "--dimensions", "--trust-code")]:
        raise TernError(f"--onnx writes a model's encoders, and takes no {others[0]}. Leave out one of the two.")
    if not (run := source or model) or (source and model):
        raise TernError("Name the run once: tern export --model RUN --onnx DIR.")
    from tern.export.onnx import export_onnx

    export_onnx(run, out, trust_code, dimensions)


def _to_qdrant(index: Path, url: str, collection: str, trust_code: bool) -> None:
    from tern.index.format import INDEX

    INDEX.check(index)
    from tern.export.qdrant_server import Server  # which says so if the client is not installed

    with Server(url, collection) as server:
        from tern.export.qdrant import export_index

        export_index(index, server, trust_code)


def _to_file(
    source: Path,
    model: Path | None,
    out: Path,
    split: str | None,
    tokens: bool,
    dimensions: int | None,
    devices: int | None,
    trust_code: bool,
) -> None:
    from tern.data.store import STORE
    from tern.index.format import INDEX
    from tern.models.run import find_model

    if out.suffix not in (".npz", ".parquet"):
        raise TernError(f"--out takes the name of a .npz file or a .parquet file; got {out}.")
    check_choice("split", split or "test", ("train", "val", "test", "all"))
    # By the manifest's name too, so that a damaged one is reported as that.
    kind = next((own for own in (STORE, INDEX) if own.holds(source) or (source / f"{own.kind}.json").is_file()), None)
    check_exists("SOURCE", source)
    if kind:
        kind.check(source)
    elif not source.is_dir():
        raise TernError(f"{source} is a file. Give a store, a folder of photos or an index.")
    if kind is not STORE and split not in (None, "all"):
        raise TernError(f"Only a store has splits, and {source} is exported whole. Leave out --split.")
    if kind is INDEX:
        if model or devices or dimensions:
            raise TernError(
                "An index holds its model and its vectors already. Leave out --model, --devices and --dimensions."
            )
    elif model is None:
        raise TernError(f"Give the model that is to encode {source}, as --model RUN or --model siglip2.")
    else:
        find_model(model)

    from tern.export.embeddings import export_embeddings
    from tern.export.sources import from_index, from_photos, from_store
    from tern.runtime.launch import on_devices

    if model is None:
        export_embeddings(from_index(source, trust_code), out, tokens)
        return
    with on_devices(devices) as device:
        if kind is STORE:
            export_embeddings(from_store(source, split or "test", model, device, trust_code, dimensions), out, tokens)
        else:
            export_embeddings(from_photos(source, model, device, trust_code, dimensions), out, tokens)
