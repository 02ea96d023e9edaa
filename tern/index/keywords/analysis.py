"""Turns a field's text, or a query, into words, and words into the terms that are indexed.

A term is one of three things: a word's stem; `~` and the stem of a part of a compound word; or `=` and a hash of a
whole text. Indexes store these terms, so a change here needs a migration.
"""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tantivy import Filter, TextAnalyzerBuilder, Tokenizer

_ACCENT = re.compile("[\u0300-\u036f]")
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"  # scripts without spaces, in which each character is a part
_PART = rf"[{_UNSPACED}]|\p{{N}}+|[\p{{L}}\p{{M}}--{_UNSPACED}]+"
_CACHED_WORDS = 65_536

# Unicode does not count the strokes of ø and ł as accents, so a table folds those.
_ASCII_FOLDER = TextAnalyzerBuilder(Tokenizer.raw()).filter(Filter.ascii_fold()).filter(Filter.lowercase()).build()
_PART_SPLITTER = TextAnalyzerBuilder(Tokenizer.regex(_PART)).build()
_STEMMER = TextAnalyzerBuilder(Tokenizer.raw()).filter(Filter.stemmer("english")).build()
_STOP_WORD_FILTER = TextAnalyzerBuilder(Tokenizer.raw()).filter(Filter.stopword("english")).build()


class Word(NamedTuple):
    """What stands between spaces, without letter case and accents.

    >>> words_of("Hermès WH-1000XM4")[1]
    Word(text='wh-1000xm4', parts=('wh', '1000', 'xm', '4'))
    """

    text: str
    parts: tuple[str, ...]  # its runs of letters and of digits. A compound word has several, and "&" has none

    @property
    def joined(self) -> str:
        return "".join(self.parts)

    @property
    def is_compound(self) -> bool:
        return len(self.parts) > 1

    @property
    def is_stop_word(self) -> bool:
        """Whether it is one of a few English words, such as "for" and "with", that say nothing of a product."""
        return not self.is_compound and not _STOP_WORD_FILTER.analyze(self.joined)


def words_of(text: str) -> list[Word]:
    return [_parse_word(written) for written in text.split()]


@lru_cache(_CACHED_WORDS)
def stem(spelling: str) -> str:
    return "".join(_STEMMER.analyze(spelling))


def part_term(spelling: str) -> str:
    return f"~{stem(spelling)}"


def whole_text_term(words: Sequence[Word]) -> str:
    text = " ".join(word.text for word in words)
    return f"={hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"


def terms_of(words: Sequence[Word]) -> list[str]:
    """The terms under which a text is indexed.

    >>> terms_of(words_of("Striped T-shirts"))[1:]
    ['stripe', 'tshirt', '~t', '~shirt']
    """
    terms = [whole_text_term(words)]
    for word in words:
        if word.parts:
            terms.append(stem(word.joined))
        if word.is_compound:
            terms += [part_term(part) for part in word.parts]
    return terms


@lru_cache(_CACHED_WORDS)
def _parse_word(written: str) -> Word:
    encodable = written.encode(errors="replace").decode()  # a file's name may hold half a character
    without_accents = _ACCENT.sub("", unicodedata.normalize("NFD", encodable.casefold()))
    text = "".join(_ASCII_FOLDER.analyze(unicodedata.normalize("NFC", without_accents)))
    return Word(text, tuple(_PART_SPLITTER.analyze(text)))
