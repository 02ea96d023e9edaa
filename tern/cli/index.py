"""`tern index`: builds or updates an index, and prints what it then holds."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tern.cli.argument_names import as_typed
from tern.cli.options import (
    Boxes,
    CaptionField,
    Devices,
    Dimensions,
    Encoding,
    FieldKinds,
    ImageField,
    Precision,
    Rerankers,
    TrustCode,
    WithGraphs,
)
from tern.cli.terminal import log
from tern.errors import TernError, check_exists, counted
from tern.io.unicode import printable

if TYPE_CHECKING:
    from tern.index.manifest import GalleryRecord, Manifest


def index(
    source: Annotated[Path, Argument(help="A folder of photos, a table, a store, an export, or an index.")],
    out: Annotated[Path | None, Option(metavar="INDEX")] = None,
    model: Annotated[
        Path | None,
        Option(metavar="RUN", help="A run, or a CLIP or SigLIP model. By default siglip2, or the index's own."),
    ] = None,
    images: Annotated[Path | None, Option(metavar="DIR", help="A table's photos, if they are not beside it.")] = None,
    encoding: Encoding = None,
    id_field: Annotated[str | None, Option(metavar="NAME", help="The field with each photo's id.")] = None,
    image_field: ImageField = None,
    caption_field: CaptionField = None,
    fields: FieldKinds = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print what would be read and skipped, and stop.")] = False,
    text_fields: Annotated[
        list[str] | None,
        Option("--text-field", metavar="NAME", help="A field to search by keywords; may be repeated."),
    ] = None,
    no_text_fields: Annotated[bool, Option("--no-text-fields", help="Stop searching by keywords.")] = False,
    factory: Annotated[str | None, Option(help="A FAISS factory string, or auto to choose by size.")] = None,
    recall: Annotated[float | None, Option(help="What an approximate index is tuned to reach; at first 0.95.")] = None,
    rerankers: Rerankers = None,
    regions: Annotated[bool, Option("--regions", help="Also keep each photo's regions, for --rerank phrases.")] = False,
    graphs: WithGraphs = False,
    boxes: Boxes = None,
    precision: Precision = None,
    dimensions: Dimensions = None,
    replace: Annotated[bool, Option("--replace", help="Give the index another source.")] = False,
    allow_removal: Annotated[
        bool,
        Option(
            "--allow-removal",
            help="Let over a fifth of the photos go. With --replace, also drop uploads and all other changes by id.",
        ),
    ] = False,
    devices: Devices = None,
    trust_code: TrustCode = False,
) -> None:
    """Make images searchable, or update an index. Given an index, copy it, or encode it again with --model."""
    if out is None and not dry_run:
        raise TernError("Give --out INDEX, or --dry-run to see what would be read.")
    from tern.data.kinds.choices import checked_kinds
    from tern.index.listing import list_source
    from tern.index.location import refuse_urls
    from tern.index.options import IndexOptions
    from tern.index.summary import describe_listing
    from tern.index.up_to_date import manifest_if_up_to_date
    from tern.models.run import find_model

    refuse_urls(source, out)
    for name, path in (("SOURCE", source), ("--images", images), ("--boxes", boxes)):
        check_exists(name, path)
    if model:
        find_model(model)
    if text_fields and no_text_fields:
        raise TernError("Give either --text-field or --no-text-fields.")
    options = IndexOptions(
        factory=factory,
        recall=recall,
        images=images,
        encoding=encoding,
        id_field=id_field,
        image_field=image_field,
        caption_field=caption_field,
        fields=checked_kinds(fields),
        text_fields=[] if no_text_fields else text_fields or None,
        rerankers=rerankers or (),
        graphs=graphs,
        regions=regions,
        boxes=boxes,
        precision=precision,
        dimensions=dimensions,
        replace=replace,
        allow_removal=allow_removal,
        trust_code=trust_code,
    )
    listing = list_source(source, out, options)
    summary = describe_listing(listing)
    if dry_run or out is None:
        print(printable(as_typed(summary)))
        return
    manifest = manifest_if_up_to_date(listing, out, model)
    if manifest is not None:
        log.info("%s", summary)
        _print_summary(out, manifest)
        return

    from tern.index.build import build_index  # imports torch, which takes seconds
    from tern.runtime.launch import on_devices

    with on_devices(devices) as device:
        log.info("%s", summary)
        _print_summary(out, build_index(listing, out, model, device))


def _print_summary(out: Path, manifest: "Manifest") -> None:
    from tern.runtime.placement import is_follower

    if is_follower():
        return
    _print_gallery(out, manifest.images, "image")
    if manifest.text_fields:
        print(f"Keywords search {printable(', '.join(manifest.text_fields))}.")
    if manifest.captions.count:
        _print_gallery(out, manifest.captions, "caption")


def _print_gallery(out: Path, gallery: "GalleryRecord", noun: str) -> None:
    structure = "searched exactly"
    if gallery.recall is not None:
        structure = (
            f"in {gallery.factory} {gallery.parameters}: recall@{gallery.depth} is {gallery.recall:.3f}, "
            f"with {gallery.queries} as queries"
        )
    print(f"{printable(str(out))} holds {counted(gallery.count, noun)}, {structure}.")
