"""Makes wrong captions that word counts do not give away.

To replace a word, two captions of different photos trade words that stand in the same surroundings. So the wrong
captions have just the words and word pairs of the right ones that they were made from. To draw a word by its frequency
would not do that: a common word would more often give way to a rare one than the reverse. A trade is kept with the
ratio of the probabilities of the new captions and the old, as in the Metropolis rule.

A swap exchanges two words within one caption. Many give unlikely captions, such as "a green dog on brown grass". They
are kept, since the likely ones alone are too few to learn word order from.

Nothing is ever added, since a model would learn that the longer caption is the wrong one.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import islice, zip_longest
from random import Random
from typing import NamedTuple

from tern.data.relation import text_key
from tern.language.hard_captions.evidence import Evidence
from tern.language.hard_captions.plausibility import Plausibility
from tern.language.hard_captions.rewriting import rewritten
from tern.language.hard_captions.slots import ATTRIBUTE, OBJECT, RELATION, ParsedCaption, Slot

KINDS = ("swap_attribute", "swap_object", "replace_attribute", "replace_object", "replace_relation")
_MOST_WAITING = 32  # slots that wait for a trade in the same surroundings; this bounds the work for each


class HardCaption(NamedTuple):
    photo: int
    right: str
    wrong: str
    kind: str  # one of KINDS


class _Place(NamedTuple):
    """A slot in one of a photo's captions."""

    photo: int
    caption: str
    slot: Slot


class Corpus:
    """Captions, with what they tell of words and of each photo. A photo is known by its place in `photos`.

    Args:
        photos: each photo's right captions.
        parses: of all those captions.
        groups: [photos]. The captions of photos with equal values are right for each of them.
    """

    def __init__(
        self, photos: Sequence[Sequence[str]], parses: Mapping[str, ParsedCaption], groups: Sequence[Hashable]
    ) -> None:
        self.photos = photos
        self.parses = parses
        self.groups = groups
        by_group: defaultdict[Hashable, dict[str, ParsedCaption]] = defaultdict(dict)
        for group, captions in zip(groups, photos, strict=True):
            by_group[group].update((caption, parses[caption]) for caption in captions)
        parsed = {group: list(captions.values()) for group, captions in by_group.items()}
        self.evidence = Evidence(parsed)
        self.plausibility = Plausibility(parsed.values())
        self.right_texts = {(group, text_key(caption)) for group in by_group for caption in by_group[group]}


def make_hard_captions(
    corpus: Corpus,
    per_caption: int,
    seed: int,
    kinds: Sequence[str] = KINDS,
    photos: Sequence[int] | None = None,
    per_kind: int | None = None,
) -> list[HardCaption]:
    """Up to `per_caption` wrong captions for each caption of `photos`, by default all, and `per_kind` of each kind.

    The kinds take turns, so that they are as equal in number as the captions allow.
    """
    generator = _Generator(corpus, range(len(corpus.photos)) if photos is None else photos, per_caption, Random(seed))
    makers = {
        "swap_attribute": generator.swaps(ATTRIBUTE),
        "swap_object": generator.swaps(OBJECT),
        "replace_attribute": generator.trades(ATTRIBUTE),
        "replace_object": generator.trades(OBJECT),
        "replace_relation": generator.trades(RELATION),
    }
    turns = zip_longest(*(islice(makers[kind], per_kind) for kind in kinds))
    return sorted(made for turn in turns for made in turn if made)


class _Generator:
    """Iterates over no set, since their order differs between processes, and all ranks must get the same result."""

    def __init__(self, corpus: Corpus, photos: Sequence[int], per_caption: int, random: Random) -> None:
        self.parses = corpus.parses
        self.groups = corpus.groups
        self.evidence = corpus.evidence
        self.plausibility = corpus.plausibility
        self.right_texts = corpus.right_texts
        self.per_caption = per_caption
        self.random = random
        self.captions = [(photo, text) for photo in photos for text in dict.fromkeys(corpus.photos[photo])]
        self.made: Counter[tuple[int, str]] = Counter()  # for each of `captions`
        self.wrong_texts: set[tuple[int, str]] = set()  # each with its photo

    def swaps(self, part: str) -> Iterator[HardCaption]:
        candidates = [(photo, text, pair) for photo, text in self.captions for pair in self.parses[text].pairs]
        self.random.shuffle(candidates)
        for photo, text, pair in candidates:
            parse = self.parses[text]
            first, second = (parse.slots[number] for number in pair)
            if first.part == part and self.evidence.is_wrong_swap(self.groups[photo], parse, first, second):
                wrong = rewritten(text, {first: second.text, second: first.text})
                made = [HardCaption(photo, text, wrong, f"swap_{part}")]
                if self._keep(made):
                    yield from made

    def trades(self, part: str) -> Iterator[HardCaption]:
        """Each trade gives two wrong captions. A slot takes part in at most one trade a round."""
        places = [
            _Place(photo, text, slot)
            for photo, text in self.captions
            for slot in self.parses[text].slots
            if slot.part == part
        ]
        for _ in range(self.per_caption):
            self.random.shuffle(places)
            waiting: defaultdict[tuple[str, ...], deque[_Place]] = defaultdict(lambda: deque(maxlen=_MOST_WAITING))
            traded = False
            for place in filter(self._has_room, places):
                slot = place.slot
                others = waiting[slot.before, slot.after, slot.partner, slot.grammar]
                for other in others:
                    if made := self._trade(place, other):
                        others.remove(other)
                        traded = True
                        yield from made
                        break
                else:
                    others.append(place)
            if not traded:
                return

    def _trade(self, first: _Place, second: _Place) -> list[HardCaption]:
        """Two wrong captions, or none."""
        evidence = self.evidence
        if not (evidence.contradict(first.slot, second.slot) and self._has_room(second)):
            return []
        directions = ((first, second), (second, first))
        if any(evidence.mentions(self.groups[taker.photo], giver.slot) for taker, giver in directions):
            return []
        odds = self.plausibility.trade_odds(self.parses[first.caption], first.slot, second.slot.text)
        odds *= self.plausibility.trade_odds(self.parses[second.caption], second.slot, first.slot.text)
        if self.random.random() >= odds:
            return []
        made = []
        for (photo, caption, slot), giver in directions:
            wrong = rewritten(caption, {slot: giver.slot.text})
            made.append(HardCaption(photo, caption, wrong, f"replace_{slot.part}"))
        return made if self._keep(made) else []

    def _has_room(self, place: _Place) -> bool:
        return self.made[place.photo, place.caption] < self.per_caption

    def _keep(self, made: list[HardCaption]) -> bool:
        """Record all of these, or none if one is a right caption or a repeat, or if its caption has enough."""
        keys = [(hard.photo, text_key(hard.wrong)) for hard in made]
        is_right = any((self.groups[photo], key) in self.right_texts for photo, key in keys)
        is_full = any(self.made[hard.photo, hard.right] >= self.per_caption for hard in made)
        if is_right or is_full or not self.wrong_texts.isdisjoint(keys):
            return False
        self.wrong_texts.update(keys)
        self.made.update((hard.photo, hard.right) for hard in made)
        return True
