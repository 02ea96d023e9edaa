"""The `tern` command. Each subcommand imports what it needs when it runs, so that `--help` answers at once."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tern.cli import cache, export, index, programs, search, serve
from tern.cli.argument_names import as_typed, use_flags
from tern.cli.options import (
    Boxes,
    CaptionField,
    Catalogue,
    Devices,
    Encoding,
    FieldKinds,
    GroupField,
    IdField,
    ImageField,
    Images,
    Precision,
    Rerankers,
    Source,
    Split,
    SplitField,
    WeightField,
    WithGraphs,
)
from tern.cli.passwords import without_passwords
from tern.cli.terminal import CommandGroup, log, reporting
from tern.errors import TernError, check_choice, check_exists
from tern.io.unicode import printable
from tern.runtime.placement import running_command
from tern.version import __version__

app = typer.Typer(
    cls=CommandGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)


def main() -> None:
    with reporting(), running_command(sys.argv[1:]):
        app(prog_name="tern")


def run_script(name: str) -> None:
    """The entry point of train.py and evaluate.py, which take Hydra's arguments."""
    with reporting():
        _run_hydra_program(name, sys.argv[1:])


def _run_hydra_program(name: str, arguments: list[str]) -> None:
    from tern.cli.hydra_program import run_program

    if name == "train":  # it takes no database, and a logger's URL must reach the logger whole
        run_program(name, programs.train, arguments)
        return
    with without_passwords(arguments) as printable_arguments:
        run_program(name, programs.evaluate, printable_arguments)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train, evaluate and search with image-text retrieval models."""
    commands = context.command.commands  # type: ignore[attr-defined]
    # A remedy may lie in another command, so all their flags count, and the running one's last.
    names = [*commands, context.invoked_subcommand]
    use_flags(parameter for name in names for parameter in commands[name].params)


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
        Argument(
            metavar="[KEY=VALUE | FOLDER | USER/NAME]...",
            help="Settings of `tern train`; any stores, runs or indexes; runs or models on the hub.",
        ),
    ] = None,
    extractor: Annotated[
        str | None, Option(help="As for `prepare`, by default siglip2; or features, which need no model.")
    ] = None,
    graphs: Annotated[bool, Option("--graphs", help="Also the models that make Attribute-Graphs.")] = False,
    config_dir: Annotated[Path | None, Option(metavar="DIR", help="A folder of your own configs.")] = None,
) -> None:
    """Download all that an experiment, an extractor and SPICE need, for nodes without a network."""
    from tern.runtime.hub import is_hub_name
    from tern.training.api import model_settings

    words = arguments or []
    overrides = [word for word in words if ("=" in word or word.startswith("~")) and not Path(word).exists()]
    folders = [Path(word) for word in words if word not in overrides]
    for folder in folders:
        if not is_hub_name(folder):
            check_exists("FOLDER", folder)
    model = model_settings(overrides, config_dir) if overrides or not folders else None

    from tern import fetching

    fetching.fetch(model, extractor, folders, graphs=graphs)


@app.command()
def prepare(
    source: Source,
    out: Annotated[Path | None, Option(metavar="STORE")] = None,
    images: Images = None,
    encoding: Encoding = None,
    extractor: Annotated[
        str | None, Option(help="siglip2 (the default), detr, or a Hugging Face vision backbone.")
    ] = None,
    features: Annotated[
        Path | None, Option(help="Ready features instead: bu_att + bu_box, bottom-up TSV or *_ims.npy.")
    ] = None,
    graphs: WithGraphs = False,
    boxes: Boxes = None,
    rerankers: Rerankers = None,
    no_captions: Annotated[bool, Option("--no-captions", help="The source is a folder of photos alone.")] = False,
    image_field: ImageField = None,
    caption_field: CaptionField = None,
    split_field: SplitField = None,
    group_field: GroupField = None,
    weight_field: WeightField = None,
    negative_field: Annotated[
        str | None, Option(metavar="NAME", help="The field, or JMESPath, with wrong captions for the photo.")
    ] = None,
    catalogue: Catalogue = None,
    id_field: IdField = None,
    fields: FieldKinds = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print what would be read and skipped, and stop.")] = False,
    precision: Precision = None,
    devices: Devices = None,
) -> None:
    """Turn captions with photos or features into a store."""
    if out is None and not dry_run:
        raise TernError("Give --out STORE, or --dry-run to see what would be read.")
    if extractor and features:
        raise TernError("Give --extractor for photos or --features for ready features, not both.")
    if id_field and not catalogue:
        raise TernError("--id-field names a field of the --catalogue. Give that too, or leave it out.")
    check_exists("--boxes", boxes)
    check_exists("--catalogue", catalogue)
    from tern import preparation
    from tern.data.captions import CatalogueTable
    from tern.data.kinds.choices import checked_kinds
    from tern.data.layout import Contents, Overrides
    from tern.data.precision import check_precision
    from tern.rerank.extraction import requested_extractors

    check_precision(precision)
    requested = requested_extractors(rerankers or (), graphs=graphs, boxes=boxes)
    overrides = Overrides(
        contents=Contents.PHOTOS if no_captions else Contents.CAPTIONED_PHOTOS,
        images=images,
        encoding=encoding,
        image_field=image_field,
        caption_field=caption_field,
        split_field=split_field,
        negative_field=negative_field,
        group_field=group_field,
        weight_field=weight_field,
        fields=checked_kinds(fields),
    )
    table = CatalogueTable(catalogue, id_field) if catalogue else None
    plan = preparation.plan(source, overrides, extractor=extractor, features=features, catalogue=table)
    if dry_run or out is None:
        print(printable(as_typed(str(plan.source))))
    else:
        preparation.prepare(plan, out, rerankers=requested, devices=devices, precision=precision)


# These commands hand all their arguments to Hydra, --help included.
_HYDRA = {
    "context_settings": {"allow_extra_args": True, "ignore_unknown_options": True},
    "add_help_option": False,
}


@app.command(**_HYDRA)  # type: ignore[arg-type]
def train(context: typer.Context) -> None:
    """Train a model on captions and photos, or on a store."""
    _run_hydra_program("train", context.args)


@app.command(**_HYDRA)  # type: ignore[arg-type]
def evaluate(context: typer.Context) -> None:
    """Measure a run, or any model's embeddings or scores."""
    _run_hydra_program("evaluate", context.args)


@app.command()
def compare(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Evaluations, or folders that hold a sweep's.")],
    form: Annotated[str, Option("--format", help="terminal, markdown, latex or csv.")] = "terminal",
    published: Annotated[bool, Option("--published", help="Add the papers' rows for this protocol.")] = False,
    metric: Annotated[
        list[str] | None, Option(metavar="KEY", help="A column, such as t2i/r1; may be repeated.")
    ] = None,
    name: Annotated[list[str] | None, Option(metavar="TEXT", help="A row's name; once for each row.")] = None,
) -> None:
    """Print several evaluations as one table."""
    from tern.cli.metrics_table import print_comparison
    from tern.evaluation import comparison
    from tern.evaluation.comparison_text import FORMATS, notes

    check_choice("--format", form, ("terminal", *FORMATS))
    compared = comparison.compare(folders, metric or (), name or (), published=published)
    if form == "terminal":
        print_comparison(compared)
    else:
        print(printable(FORMATS[form](compared)), end="")
    if form == "csv":  # which has no place for them
        log.info("%s", notes(compared))


@app.command()
def relevance(
    source: Source,
    metric: Annotated[str, Option(help="rouge_l or spice.")],
    out: Annotated[Path, Option(metavar="FILE.npy")],
    split: Split = "test",
    encoding: Encoding = None,
    image_field: ImageField = None,
    caption_field: CaptionField = None,
    split_field: SplitField = None,
) -> None:
    """Write the [captions, images] relevances behind nDCG."""
    import numpy as np

    from tern.data.layout import Overrides
    from tern.data.sources import open_source
    from tern.evaluation.relevance import relevance
    from tern.io.files import check_suffix, replacing_file

    check_suffix(out, ".npy")
    overrides = Overrides(
        encoding=encoding, image_field=image_field, caption_field=caption_field, split_field=split_field
    )
    collection, _ = open_source(source, overrides)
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


for command in (export.export, index.index, search.search, search.duplicates, serve.serve, cache.cache):
    app.command()(command)
