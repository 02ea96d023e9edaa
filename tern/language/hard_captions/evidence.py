"""What a photo's captions say, and so which changes to one of them may leave it true."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cache

from tern.language.hard_captions import lexicon
from tern.language.hard_captions.slots import ATTRIBUTE, OBJECT, ParsedCaption, Slot
from tern.language.parser import SceneTuple
from tern.language.wordnet import visible_noun

# Two nouns come together if they share so many photos, and so many times more than by chance.
_FEWEST_SHARED_PHOTOS = 3
_LEAST_LIFT = 2.0
# Relations that may hold both ways, by their first or last word.
_MUTUAL = frozenset({"with", "near", "by", "beside", "between", "to", "from", "alongside", "against", "be"})
_MUTUAL |= {
    "face",
    "meet",
    "hug",
    "kiss",
    "embrace",
    "fight",
    "wrestle",
    "touch",
    "play",
    "race",
    "look",
    "smile",
    "talk",
}


class Evidence:
    """`photos` holds the parsed captions of each photo, or of each group of photos, under a key that methods take."""

    def __init__(self, photos: Mapping[Hashable, Sequence[ParsedCaption]]) -> None:
        self.photos = photos
        self.words = {photo: {word for caption in photos[photo] for word in caption.words} for photo in photos}
        self.nouns = {photo: list(filter(visible_noun, words)) for photo, words in self.words.items()}
        self.photos_with: defaultdict[str, set[Hashable]] = defaultdict(set)
        for photo, nouns in self.nouns.items():
            for noun in nouns:
                self.photos_with[noun].add(photo)
        self.come_together = cache(self._come_together)

    def contradict(self, first: Slot, second: Slot) -> bool:
        """Whether the words of two slots of the same part rule each other out."""
        if first.part != OBJECT:
            return lexicon.words_contradict(first.lemma, second.lemma)
        return lexicon.nouns_contradict(first.lemma, second.lemma) and not self.come_together(first.lemma, second.lemma)

    def mentions(self, photo: Hashable, slot: Slot) -> bool:
        """Whether any caption of the photo has the word of `slot`, or one that may mean the same."""
        words = self.words[photo]
        if slot.part == OBJECT:
            return slot.text in words or any(lexicon.may_be(noun, slot.lemma) for noun in self.nouns[photo])
        return slot.text in words or not words.isdisjoint(lexicon.agreeing_words(slot.lemma))

    def is_wrong_swap(self, photo: Hashable, caption: ParsedCaption, first: Slot, second: Slot) -> bool:
        if first.part == ATTRIBUTE:
            # "A black dog and a white puppy" may stay true, and so may "a red shirt and a white top".
            return (
                self.contradict(first, second)
                and lexicon.nouns_contradict(first.partner, second.partner)
                and not self._describes(photo, first.partner, second.lemma)
                and not self._describes(photo, second.partner, first.lemma)
            )
        if not lexicon.nouns_contradict(first.lemma, second.lemma):
            return False
        exchange = {first.lemma: second.lemma, second.lemma: first.lemma}
        between = [said for said in caption.tuples if len(said) == 3 and {said[0], said[2]} == set(exchange)]
        if between:
            return not any(_is_mutual(said[1]) or self._says(photo, said[::-1]) for said in between)
        # Otherwise the two must differ in what they are or do, as "a red shirt" does from "a blue hat".
        facts = [
            [said[1].split()[0] for said in caption.tuples if len(said) > 1 and said[0] == noun] for noun in exchange
        ]
        return any(
            lexicon.words_contradict(ours, theirs)
            and not self._describes(photo, first.lemma, theirs)
            and not self._describes(photo, second.lemma, ours)
            for ours in facts[0]
            for theirs in facts[1]
            if ours not in lexicon.PREPOSITIONS
        )

    def _describes(self, photo: Hashable, noun: str, word: str) -> bool:
        """Whether any caption gives this attribute or verb to the noun, in these words or the like."""
        for caption in self.photos[photo]:
            # The slots know the shirt of "a red and white shirt" where the scene graph may have missed it.
            said = [(slot.partner, slot.lemma) for slot in caption.slots if slot.part == ATTRIBUTE]
            said += [(found[0], found[1].split()[0]) for found in caption.tuples if len(found) > 1]
            for other_noun, other_word in said:
                if other_word in lexicon.agreeing_words(word) and not lexicon.nouns_contradict(noun, other_noun):
                    return True
        return False

    def _says(self, photo: Hashable, relation: SceneTuple) -> bool:
        return any(relation in caption.tuples for caption in self.photos[photo])

    def _come_together(self, first: str, second: str) -> bool:
        """Such nouns name one thing, or one is likely in a photo of the other without being named."""
        ours, theirs = self.photos_with[first], self.photos_with[second]
        shared = len(ours & theirs)
        return shared >= _FEWEST_SHARED_PHOTOS and shared * len(self.photos) >= _LEAST_LIFT * len(ours) * len(theirs)


def _is_mutual(relation: str) -> bool:
    words = relation.split()
    return words[0] in _MUTUAL or words[-1] in _MUTUAL
