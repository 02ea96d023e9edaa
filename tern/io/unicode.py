"""Text that looks alike in several spellings, and characters that a terminal obeys rather than shows."""

import re
import unicodedata
from itertools import product

# Controls, line breaks, lone surrogates, and the overrides that reorder a line. Joiners and wide spaces are text.
CONTROL_CHARACTER = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_MAX_ACCENTED_PARTS = 6  # each doubles the number of a path's spellings


def printable_line(text: str) -> str:
    r"""The text for one line of a terminal. Captions and file names may hold line breaks and other controls.

    >>> print(printable_line("é\n0.99 forged.jpg"))
    é\n0.99 forged.jpg
    """
    return CONTROL_CHARACTER.sub(lambda control: control[0].encode("unicode_escape").decode(), text)


def printable(text: str) -> str:
    """As `printable_line`, for a text whose line breaks are tern's own."""
    return "\n".join(map(printable_line, text.split("\n")))


def spellings(name: str) -> list[str]:
    r"""The name, followed by its other normal forms: a keyboard composes an accent with its letter, and macOS does not.

    Each part of a path may have either form, since different programs may have named its folders and its file.

    >>> ascii(spellings("Z\xfcrich/1.jpg"))
    "['Z\\xfcrich/1.jpg', 'Zu\\u0308rich/1.jpg']"
    """
    if name.isascii():
        return [name]
    parts = name.split("/")
    if sum(not part.isascii() for part in parts) > _MAX_ACCENTED_PARTS:
        parts = [name]
    forms = [dict.fromkeys(unicodedata.normalize(form, part) for form in ("NFC", "NFD")) for part in parts]
    return list(dict.fromkeys([name, *map("/".join, product(*forms))]))
