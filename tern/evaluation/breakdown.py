"""`by=FIELD`: the figures of the queries that have each value of a field, all against the whole gallery."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tern.data.collection import Collection
from tern.data.field_roles import find_field, image_labels, labels_of
from tern.evaluation.outcomes import DIRECTIONS, RECALL_DEPTHS, Fold
from tern.evaluation.queries import Queries

NO_VALUE = "(none)"


@dataclass(frozen=True)
class Breakdown:
    """A query counts under each of its values: a text has those of all its rows, and an image those of its own."""

    field: str
    labels: dict[str, Sequence[Sequence[str]]]  # by direction, for each row or column of the score matrix

    @staticmethod
    def of(wanted: str, collection: Collection, queries: Queries) -> "Breakdown":
        """A judged query takes a field from its own table, and else from its right images."""
        judged = dict.fromkeys(name for fields in queries.fields for name in fields if name)
        name = find_field({**judged, **collection.kinds}, wanted, "to break the figures down by")
        of_images = [image_labels(image, name) for image in collection.images]
        of_texts: list[list[str]] = [[] for _ in queries.texts]
        for row, first in enumerate(queries.relation.first_rows[: len(of_texts)]):
            if name in judged:
                of_texts[first] += labels_of(queries.fields[row].get(name))
            elif queries.are_judged:
                of_texts[first] += [label for image in queries.right_images(row) for label in of_images[image]]
            else:
                of_texts[first] += labels_of(collection.caption_fields[row].get(name))
        return Breakdown(name, {"t2i": of_texts, "i2t": of_images})

    def summary(self, folds: Sequence[Fold]) -> dict[str, Any]:
        """`by` in metrics.json. The values with the most queries come first."""
        values = defaultdict[str, dict[str, Any]](lambda: {"queries": {}, "metrics": {}})
        for direction in folds[0]:
            parts = [fold[direction].figures() for fold in folds]
            figures = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            members = defaultdict[str, list[int]](list)
            for place, query in enumerate(np.concatenate([fold[direction].queries for fold in folds])):
                for label in dict.fromkeys(self.labels[direction][query] or [NO_VALUE]):
                    members[label].append(place)
            for label, places in members.items():
                values[label]["queries"][direction] = len(places)
                for name, column in figures.items():
                    if not np.isnan(column[places]).all():
                        values[label]["metrics"][f"{direction}/{name}"] = float(np.nanmean(column[places]))
        for value in values.values():
            if len(value["queries"]) == len(DIRECTIONS):
                value["metrics"]["rsum"] = sum(value["metrics"][f"{d}/r{k}"] for d in DIRECTIONS for k in RECALL_DEPTHS)
        order = sorted(values, key=lambda label: (-values[label]["queries"].get("t2i", 0), label))
        return {"field": self.field, "values": {label: values[label] for label in order}}
