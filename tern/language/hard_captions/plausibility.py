"""Estimates from the captions themselves whether a changed caption is as usual as the original."""

from collections import Counter
from collections.abc import Iterable, Sequence

from tern.language.hard_captions.slots import ParsedCaption, Slot

Context = tuple[str, str]  # how a word stands to a slot, and that word

_SMOOTHING = 0.5  # added to the observed and the expected count, so that a rare pair of words says little


class Plausibility:
    """A naive Bayes model of the word in a slot, given the rest of the caption's scene graph."""

    def __init__(self, photos: Iterable[Sequence[ParsedCaption]]) -> None:
        """Each count is of photos. The captions of one photo repeat each other, and would vouch for their own words."""
        self.pair_counts: Counter[tuple[Context, str]] = Counter()
        self.context_counts: Counter[Context] = Counter()
        self.word_counts: Counter[str] = Counter()
        for captions in photos:
            slots = [(caption, slot) for caption in captions for slot in caption.slots]
            pairs = {(context, slot.text) for caption, slot in slots for context in _scene(caption, slot)}
            self.pair_counts.update(pairs)
            self.context_counts.update(context for context, _ in pairs)
            self.word_counts.update({slot.text for _, slot in slots})
        self.slot_count = self.word_counts.total()

    def trade_odds(self, caption: ParsedCaption, slot: Slot, new: str) -> float:
        """One caption's factor in the odds of a trade: how many times better the `new` word fits than the old one,
        judging by the other photos. The neighbouring words are the same for both captions, and so cancel.

        How common the two words are is left out, since that cancels when two slots exchange their words.
        """
        old = slot.text
        odds = 1.0
        for context in _scene(caption, slot):
            chance = (self.context_counts[context] - 1) / self.slot_count
            odds *= _lift(self.pair_counts.get((context, new), 0), chance * self.word_counts[new])
            odds /= _lift(self.pair_counts[context, old] - 1, chance * self.word_counts[old])
        return odds


def _lift(observed: int, expected: float) -> float:
    return (observed + _SMOOTHING) / (expected + _SMOOTHING)


def _scene(caption: ParsedCaption, slot: Slot) -> list[Context]:
    """The other words of the caption's scene graph."""
    words = dict.fromkeys(word for said in caption.tuples for term in said for word in term.split())
    known = f"{slot.lemma} {slot.partner}".split()
    return [("with", word) for word in words if word not in known]
