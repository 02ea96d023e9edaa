"""Stamps: short fingerprints of what an image was encoded from, by which an update skips the unchanged ones.

An item holds its stamp as text, so that an update can compare a million stamps without parsing them.
"""

import re
from dataclasses import dataclass

_PHOTO_STAMP = re.compile(r"(?P<size>\d+) (?P<modified_ns>-?\d+)(/\S+)?( \S+ \S+ (?P<reranker_digest>\S+))?")
_FEATURES_DIGEST = re.compile(r"[0-9a-f]{16}\b")


@dataclass(frozen=True)
class PhotoStamp:
    """The stamp of an image that was encoded from its photo's file.

    >>> PhotoStamp.parse(photo_stamp_text("5120 1700000000/1700000009", reranker_digest="9f2c"))
    PhotoStamp(size=5120, modified_ns=1700000000, reranker_digest='9f2c')
    """

    size: int
    modified_ns: int
    reranker_digest: str | None = None  # a hash of the inputs of the rerankers' data, other than the photo

    @staticmethod
    def parse(text: str | None) -> "PhotoStamp | None":
        """None where the photo was missing, or the image came from another kind of source."""
        match = _PHOTO_STAMP.fullmatch(text or "")
        if match is None:
            return None
        return PhotoStamp(int(match["size"]), int(match["modified_ns"]), match["reranker_digest"])


def photo_stamp_text(file_stamp: str, reranker_digest: str | None) -> str:
    """The text of a `PhotoStamp`. Existing indexes repeat `file_stamp` (size and times) before a digest, as here."""
    if reranker_digest is None:
        return file_stamp
    return f"{file_stamp} {file_stamp} {reranker_digest}"


@dataclass(frozen=True)
class FeatureStamp:
    """The stamp of an image that was encoded from a store's features, or whose vector was read from an exported file.

    >>> FeatureStamp.parse("00ff00ff00ff00ff 5120 1700000000")
    FeatureStamp(features_digest='00ff00ff00ff00ff', other_inputs='5120 1700000000')
    """

    features_digest: str  # 16 hexadecimal digits
    other_inputs: str = ""  # the stamps of its photo and of a reranker's data, where those were used

    @staticmethod
    def parse(text: str | None) -> "FeatureStamp | None":
        """None where the image has no stamp, or came from another kind of source."""
        if text is None or not _FEATURES_DIGEST.match(text):
            return None
        features_digest, _, other_inputs = text.partition(" ")
        return FeatureStamp(features_digest, other_inputs)

    def __str__(self) -> str:
        return f"{self.features_digest} {self.other_inputs}".rstrip()
