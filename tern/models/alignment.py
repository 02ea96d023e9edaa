"""Which region each word of a text matched."""

from dataclasses import dataclass

from tern.data.ragged import Ragged
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding


@dataclass(frozen=True)
class WordMatch:
    word: str
    box: tuple[float, ...]  # x1, y1, x2, y2 of the word's best region, as fractions of the photo
    cosine: float


def match_words(model: DualEncoder, text: str, encoded: Encoding, images: Encoding) -> list[list[WordMatch]]:
    """For each of `images`, the best region of each word of `text`, which is `encoded`. Empty where none is known."""
    nothing: list[list[WordMatch]] = [[] for _ in range(len(images))]
    if not (encoded.tokens and images.tokens and images.boxes and model.text.keeps_words):
        return nothing
    pieces = encoded.tokens.values
    words, lengths = model.text.backbone.tokenizer.words(text, len(pieces))
    # A tokenizer may drop all of a text, and a run that kept its pretrained start gives words no weight.
    if not words or not (weights := Ragged(pieces.norm(dim=1, keepdim=True), lengths).sum()).all():
        return nothing
    vectors, matches = Ragged(pieces, lengths).sum() / weights, []
    counts = images.tokens.lengths.tolist()
    for regions, boxes in zip(images.tokens.values.split(counts), images.boxes.values.split(counts), strict=True):
        cosines, best = (vectors @ regions.T).max(1)
        each = zip(words, boxes[best].tolist(), cosines.tolist(), strict=True)
        matches.append([WordMatch(word, tuple(box), cosine) for word, box, cosine in each])
    return matches
