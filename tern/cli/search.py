"""`tern search` and `tern duplicates`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from tern.cli.imports import lasting_imports
from tern.cli.options import TrustCode
from tern.io.urls import was_url

if TYPE_CHECKING:  # imports torch, which takes seconds
    from tern.index.api import Index

AsJson = Annotated[bool, Option("--json", help="Print lists of {id, score, path, fields}.")]
IndexOrUrl = Annotated[str, Argument(help="An index's folder, or the URL of a PostgreSQL or Qdrant database.")]
CollectionName = Annotated[str | None, Option(metavar="NAME", help="The collection in that database.")]
CollectionModel = Annotated[
    Path | None, Option(metavar="RUN", help="Where the collection's model lies, if not where it records.")
]
CandidatesName = Annotated[
    str, Option(metavar="NAME", help="Where the ids come from that the model rescores: a config in conf/candidates/.")
]


def search(
    index: IndexOrUrl,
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
    match: Annotated[
        Literal["photos", "words", "both"], Option(help="Compare a text with the photos, the text fields, or both.")
    ] = "both",
    captions: Annotated[bool, Option("--captions", help="Find a photo's captions instead of images.")] = False,
    k: Annotated[int, Option("-k", min=1, help="How many results.")] = 10,
    offset: Annotated[int, Option(min=0, help="Leave out so many of the best.")] = 0,
    min_score: Annotated[float | None, Option(help="Leave out those that score less.")] = None,
    rerank: Annotated[
        str | None, Option(metavar="NAME", help="A reranker in conf/rerank/, such as phrases, graph or graph-only.")
    ] = None,
    graph: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="A setting of the reranker; may be repeated.")
    ] = None,
    collection: CollectionName = None,
    model: CollectionModel = None,
    candidates: CandidatesName = "faiss",
    as_json: AsJson = False,
    trust_code: TrustCode = False,
) -> None:
    """Find images by a sentence, a photo, or both."""
    from tern.cli.search_input import parse_settings, read_queries
    from tern.cli.search_output import print_results

    batch = read_queries(texts or [], image or [], like, vector, queries)
    opened = _open(index, collection=collection, model=model, candidates=candidates, trust_code=trust_code)
    results = opened.search_batch(
        batch.queries,
        k,
        text=batch.text,
        like=like,
        without=without or (),
        where=where,
        group_by=group_by,
        match=match,
        offset=offset,
        min_score=min_score,
        captions=captions,
        rerank=rerank,
        graph=parse_settings(graph or []),
    )
    labels = [f"Vector {number}" for number in range(1, len(results) + 1)] if vector else batch.queries
    batched = queries is not None or len(results) > 1
    print_results(labels, results, opened.text_fields, as_json=as_json, batched=batched)


def duplicates(
    index: Path,
    collection: Annotated[str | None, Option(hidden=True)] = None,  # only so that a URL is refused by name
    min_score: Annotated[float, Option(help="How alike two photos must be, up to 1.")] = 0.95,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
) -> None:
    """List groups of near-identical photos."""
    from tern.cli.search_output import print_groups
    from tern.index.location import only_local

    if was_url(index):
        raise only_local("list duplicates")
    opened = _open(str(index), collection=collection, trust_code=trust_code)
    print_groups(opened.duplicates(min_score), opened.text_fields, as_json=as_json)


def _open(
    index: str, *, collection: str | None, model: Path | None = None, candidates: str = "faiss", trust_code: bool
) -> "Index":
    from tern.index.location import locate_index

    locate_index(index, collection, model)  # refuses bad input before the slow imports
    with lasting_imports():
        from tern.index.api import Index
        from tern.runtime.devices import default_device, log_devices

    log_devices(default_device())
    return Index.open(index, collection=collection, model=model, candidates=candidates, trust_code=trust_code)
