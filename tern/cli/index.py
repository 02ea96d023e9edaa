"""`tern index`, `tern search` and `tern duplicates`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tern.cli.imports import lasting_imports
from tern.cli.options import Boxes, CaptionField, Devices, Dimensions, ImageField, Precision, TrustCode, WithGraphs
from tern.errors import check_exists

if TYPE_CHECKING:
    from tern.index.api import Index

AsJson = Annotated[bool, Option("--json", help="Print lists of {id, score, path, fields}.")]


def index(
    source: Annotated[Path, Argument(help="A folder of photos, a table, a store, or an exported file.")],
    out: Annotated[Path, Option(metavar="INDEX")],
    model: Annotated[
        Path | None,
        Option(metavar="RUN", help="A run, or a CLIP or SigLIP model. By default siglip2, or the index's own."),
    ] = None,
    images: Annotated[Path | None, Option(metavar="DIR", help="A table's photos, if they are not beside it.")] = None,
    id_field: Annotated[str | None, Option(metavar="NAME", help="The field with each photo's id.")] = None,
    image_field: ImageField = None,
    caption_field: CaptionField = None,
    factory: Annotated[str | None, Option(help="A FAISS factory string, or auto to choose by size.")] = None,
    recall: Annotated[float | None, Option(help="What an approximate index is tuned to reach; at first 0.95.")] = None,
    graphs: WithGraphs = False,
    boxes: Boxes = None,
    precision: Precision = None,
    dimensions: Dimensions = None,
    replace: Annotated[bool, Option("--replace", help="Drop whatever the index holds from elsewhere.")] = False,
    devices: Devices = None,
    trust_code: TrustCode = False,
) -> None:
    """Make images searchable, or update an index."""
    from tern.cli.search import print_index
    from tern.index.listing import IndexOptions, list_source, unchanged_manifest
    from tern.models.run import find_model

    for name, path in (("SOURCE", source), ("--images", images), ("--boxes", boxes)):
        check_exists(name, path)
    if model:
        find_model(model)
    options = IndexOptions(
        factory=factory,
        recall=recall,
        images=images,
        id_field=id_field,
        image_field=image_field,
        caption_field=caption_field,
        graphs=graphs,
        boxes=boxes,
        precision=precision,
        dimensions=dimensions,
        replace=replace,
        trust_code=trust_code,
    )
    listing = list_source(source, out, options)
    if manifest := unchanged_manifest(listing, out, model):
        print_index(out, manifest)
        return

    from tern.index.build import build_index
    from tern.runtime.launch import on_devices

    with on_devices(devices) as device:
        print_index(out, build_index(listing, out, model, device))


def search(
    index: Path,
    texts: Annotated[list[str] | None, Argument(help="What to look for; each in quotes.")] = None,
    image: Annotated[list[Path] | None, Option(metavar="FILE", help="Search by a photo; may be repeated.")] = None,
    like: Annotated[str | None, Option(metavar="ID", help="Search by an indexed image.")] = None,
    vector: Annotated[Path | None, Option(metavar="FILE", help="Search by the vectors in a .npy or JSON file.")] = None,
    queries: Annotated[Path | None, Option(metavar="FILE", help="Search by each line of a file.")] = None,
    without: Annotated[
        list[str] | None, Option("--not", metavar="TEXT", help="Steer away from this; may be repeated.")
    ] = None,
    where: Annotated[
        list[str] | None, Option(metavar="CONDITION", help="Such as brand=acme|apex or price<50; may be repeated.")
    ] = None,
    group_by: Annotated[str | None, Option(metavar="FIELD", help="Give only the best of each value.")] = None,
    captions: Annotated[bool, Option("--captions", help="Find a photo's captions instead of images.")] = False,
    k: Annotated[int, Option("-k", min=1, help="How many results.")] = 10,
    offset: Annotated[int, Option(min=0, help="Leave out so many of the best.")] = 0,
    min_score: Annotated[float | None, Option(help="Leave out those that score less.")] = None,
    rerank: Annotated[
        str | None, Option(help="graph blends in the Attribute-Graph score; graph-only ranks by it alone.")
    ] = None,
    graph: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Set its alpha, beta, without or weight; may be repeated.")
    ] = None,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
) -> None:
    """Find images by a sentence, a photo, or both."""
    from tern.cli.search import asked_queries, graph_settings, print_hits
    from tern.index.format import INDEX

    asked, text = asked_queries(texts or [], image or [], like, vector, queries)
    INDEX.check(index)
    options: dict[str, Any] = {"where": where, "group_by": group_by, "offset": offset, "min_score": min_score}
    options |= {"captions": captions, "rerank": rerank, "graph": graph_settings(graph)}
    results = _open(index, trust_code).search_batch(asked, k, text=text, like=like, without=without or (), **options)
    labels = [f"Vector {number}" for number in range(1, len(asked) + 1)] if vector else asked
    print_hits(labels, results, as_json=as_json, batched=bool(queries) or len(asked) > 1)


def duplicates(
    index: Path,
    min_score: Annotated[float, Option(help="How alike two photos must be, up to 1.")] = 0.95,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
) -> None:
    """List groups of near-identical photos."""
    from tern.cli.search import print_groups
    from tern.index.format import INDEX

    INDEX.check(index)
    print_groups(_open(index, trust_code).duplicates(min_score), as_json=as_json)


def _open(index: Path, trust_code: bool) -> "Index":
    with lasting_imports():
        from tern.index.api import Index
        from tern.runtime.devices import default_device, log_devices

    log_devices(default_device())
    return Index.open(index, trust_code=trust_code)
