"""The HTTP API's parameters, bodies, responses and limits, as the pydantic models behind its OpenAPI description."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, FiniteFloat, InstanceOf, Json, WithJsonSchema
from starlette.datastructures import UploadFile

from tern.index.queries import Match

MAX_K = 200
MAX_DEPTH = 1000
MAX_QUERY_CHARACTERS = 500
MAX_UPLOAD_BYTES = 25_000_000
MAX_UPLOAD_PIXELS = 64_000_000
MAX_PHOTO_SIDE = 2048
MAX_ENCODED = 64
MAX_EDITS = 1000


def escaped(value: Any) -> Any:
    r"""A file name that is not UTF-8 holds surrogates, which neither JSON nor a URL can carry. Escape as `\udce9`."""
    if isinstance(value, dict):
        return {escaped(name): escaped(element) for name, element in value.items()}
    if isinstance(value, list | tuple):
        return list(map(escaped, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _unescaped(text: str) -> str:
    return re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda found: chr(int(found[1], 16)), text)


Name = Annotated[str, BeforeValidator(escaped)]
IdIn = Annotated[str, AfterValidator(_unescaped), Field(description="The id of an indexed image.")]
Text = Annotated[str, Field(max_length=MAX_QUERY_CHARACTERS)]
WhereText = Annotated[str, Field(max_length=4000)]
Upload = Annotated[InstanceOf[UploadFile], WithJsonSchema({"type": "string", "format": "binary"})]


class StrictModel(BaseModel, extra="forbid"):
    """No parameter or form field but those that a subclass names."""


class SearchParameters(StrictModel, validate_by_name=True):  # FastAPI 0.120 passes `not` on by its field's name
    k: int = Field(10, ge=1, le=MAX_K, description="How many results.")
    offset: int = Field(0, ge=0, description=f"How many to skip. With `k`, at most {MAX_DEPTH:,}.")
    min_score: FiniteFloat | None = Field(None, description="Leave out results that score less.")
    where: list[WhereText] = Field(
        [], max_length=64, description="Conditions on fields, such as `price<50`. All must hold."
    )
    group_by: str | None = Field(None, description="A field. Only the best result of each of its values is given.")
    match: Match = Field("both", description="Compare `q` with the photos, the words of the text fields, or both.")
    not_: list[Text] = Field([], alias="not", max_length=8, description="Texts to steer away from.")
    rerank: str | None = Field(None, description="The name of a reranker, such as `phrases` or `graph`.")


class TextSearchParameters(SearchParameters):
    q: Text = Field(description="What to look for.")
    words: bool = Field(False, description="Add the region that each word matched.")


class PhotoSearchParameters(SearchParameters):
    q: Text | None = Field(None, description="A text to look for together with it.")
    captions: bool = Field(False, description="Find captions instead of images.")


class SimilarSearchParameters(PhotoSearchParameters):
    id: IdIn


class ImageRequest(StrictModel):
    id: IdIn


class PhotoRequest(ImageRequest):
    size: int = Field(1024, ge=16, le=MAX_PHOTO_SIDE, description="The longer side at most, in pixels.")


class PhotoForm(StrictModel):
    photo: Upload


class AddForm(PhotoForm):
    fields: Json[dict[str, Any]] | None = Field(None, description="The image's fields, as a JSON object.")


class UpdateForm(StrictModel):
    fields: Json[dict[str, Any]] = Field(description="The fields to change, as a JSON object.")


class UpdateBody(StrictModel):
    fields: dict[str, Any] = Field(description="The fields to change. A value of null removes its field.")


class ImageEdit(StrictModel):
    id: IdIn
    photo: str | None = Field(None, min_length=1, description="The file name of one of the form's photos.")
    fields: dict[str, Any] = Field({}, description="With a photo, all its fields. Without, those to change.")


ImageEdits = Annotated[list[ImageEdit], Field(min_length=1, max_length=MAX_EDITS)]


class EditsForm(StrictModel):
    images: Annotated[ImageEdits, Json]
    photo: list[Upload] = []


class EditsBody(StrictModel):
    images: ImageEdits


class EditCounts(BaseModel):
    added: int = Field(description="The images that had a photo, whether or not they replaced another.")
    updated: int


class VectorBody(StrictModel):
    vector: list[FiniteFloat] = Field(min_length=1, max_length=2**16, description="As `/api/encode` gives one.")


class EncodeBody(StrictModel):
    texts: list[Text] = Field(max_length=MAX_ENCODED)


class EncodeForm(StrictModel):
    text: list[Text] = Field([], max_length=MAX_ENCODED)
    photo: list[Upload] = Field([], max_length=MAX_ENCODED)


class Vectors(BaseModel):
    texts: list[list[float]] = Field(description="In the order given.")
    photos: list[list[float]]
    model: str = Field(description="The model's SHA-256. Vectors of different models cannot be compared.")


class WordMatch(BaseModel, from_attributes=True):
    word: str
    box: tuple[float, float, float, float] = Field(description="x1, y1, x2, y2, as fractions of the upright photo.")
    cosine: float


class Indexed(BaseModel):
    id: Name
    file: Name | None = Field(None, description="The photo's path within the photo folder, if it has one.")
    fields: Annotated[dict[str, Any], BeforeValidator(escaped)] = Field(
        description="Without the full key, only the public ones."
    )


class ImageDetails(Indexed):
    captions: list[Name] | None = Field(None, description="The image's own captions, if it has any.")


class Hit(Indexed):
    score: float
    matched: Match | None = Field(None, description="What matched `q`, where text fields were searched.")
    image: Name | None = Field(None, description="The id of a caption's image.")
    caption: str | None = Field(None, description="The text, where captions were searched.")
    words: list[WordMatch] | None = Field(None, description="In the query's order, where they were asked for.")
    graph: dict[str, Any] | None = Field(None, description="With `rerank=graph`: why it scored as it did.")
    reasons: dict[str, Any] | None = Field(None, description="The same, with `rerank=phrases` or any other.")


class Results(BaseModel):
    hits: list[Hit] = Field(description="Best first.")


class Limits(BaseModel):
    k: int = MAX_K
    depth: int = Field(default=MAX_DEPTH, description="The most that `offset` and `k` may add up to.")
    query_characters: int = MAX_QUERY_CHARACTERS
    upload_bytes: int = MAX_UPLOAD_BYTES
    upload_pixels: int = MAX_UPLOAD_PIXELS


class FieldSummary(BaseModel, from_attributes=True):
    name: Name
    kind: Literal["text", "number", "date", "boolean"]
    values: Annotated[list[Any] | None, BeforeValidator(escaped)] = Field(description="All, if there are few.")
    low: Any
    high: Any


class Info(BaseModel):
    images: int
    captions: int
    has_photos: bool = Field(description="Whether the index knows the images' files.")
    reads_photos: bool = Field(description="Whether the model can search by an uploaded photo.")
    matches_words: bool = Field(description="Whether it can tell the region that each word matched.")
    words_point: bool = Field(description="Whether those regions are worth showing, as only TERAN's are.")
    has_regions: bool = Field(description="Whether it holds the data for `rerank=phrases`.")
    has_graphs: bool = Field(description="Whether it holds the data for `rerank=graph`.")
    has_originals: bool = Field(description="Whether `/api/original` gives this request the photos' own files.")
    has_full_key: bool = Field(description="Whether this request has the full key, or its cookie.")
    writable: bool = Field(description="Whether the full key can change images. False without that key.")
    fields: list[FieldSummary]
    text_fields: list[Name] = Field(description="The fields that this request searches by words, most important first.")
    limits: Limits = Limits()


class Problem(BaseModel):
    detail: str = Field(description="The cause and the remedy.")
