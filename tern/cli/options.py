"""The arguments and options that several commands take, as types that Typer reads their flags and help from."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Source = Annotated[Path, Argument(help="A caption file or a data set's folder.")]
Run = Annotated[Path, Option(metavar="RUN", help="A run, or siglip2, or a CLIP or SigLIP model's name.")]
Split = Annotated[str, Option(help="train, val, test or all.")]
Devices = Annotated[int | None, Option(min=1, help="So many GPUs or CPU processes a node. By default every GPU.")]
Precision = Annotated[
    str | None,
    Option(help="For encoding photos: auto (bf16 on a GPU, else fp32), fp32, bf16, fp16 or int8. It is remembered."),
]
Dimensions = Annotated[
    int | None, Option(min=1, metavar="N", help="Keep the first N of each vector, as loss.dimensions trains them.")
]
WithGraphs = Annotated[bool, Option("--graphs", help="Also keep each photo's Attribute-Graph, for reranking.")]
Rerankers = Annotated[
    list[str] | None, Option("--reranker", metavar="NAME", help="Also keep what this reranker needs of each photo.")
]
Boxes = Annotated[Path | None, Option(metavar="FILE", help="Make the graphs from true boxes in COCO's format.")]
ImageField = Annotated[str | None, Option(metavar="NAME", help="The field, or JMESPath, with the photo or its id.")]
CaptionField = Annotated[str | None, Option(metavar="NAME", help="The field, or JMESPath, with the captions.")]
SplitField = Annotated[str | None, Option(metavar="NAME", help="The field, or JMESPath, with the split.")]
TrustCode = Annotated[bool, Option("--trust-code", help="Let a run import the classes outside tern that it names.")]
Images = Annotated[Path | None, Option(metavar="DIR", help="The photos, if not beside the captions.")]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The code page of text that is not Unicode, such as cp1250.")
]
GroupField = Annotated[
    str | None, Option(metavar="NAME", help="Photos with the same value are right for each other's texts.")
]
WeightField = Annotated[str | None, Option(metavar="NAME", help="Each pair's clicks or grade; 0 for a wrong pair.")]
Catalogue = Annotated[
    Path | None, Option(metavar="TABLE", help="The photos and their fields, where the source names them by id.")
]
FieldKinds = Annotated[
    list[str] | None,
    Option(
        "--field",
        metavar="NAME=KIND",
        help="A column's kind: text, number, date[:FORMAT], boolean, list, skip or auto; may be repeated.",
    ),
]
IdField = Annotated[str | None, Option(metavar="NAME", help="The catalogue's field with those ids.")]
