"""Puts other words into a caption's slots, in the caption's own case and with the right article."""

import re

from tern.language.hard_captions.slots import Slot

_ARTICLE_AT_END = re.compile(r"\b(an?)(\W+)$", re.IGNORECASE)
# "An" goes by sound: an hourglass and an umpire, but a unicycle and a ewe.
_VOWEL_SOUND = re.compile(r"(?!uni|u[bkrst][aeiou]|eu|ew|one)[aeiou]|hour|heir|hono")


def rewritten(caption: str, changes: dict[Slot, str]) -> str:
    """`changes` gives the new text of some slots, in lower case. All else stays, spacing included."""
    for slot in sorted(changes, key=lambda slot: slot.start, reverse=True):
        old, new = caption[slot.start : slot.end], changes[slot]
        head = _with_article_for(new, caption[: slot.start], is_upper=old.isupper())
        caption = head + _in_case_of(old, new) + caption[slot.end :]
    return caption


def _with_article_for(word: str, head: str, *, is_upper: bool) -> str:
    """`head` is the text before the word."""
    article = _ARTICLE_AT_END.search(head)
    if article is None:
        return head
    ending = "n" if _VOWEL_SOUND.match(word) else ""
    return head[: article.start() + 1] + (ending.upper() if is_upper else ending) + article[2]


def _in_case_of(old: str, new: str) -> str:
    if old.isupper():
        return new.upper()
    return new.capitalize() if old[0].isupper() else new
