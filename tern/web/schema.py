"""What the API takes and gives, and its limits. The OpenAPI description is made from these."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

MAX_K = 200
MAX_QUERY_CHARACTERS = 500
MAX_UPLOAD_BYTES = 25_000_000
MAX_UPLOAD_PIXELS = 64_000_000
MAX_PHOTO_SIDE = 2048


# A file name that is not UTF-8 holds surrogates, which neither JSON nor a URL can carry. They travel as `\udce9`.
def _escaped(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _unescaped(text: str) -> str:
    return re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda found: chr(int(found[1], 16)), text)


IdOut = Annotated[str, BeforeValidator(_escaped)]
IdIn = Annotated[str, AfterValidator(_unescaped), Field(description="The id of an indexed image.")]


class _Search(BaseModel, extra="forbid"):
    k: int = Field(10, ge=1, le=MAX_K, description="How many results.")
    rerank: Literal["graph"] | None = Field(None, description="Blend in the Attribute-Graph score, and explain it.")


class TextSearch(_Search):
    q: str = Field(max_length=MAX_QUERY_CHARACTERS, description="What to look for.")
    words: bool = Field(False, description="Add the region that each word matched.")


class PhotoSearch(_Search):
    captions: bool = Field(False, description="Find captions instead of images.")


class SimilarSearch(PhotoSearch):
    id: IdIn


class PhotoRequest(BaseModel, extra="forbid"):
    id: IdIn
    size: int = Field(1024, ge=16, le=MAX_PHOTO_SIDE, description="The longer side at most, in pixels.")


class WordMatch(BaseModel, from_attributes=True):
    word: str
    box: tuple[float, float, float, float] = Field(description="x1, y1, x2, y2, as fractions of the upright photo.")
    cosine: float


class GraphObject(BaseModel):
    class_: str = Field(alias="class")
    box: tuple[float, float, float, float] | None = Field(None, description="As a word's; a text's objects have none.")


class GraphMatch(BaseModel):
    class_: str = Field(alias="class")
    query_object: int = Field(description="A place in `query_objects`.")
    object: int = Field(description="A place in `objects`.")


class Graph(BaseModel):
    score: float
    local: float = Field(description="How alike the matched objects are.")
    global_: float | None = Field(None, alias="global", description="How alike the scenes are; not for a text.")
    edge: float = Field(description="How alike the layouts are.")
    query_objects: list[GraphObject]
    objects: list[GraphObject]
    matches: list[GraphMatch]


class Hit(BaseModel):
    id: IdOut
    score: float
    caption: str | None = Field(None, description="The text, where captions were searched.")
    words: list[WordMatch] | None = Field(None, description="In the query's order, where they were asked for.")
    graph: Graph | None = Field(None, description="Where graphs reranked the results.")


class Results(BaseModel):
    hits: list[Hit] = Field(description="Best first.")


class Limits(BaseModel):
    k: int = MAX_K
    query_characters: int = MAX_QUERY_CHARACTERS
    upload_bytes: int = MAX_UPLOAD_BYTES
    upload_pixels: int = MAX_UPLOAD_PIXELS


class Info(BaseModel):
    images: int
    captions: int
    has_photos: bool = Field(description="Whether the index knows the images' files.")
    reads_photos: bool = Field(description="Whether the model can search by an uploaded photo.")
    matches_words: bool = Field(description="Whether it can tell the region that each word matched.")
    has_graphs: bool = Field(description="Whether it can rerank by Attribute-Graphs.")
    limits: Limits = Limits()


class Problem(BaseModel):
    detail: str = Field(description="The cause and the remedy.")
