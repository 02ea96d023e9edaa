"""Build the WordNet tables that tern ships with, from the files of Debian's wordnet-base (WordNet 3.0).

Usage: python scripts/build_wordnet_table.py [/usr/share/wordnet]
"""

import argparse
import json
import lzma
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path

PARTS_OF_SPEECH = ("noun", "verb", "adj", "adv")
# The categories of nouns for what a photo can show, by the numbers of WordNet's lexicographer files.
VISIBLE = {"05": "animal", "06": "artifact", "13": "food", "15": "place", "17": "object", "18": "person", "20": "plant"}
VISIBLE |= {"19": "phenomenon", "27": "substance"}  # such as snow and sand
COMMON_SENSES = 3
LANGUAGE_FOLDER = Path(__file__).parents[1] / "tern/language"


def read_notice(wordnet: Path) -> str:
    """The licence, which opens every index file as indented, numbered lines."""
    lines = (line for line in _lines(wordnet / "index.noun") if line.startswith(" "))
    return "".join(line.strip().partition(" ")[2] + "\n" for line in lines)


def read_synsets(wordnet: Path) -> dict[str, list[str]]:
    """Each synset as its words joined by spaces, under the number of its category (lexicographer file)."""
    synsets = defaultdict(list)
    for part in PARTS_OF_SPEECH:
        words = defaultdict(list)
        for word, _, synset_count, *fields in _records(wordnet / f"index.{part}"):
            for offset in fields[-int(synset_count) :]:
                words[offset].append(word)
        for offset, category, *_ in _records(wordnet / f"data.{part}"):
            synsets[category].append(" ".join(words[offset]))
    return {category: sorted(lists) for category, lists in sorted(synsets.items())}  # sorted compresses best


def read_exceptions(wordnet: Path) -> dict[str, list[str]]:
    """The base forms of each irregular word, over all parts of speech."""
    bases = defaultdict(set)
    for part in PARTS_OF_SPEECH:
        for word, *forms in _records(wordnet / f"{part}.exc"):
            bases[word].update(forms)
    return {word: sorted(forms) for word, forms in sorted(bases.items())}


def read_nouns(wordnet: Path) -> dict[str, str]:
    """For each common noun whose first sense is visible: its category, and then its synonyms and hypernyms."""
    categories, words, parents = {}, {}, {}
    for offset, category, _, count, *fields in _records(wordnet / "data.noun"):
        pointers = fields[2 * int(count, 16) : fields.index("|")]
        categories[offset] = category
        words[offset] = [word for word in fields[: 2 * int(count, 16) : 2] if word.isalpha() and word.islower()]
        parents[offset] = [target for symbol, target in pairwise(pointers) if symbol == "@"]

    @cache
    def names(offset: str) -> frozenset[str]:
        return frozenset(words[offset]).union(*map(names, parents[offset]))

    nouns = {}
    for word, _, synset_count, *fields in _records(wordnet / "index.noun"):
        senses = [offset for offset in fields[-int(synset_count) :] if word in words[offset]][:COMMON_SENSES]
        if senses and categories[senses[0]] in VISIBLE:
            broader = {name for offset in senses if categories[offset] in VISIBLE for name in names(offset)}
            nouns[word] = " ".join([VISIBLE[categories[senses[0]]], *sorted(broader - {word})])
    return nouns


def _records(file: Path) -> Iterator[list[str]]:
    return (line.split() for line in _lines(file) if line[:1].strip())


def _lines(file: Path) -> list[str]:
    return file.read_text(encoding="ascii").splitlines()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wordnet", type=Path, nargs="?", default=Path("/usr/share/wordnet"))
    parser.add_argument("--out", type=Path, default=LANGUAGE_FOLDER, help="the folder to write to")
    arguments = parser.parse_args()
    wordnet = arguments.wordnet
    if not (wordnet / "index.noun").is_file():
        parser.error(f"{wordnet} has no index.noun. Install wordnet-base, or name WordNet's dict folder.")
    notice = read_notice(wordnet)
    if "WordNet 3.0" not in notice:
        parser.error(f"{wordnet} is not WordNet 3.0, the version that the official SPICE uses.")
    table = {
        "notice": notice,
        "synsets": read_synsets(wordnet),
        "exceptions": read_exceptions(wordnet),
    }
    (arguments.out / "wordnet.json.xz").write_bytes(lzma.compress(json.dumps(table).encode()))
    nouns = {"notice": notice, "nouns": read_nouns(wordnet)}
    (arguments.out / "wordnet_nouns.json.xz").write_bytes(lzma.compress(json.dumps(nouns).encode()))
    (arguments.out / "WORDNET-LICENSE").write_text(notice, encoding="ascii")


if __name__ == "__main__":
    main()
