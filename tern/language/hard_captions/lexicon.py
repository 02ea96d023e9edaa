"""Says which words rule each other out. A changed word makes a caption wrong only if it contradicts the old one.

"A brown dog" may well be "a large dog", "a tan dog" or "a brown puppy", but it is not "a white dog" or "a brown horse".
Attributes and relations are looked up in the lists here, and nouns in WordNet too.
"""

from functools import cache

from tern.language.wordnet import synsets, visible_noun

# Each list holds alternatives, divided by "|". Two of its words contradict unless some alternative has both.
# Words are lemmas, with "_" for a space.
_COLOURS = """
    black navy | black gray grey | gray grey silver white | white cream beige blond blonde | green teal turquoise
    | brown tan beige khaki golden gold blond blonde | yellow golden gold tan beige cream blond blonde
    | orange yellow golden gold | orange red brown | orange tan | brown yellow | red maroon pink | pink purple maroon
    | blue navy teal turquoise | blue navy purple
"""
_ATTRIBUTES = (
    _COLOURS,
    "two | three | four | five | six",
    "small little tiny | large big huge giant",
    "young little small teenage | old elderly",
    "long tall | short",
    "wet | dry",
    "open | closed",
    "empty | crowded busy",
    "shallow | deep",
    "indoor | outdoor",
    "sunny clear | cloudy rainy foggy",
    "male | female",
    "striped plaid | floral | spotted",
    "wooden wood | metal steel iron wire | plastic rubber | stone concrete cement | brick | glass | leather | denim",
    "snowy snow-covered icy | grassy | sandy dirt muddy dusty | rocky dirt gravel | paved gravel",
    "soccer football | rugby football | tennis | baseball softball | basketball | hockey | volleyball | golf",
)
_VERBS = (
    """sit ride | sit crouch squat kneel | lie lay sleep | sit sleep | stand ride | stand walk | walk hike climb
    | run jog race | race ride | run jump leap hop | jump leap hop fly dive ride | jump leap climb | swim dive float
    | crawl climb""",
    """hold carry catch grab | throw toss | kick hit | chase catch | wear carry | ride | hold carry push
    | hold carry grab pull drag | hold carry catch eat drink chew bite""",
    "smile laugh | cry",
)
_PREPOSITIONS = (
    """on on_top_of atop over above | on in inside | under underneath beneath below | behind | in_front_of outside
    | next_to beside in_front_of outside""",
    "up | down",
    "into | out_of",
    "toward towards | away_from",
)
# WordNet cannot tell whether a surfer is a man, so people contradict by these lists alone.
_PEOPLE = (
    "man guy boy gentleman male father | woman lady girl female mother",
    "baby infant toddler child kid | man guy gentleman father woman lady mother adult",
)
# Nouns for the same thing, or for things that are hard to tell apart, which WordNet does not join.
_LOOKALIKES = """
    grass field lawn yard backyard park meadow garden hill hillside playground | beach sand shore shoreline dune desert
    | water ocean sea lake river pond stream creek pool puddle rapid | water beach shore ocean sea lake
    | water fountain sprinkler waterfall | street road sidewalk pavement walkway city curb alley | snow ice slope
    | trail road track dirt mud | dirt mud sand field | hill hillside mountain mountainside slope cliff rock dune ledge
    | rock stone boulder ledge wall | wood tree bush park | stick log wood | building house store shop restaurant wall
    | fence gate railing rail handrail hurdle barrier bar pole | stair staircase | dock pier deck bridge platform
    | shirt sweater sweatshirt jersey jacket coat vest uniform blouse costume | dress skirt costume robe
    | suit swimsuit bikini trunk short | suit jacket coat uniform costume | hat cap helmet | short jean trouser
    | bag backpack purse | bike bicycle motorcycle motorbike scooter | car truck van jeep | boat raft canoe kayak
    | bench chair couch sofa | toy ball disc doll rope | rope leash | collar leash harness | cup bottle drink beer glass
"""
# Nouns that are true of most photos or name a part of something, and those that WordNet takes in another sense.
_VAGUE_LIST = """
    air area base bottom camera climb closeup corner device direction edge end equipment front gear ground floor
    landscape left light match midair middle photo photograph picture piece place scene seat setting side sky spot stand
    structure sun surface terrain top clothing tail paw wing bat cricket climber shepherd stroller coaster orange
"""
VAGUE_NOUNS = frozenset(_VAGUE_LIST.split())
# Going up one of these looks like going down it.
LEVEL_WAYS = frozenset({"street", "road", "sidewalk", "path", "trail", "track", "field", "beach", "river", "alley"})


class Alternatives:
    """Some of the lists above."""

    def __init__(self, *lists: str) -> None:
        self.places: dict[str, dict[int, set[int]]] = {}  # for each word: by list, the alternatives that have it
        for number, text in enumerate(lists):
            for alternative, words in enumerate(text.split("|")):
                for word in words.split():
                    self.places.setdefault(word.replace("_", " "), {}).setdefault(number, set()).add(alternative)

    def __contains__(self, word: str) -> bool:
        return word in self.places

    def contradict(self, first: str, second: str) -> bool:
        return not all(self._agreements(first, second))

    def agree(self, first: str, second: str) -> bool:
        """Whether a list has both words, and none sets them against each other."""
        agreements = self._agreements(first, second)
        return bool(agreements) and all(agreements)

    def _agreements(self, first: str, second: str) -> list[bool]:
        """For each list that has both words, whether they share an alternative."""
        ours, theirs = self.places.get(first, {}), self.places.get(second, {})
        return [bool(ours[number] & theirs[number]) for number in ours if number in theirs]


ATTRIBUTES = Alternatives(*_ATTRIBUTES)
COLOURS = Alternatives(_COLOURS)
VERBS = Alternatives(*_VERBS)
PREPOSITIONS = Alternatives(*_PREPOSITIONS)
_LISTED = Alternatives(*_ATTRIBUTES, *_VERBS, *_PREPOSITIONS)
_PERSONS = Alternatives(*_PEOPLE)
_ALIKE = Alternatives(_LOOKALIKES)
_NUMBERS = {"2": "two", "3": "three", "4": "four", "5": "five", "6": "six", "couple": "two", "pair": "two"}


@cache
def words_contradict(first: str, second: str) -> bool:
    """For two attributes, verbs or prepositions."""
    return _LISTED.contradict(first, second)


@cache
def agreeing_words(word: str) -> frozenset[str]:
    """The attribute, verb or preposition, and those that people may say in its place."""
    numbers = [other for other, number in _NUMBERS.items() if number == word]
    return frozenset([word, *numbers, *(other for other in _LISTED.places if _LISTED.agree(word, other))])


@cache
def nouns_contradict(first: str, second: str) -> bool:
    if is_person(first) and is_person(second):
        return _PERSONS.contradict(first, second)
    return not (may_be(first, second) or may_be(second, first))


@cache
def may_be(named: str, other: str) -> bool:
    """Whether what a caption calls `named` may also be called `other`: a poodle is a dog, and a lawn a field."""
    if named == other or _ALIKE.agree(named, other):
        return True
    if named in _PERSONS and other in _PERSONS:
        return not _PERSONS.contradict(named, other)
    noun = visible_noun(named)
    if noun is None or is_person(named) != is_person(other):  # WordNet also knows a dog as a fellow
        return False
    return other in noun.broader or bool(synsets(named) & synsets(other))


def is_living(noun: str) -> bool:
    known = visible_noun(noun)
    return known is not None and known.category in ("person", "animal")


def is_person(noun: str) -> bool:
    known = visible_noun(noun)
    return noun in _PERSONS or (known is not None and known.category == "person")
