"""The first exported images and their captions, on which the single vectors are compared with the full model."""

import numpy as np
import torch

from tern.data.relation import Relation, first_occurrences, text_key
from tern.data.scores import Scores
from tern.evaluation.metrics import mean_metrics, rank_folds
from tern.index.gallery import Entries, Item
from tern.models.encoding import Encoding
from tern.models.scorer import Cosine, Scorer

MOST_IMAGES = 1000


class Sample:
    def __init__(self, group_field: str | None) -> None:
        self._group_field = group_field
        self._groups: list[str] = []  # of the images; empty for one that is in none
        self._texts: list[str] = []
        self.images: list[Item] = []
        self._places: dict[str, int] = {}  # of the images, by id
        self._owners: list[int] = []  # of the captions
        self._parts: dict[str, list[Encoding]] = {"image": [], "caption": []}

    def add(self, kind: str, entries: Entries) -> None:
        """All images come before any caption."""
        items, places = entries.items, self._places
        if kind == "image":
            rows = list(range(min(len(items), MOST_IMAGES - len(places))))
            places |= {items[row].id: len(places) + row for row in rows}
            self.images += [items[row] for row in rows]
            self._groups += [str(items[row].fields.get(self._group_field or "", "")) for row in rows]
        else:
            owners = {row: places[item.image] for row, item in enumerate(items) if item.image in places}
            rows, self._owners = list(owners), [*self._owners, *owners.values()]
            self._texts += [str(items[row].text) for row in rows]
        if rows:
            self._parts[kind].append(entries.encoding[np.array(rows)])

    def compare(self, scorer: Scorer | None, device: torch.device) -> tuple[int, float, float] | None:
        """How many of the images have captions, and their rsum by single vectors and by `scorer`, if that differs."""
        if not self._owners:
            return None
        captioned, owners = np.unique(self._owners, return_inverse=True)
        images = Encoding.cat(self._parts.pop("image"))[captioned].to(device)
        captions = Encoding.cat(self._parts.pop("caption"))
        count, groups = len(owners), first_occurrences(self._groups[place] or int(place) for place in captioned)
        first_rows = first_occurrences(map(text_key, self._texts))
        relation = Relation((count, len(captioned)), np.arange(count), owners, np.ones(count), first_rows, groups)

        def rsum(own: Scorer) -> float:
            return mean_metrics(rank_folds(_Scores(own, captions, images), relation))["rsum"]

        single = rsum(Cosine())
        return len(captioned), single, single if scorer is None else rsum(scorer)


class _Scores(Scores):
    def __init__(self, scorer: Scorer, captions: Encoding, images: Encoding) -> None:
        self.scorer, self.captions, self.images, self.shape = scorer, captions, images, (len(captions), len(images))
        self.originals = first_occurrences(vector.tobytes() for vector in captions.vectors.numpy())

    @torch.no_grad()
    def cells(self, rows: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        images = self.images if columns is None else self.images[columns]
        return self.scorer.score(self.captions[rows].to(images.vectors.device), images).cpu().numpy()
