"""`tern index`, `tern search` and `tern duplicates`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tern.cli.options import (
    Boxes,
    Devices,
    TrustCode,
    WithGraphs,
)
from tern.errors import TernError, check_exists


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
