"""The `tern` command. Each subcommand imports what it needs when it runs, so that `--help` answers at once."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tern import __version__
from tern.cli import programs
from tern.cli.terminal import log, printable, reporting
from tern.errors import TernError, check_choice, check_exists
from tern.runtime.placement import running_command

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

Source = Annotated[Path, Argument(help="A caption file or a data set's folder.")]
Run = Annotated[Path, Option(metavar="RUN", help="A run, or siglip2, or a CLIP or SigLIP model's name.")]
Split = Annotated[str, Option(help="train, val, test or all.")]
Devices = Annotated[int | None, Option(min=1, help="So many GPUs or CPU processes a node. By default every GPU.")]
WithGraphs = Annotated[bool, Option("--graphs", help="Also keep each photo's Attribute-Graph, for reranking.")]
Boxes = Annotated[Path | None, Option(metavar="FILE", help="Make the graphs from true boxes in COCO's format.")]
ImageField = Annotated[str | None, Option(metavar="NAME", help="The field, or JMESPath, with the photo or its id.")]
CaptionField = Annotated[str | None, Option(metavar="NAME", help="The field, or JMESPath, with the captions.")]
SplitField = Annotated[str | None, Option(metavar="NAME", help="The field, or JMESPath, with the split.")]
TrustCode = Annotated[bool, Option("--trust-code", help="Let a run import the classes outside tern that it names.")]


def main() -> None:
    with reporting(), running_command(sys.argv[1:]):
        app(prog_name="tern")


def run_script(name: str) -> None:
    """train.py and evaluate.py."""
    with reporting():
        _run_hydra_program(name, sys.argv[1:])


def _run_hydra_program(name: str, arguments: list[str]) -> None:
    from tern.cli.hydra_program import run_program

    run_program(name, getattr(programs, name), arguments)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train, evaluate and search with image-text retrieval models."""


@app.command()
def demo(folder: Annotated[Path, Argument(metavar="[DIR]")] = Path("tern-demo")) -> None:
    """Draw captioned scenes and take them through every stage."""
    from tern.cli.demo import run_demo

    def run(arguments: list[str]) -> None:
        with running_command(arguments):
            app(arguments, standalone_mode=False)

    run_demo(folder, run)


@app.command()
def fetch(
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="[KEY=VALUE | FOLDER]...", help="Settings of `tern train`; any stores, runs or indexes."),
    ] = None,
    extractor: Annotated[
        str | None, Option(help="As for `prepare`, by default siglip2; or features, which need no model.")
    ] = None,
    graphs: Annotated[bool, Option("--graphs", help="Also the models that make Attribute-Graphs.")] = False,
    config_dir: Annotated[Path | None, Option(metavar="DIR", help="A folder of your own configs.")] = None,
) -> None:
    """Download all that an experiment, an extractor and SPICE need, for nodes without a network."""
    from tern.training.api import model_settings

    overrides = [word for word in arguments or () if ("=" in word or word[:1] == "~") and not Path(word).exists()]
    folders = [Path(word) for word in arguments or () if word not in overrides]
    for folder in folders:
        check_exists("FOLDER", folder)
    model = model_settings(overrides, config_dir) if overrides or not folders else None

    from tern import fetching

    fetching.fetch(model, extractor, folders, graphs=graphs)


@app.command()
def prepare(
    source: Source,
    out: Annotated[Path | None, Option(metavar="STORE")] = None,
    images: Annotated[Path | None, Option(metavar="DIR", help="The photos, if not beside the captions.")] = None,
    extractor: Annotated[
        str | None, Option(help="siglip2 (the default), detr, or a Hugging Face vision backbone.")
    ] = None,
    features: Annotated[
        Path | None, Option(help="Ready features instead: bu_att + bu_box, bottom-up TSV or *_ims.npy.")
    ] = None,
    graphs: WithGraphs = False,
    boxes: Boxes = None,
    no_captions: Annotated[bool, Option("--no-captions", help="The source is a folder of photos alone.")] = False,
    image_field: ImageField = None,
    caption_field: CaptionField = None,
    split_field: SplitField = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print what would be read and skipped, and stop.")] = False,
    devices: Devices = None,
) -> None:
    """Turn captions with photos or features into a store."""
    if out is None and not dry_run:
        raise TernError("Give --out STORE, or --dry-run to see what would be read.")
    if extractor and features:
        raise TernError("Give --extractor for photos or --features for ready features, not both.")
    check_exists("--boxes", boxes)
    from tern import preparation
    from tern.data.captions import FieldNames

    chosen = FieldNames(image_field, caption_field, split_field)
    plan = preparation.plan(source, images, chosen, extractor, features, no_captions=no_captions)
    if dry_run or out is None:
        print(printable(str(plan.reading)))
    else:
        preparation.prepare(plan, out, graphs=graphs, boxes=boxes, devices=devices)


_HYDRA = {
    "context_settings": {"allow_extra_args": True, "ignore_unknown_options": True},
    "add_help_option": False,
}


@app.command(**_HYDRA)  # type: ignore[arg-type]
def train(context: typer.Context) -> None:
    """Train a model on a store."""
    _run_hydra_program("train", context.args)


@app.command(**_HYDRA)  # type: ignore[arg-type]
def evaluate(context: typer.Context) -> None:
    """Measure a run, or any model's embeddings."""
    _run_hydra_program("evaluate", context.args)


@app.command()
def relevance(
    source: Source,
    metric: Annotated[str, Option(help="rouge_l or spice.")],
    out: Annotated[Path, Option(metavar="FILE.npy")],
    split: Split = "test",
    image_field: ImageField = None,
    caption_field: CaptionField = None,
    split_field: SplitField = None,
) -> None:
    """Write the [captions, images] relevances behind nDCG."""
    import numpy as np

    from tern.data.captions import FieldNames
    from tern.data.sources import open_collection
    from tern.evaluation.relevance import relevance
    from tern.io.files import check_suffix, replacing_file

    check_suffix(out, ".npy")
    collection = open_collection(source, None, FieldNames(image_field, caption_field, split_field))
    found = relevance(metric, collection.split(split))
    with replacing_file(out) as draft, draft.open("wb") as stream:
        np.save(stream, found.matrix)
    log.info("Wrote %s: %d captions by %d images; %s.", out, *found.matrix.shape, found.variant)


@app.command("import")
def import_(
    file: Annotated[Path, Argument(metavar="FILE.pth")],
    out: Annotated[Path, Option(metavar="RUN")],
    text_model: Annotated[
        str | None, Option(metavar="NAME_OR_DIR", help="Its BERT, if not the one that it names.")
    ] = None,
) -> None:
    """Turn one of the authors' checkpoints into a run."""
    check_exists("FILE", file)

    from tern.models.authors import import_checkpoint

    import_checkpoint(file, out, text_model)
    log.info("Wrote %s.", out)


@app.command()
def export(
    store: Path,
    model: Run,
    out: Annotated[Path, Option(metavar="FILE.npz")],
    split: Split = "test",
    devices: Devices = None,
    trust_code: TrustCode = False,
) -> None:
    """Write a split's image and caption vectors."""
    from tern.data.store import STORE
    from tern.io.files import check_suffix
    from tern.models.run import find_model

    check_suffix(out, ".npz")
    check_choice("split", split, ("train", "val", "test", "all"))
    STORE.check(store)
    find_model(model)

    from tern.evaluation.export import export_embeddings
    from tern.runtime.launch import on_devices

    with on_devices(devices) as device:
        export_embeddings(store, model, out, split, device, trust_code)


@app.command()
def index(
    source: Annotated[Path, Argument(help="A folder of photos, a store, or an exported .npz file.")],
    out: Annotated[Path, Option(metavar="INDEX")],
    model: Annotated[
        Path | None,
        Option(metavar="RUN", help="A run, or a CLIP or SigLIP model. By default siglip2, or the index's own."),
    ] = None,
    factory: Annotated[str | None, Option(help="A FAISS factory string, in place of the choice by size.")] = None,
    recall: Annotated[float, Option(help="What an approximate index is tuned to reach.")] = 0.95,
    graphs: WithGraphs = False,
    boxes: Boxes = None,
    devices: Devices = None,
    trust_code: TrustCode = False,
) -> None:
    """Make images searchable, or update an index."""
    from tern.models.run import find_model

    check_exists("SOURCE", source)
    check_exists("--boxes", boxes)
    if model:
        find_model(model)

    from tern.cli.search import print_index
    from tern.index.build import IndexOptions, build_index
    from tern.runtime.launch import on_devices

    options = IndexOptions(factory=factory, recall=recall, graphs=graphs, boxes=boxes, trust_code=trust_code)
    with on_devices(devices) as device:
        print_index(out, build_index(source, out, model, options, device))


@app.command()
def search(
    index: Path,
    texts: Annotated[list[str] | None, Argument(help="What to look for; each in quotes.")] = None,
    image: Annotated[list[Path] | None, Option(metavar="FILE", help="Search by a photo; may be repeated.")] = None,
    queries: Annotated[Path | None, Option(metavar="FILE", help="Search by each line of a file.")] = None,
    captions: Annotated[bool, Option("--captions", help="Find a photo's captions instead of images.")] = False,
    k: Annotated[int, Option("-k", min=1, help="How many results.")] = 10,
    rerank: Annotated[
        str | None, Option(help="graph blends in the Attribute-Graph score; graph-only ranks by it alone.")
    ] = None,
    graph: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Set its alpha, beta, without or weight; may be repeated.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print a list of {id, score, path}.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Find images by a sentence or a photo."""
    if sum(map(bool, (texts, image, queries))) != 1:
        raise TernError("Give either a sentence or --image FILE or --queries FILE.")
    from tern.cli.search import graph_settings, print_hits, read_queries
    from tern.index.format import INDEX
    from tern.io.packed import holder

    INDEX.check(index)
    for photo in image or ():
        check_exists("--image", holder(photo))
    asked = read_queries(queries) if queries else texts or image or []

    from tern.index.api import Index
    from tern.runtime.devices import default_device, log_devices

    log_devices(default_device())
    opened = Index.open(index, trust_code=trust_code)
    results = opened.search_batch(asked, k, captions=captions, rerank=rerank, graph=graph_settings(graph))
    print_hits(asked, results, as_json=as_json, batched=bool(queries) or len(asked) > 1)


@app.command()
def serve(
    index: Path,
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    host: Annotated[
        str, Option(help="The address to listen on. There is no login, so widen it with care.")
    ] = "127.0.0.1",
    trust_code: TrustCode = False,
) -> None:
    """Search an index from the browser, or over HTTP."""
    from tern.index.format import INDEX

    INDEX.check(index)

    from tern.web.server import serve

    serve(index, host, port, trust_code)
