"""`data.hard_captions`: gives training images wrong captions, which then serve as any other hard negatives do."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from tern import language
from tern.data.collection import Collection
from tern.errors import TernError, counted
from tern.evaluation.relevance.cache import digest
from tern.language.hard_captions.generator import KINDS, Corpus, make_hard_captions
from tern.language.hard_captions.slots import ParsedCaption, Slot, parse_caption
from tern.language.spacy_model import DEFAULT_MODEL, ParserUnavailable, find_spacy_model, load_parser
from tern.language.syntax import dependency_trees
from tern.runtime.batching import batches_of
from tern.runtime.disk_cache import CachedItems
from tern.runtime.distributed import sharded_map
from tern.runtime.progress import progress
from tern.training.sources.hard_negatives import MadeFrom

log = logging.getLogger(__name__)

_CAPTIONS_AT_ONCE = 1024


def hard_captions_of(collection: Collection, per_caption: int, seed: int, per_kind: int | None = None) -> MadeFrom:
    """Up to `per_caption` wrong captions for each caption. Every rank must call this, and gets the same result."""
    corpus = corpus_of(collection)
    made = make_hard_captions(corpus, per_caption, seed, per_kind=per_kind)
    made_from: MadeFrom = {}
    for hard in made:
        made_from.setdefault((hard.photo, hard.right), []).append(hard.wrong)
    kinds = Counter(hard.kind for hard in made)
    log.log(
        logging.INFO if made else logging.WARNING,
        "data.hard_captions made %s from %s of %s (%s).",
        counted(len(made), "wrong caption"),
        f"{len(made_from):,}",
        counted(len(collection.captions), "caption"),
        ", ".join(f"{kind} {kinds[kind]:,}" for kind in KINDS),
    )
    not_english = sum(not corpus.parses[caption].is_english for caption in collection.captions)
    if not_english:
        log.info("It makes none from %s that tern does not recognise as English.", counted(not_english, "caption"))
    if per_kind and len({hard.photo for hard in made}) < 2:
        raise TernError(
            "Too few images got a hard caption, and data.hard_captions_per_kind trains on those alone. "
            "Hard captions need English captions that name colours, objects or relations. For other data, "
            "use experiment=finetune."
        )
    return made_from


def with_hard_captions(collection: Collection, made_from: MadeFrom) -> Collection:
    """Add the hard captions to their images' negatives."""
    wrong_captions: defaultdict[int, list[str]] = defaultdict(list)
    for (place, _), texts in made_from.items():
        wrong_captions[place] += texts
    images = (
        replace(image, negatives=tuple(dict.fromkeys([*image.negatives, *wrong_captions[place]])))
        for place, image in enumerate(collection.images)
    )
    return replace(collection, images=tuple(images))


def captions_with_hard_ones(collection: Collection, made_from: MadeFrom) -> np.ndarray:
    """[captions]: the indices of the collection's captions from which a hard caption was made."""
    pairs = zip(collection.caption_images.tolist(), collection.captions, strict=True)
    return np.flatnonzero([pair in made_from for pair in pairs])


def corpus_of(collection: Collection) -> Corpus:
    images = collection.images
    groups = [image.group or place for place, image in enumerate(images)]
    return Corpus([image.captions for image in images], cached_parses(collection.captions), groups)


def cached_parses(captions: Sequence[str]) -> dict[str, ParsedCaption]:
    """Each caption's parse, from the disk cache where it is there. The ranks share the work."""
    distinct = list(dict.fromkeys(captions))
    parses: list[ParsedCaption] = []
    with progress("Parsing captions", len(distinct)) as advance:
        for batch in sharded_map(_parse_batch, batches_of(distinct, _CAPTIONS_AT_ONCE)):
            parses += map(_from_json, batch)
            advance(len(batch))
    return dict(zip(distinct, parses, strict=True))


def _parse_batch(captions: Sequence[str]) -> list[bytes]:
    """Each caption's parse, as JSON."""
    entry = CachedItems("parses", _parser_identity())
    keys = [json.dumps(caption).encode() for caption in captions]
    parses = {caption: parse for caption, parse in zip(captions, entry.get(keys), strict=True) if parse}
    missing = {key: caption for key, caption in zip(keys, captions, strict=True) if caption not in parses}
    if missing:
        trees = dependency_trees(list(missing.values()), load_parser())
        for caption, tree in zip(missing.values(), trees, strict=True):
            parses[caption] = json.dumps(parse_caption(caption, tree)).encode()
        entry.put(list(missing), [parses[caption] for caption in missing.values()])
    return [parses[caption] for caption in captions]


def _from_json(stored: bytes) -> ParsedCaption:
    is_english, words, tuples, slots, pairs = json.loads(stored)
    return ParsedCaption(
        is_english, words, list(map(tuple, tuples)), list(map(Slot._make, slots)), list(map(tuple, pairs))
    )


@cache
def _parser_identity() -> list[str]:
    """All that decides a parse: spaCy's model, and tern's rules and tables."""
    try:
        model = find_spacy_model()
    except ParserUnavailable as error:
        raise TernError(
            f"data.hard_captions needs spaCy's {DEFAULT_MODEL}, which is neither installed nor on hand from the hub. "
            f"Install it with `python -m spacy download {DEFAULT_MODEL}`."
        ) from error
    rules = sorted(file for file in Path(language.__file__).parent.rglob("*") if file.suffix in (".py", ".xz"))
    return [model.name, digest([*model.files, *rules])]
