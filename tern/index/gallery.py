"""The gallery that a search ranks: images or captions, looked up by id, wherever they are stored."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from tern.index.conditions import FieldCondition
from tern.index.items import Item
from tern.io.unicode import spellings
from tern.models.encoding import Encoding

SAMPLE_SIZE = 256


class Gallery(ABC):
    """The images or the captions of a local index, or the images of a collection. Threads may share it."""

    name: str  # "images" or "captions"

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Item]: ...

    @abstractmethod
    def known_ids(self, ids: Sequence[str]) -> list[str]:
        """Those of `ids` that the gallery has, once each, in the gallery's order."""

    @abstractmethod
    def find(self, item_id: str) -> Item | None:
        """The item with this id, if there is one."""

    @abstractmethod
    def items(self, ids: Sequence[str]) -> list[Item]:
        """The items with these known ids, in their order."""

    @abstractmethod
    def encoding(self, ids: Sequence[str], *, with_boxes: bool = False) -> Encoding:
        """The stored encodings of one or more known ids, in their order."""

    @property
    @abstractmethod
    def sample(self) -> Encoding:
        """The encodings of some random items, from which to estimate the mean and spread of a query's scores."""

    @property
    @abstractmethod
    def has_boxes(self) -> bool: ...

    @abstractmethod
    def ignoring_case(self, condition: FieldCondition) -> FieldCondition:
        """A user's condition, in the form in which this gallery's candidates ignore the letter case of texts."""

    @abstractmethod
    def id_of_alias(self, alias: str) -> str | None:
        """The id whose `public_id` is this alias, if there is one."""

    def for_one_search(self) -> "Gallery":
        """The same gallery, for one thread to make several lookups of the same ids."""
        return self

    def stored_ids(self, ids: Sequence[str]) -> list[str]:
        """Each id as the gallery spells it, since a file's name from macOS differs in Unicode from the one typed.

        An id that the gallery lacks in every spelling stays as it is.
        """
        accented = [item_id for item_id in ids if not item_id.isascii()]
        known = set(self.known_ids(accented))
        unknown = [item_id for item_id in accented if item_id not in known]
        known.update(self.known_ids([other for item_id in unknown for other in spellings(item_id)]))
        return [next((spelling for spelling in spellings(item_id) if spelling in known), item_id) for item_id in ids]
