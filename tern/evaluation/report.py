"""`report.html`: one file with the metrics, their curves, the best and worst queries, and what words matched."""

import base64
import io
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from tern.data.photos import read_photo
from tern.errors import TernError
from tern.evaluation import tables
from tern.evaluation.image_ranking import ImageEvaluation
from tern.evaluation.notes import notes
from tern.evaluation.origin import flattened
from tern.evaluation.outcomes import NDCG_DEPTH, Outcomes
from tern.evaluation.protocols import Evaluation

_EXAMPLES, _HITS = 4, 5
_MOST_WORDS = 24
_THUMBNAIL_PIXELS = 220


@dataclass(frozen=True)
class Chart:
    title: str
    curves: dict[str, np.ndarray]  # by direction, at k = 1, 2 and so on, up to NDCG_DEPTH
    ceiling: float

    @property
    def ticks(self) -> np.ndarray:
        """The y-axis ticks: round values that enclose the curves."""
        values = np.concatenate(list(self.curves.values()))
        steps = self.ceiling * np.array([0.01, 0.02, 0.05, 0.1, 0.2])
        step = steps[np.searchsorted(5 * steps, np.ptp(values)).clip(max=len(steps) - 1)]
        low = min(np.floor(values.min() / step), round(self.ceiling / step) - 1)
        return step * np.arange(low, max(np.ceil(values.max() / step - 1e-9), low + 1) + 1)


@dataclass(frozen=True)
class Example:
    """One query with what was found for it. Items are rows or columns of the score matrix."""

    query: int
    rank: str
    hits: list[int]
    right: list[int]  # all its right answers


class Thumbnail(NamedTuple):
    url: str
    aspect: float  # width over height


def render_report(evaluation: Evaluation | ImageEvaluation) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    collection = evaluation.setup.collection

    @cache
    def thumbnail(image: int) -> Thumbnail | None:
        try:
            photo = read_photo(collection, collection.images[image])
        except TernError:  # the page shows the image's id in its place
            return None
        photo.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
        photo.save(buffer := io.BytesIO(), "JPEG", quality=80)
        return Thumbnail(
            "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode(), photo.width / photo.height
        )

    @cache
    def word_matches(row: int, image: int) -> list[Any]:
        """Empty without a photo to draw on, and for a model that matches no words."""
        assert isinstance(evaluation, Evaluation)
        model, text = evaluation.model, evaluation.setup.queries.texts[row]
        matches = model.word_matches(collection, text, image) if model and thumbnail(image) else []
        return [match for match in matches if any(map(str.isalnum, match.word))][:_MOST_WORDS]

    common = {"summary": evaluation.summary, "tables": tables, "collection": collection, "thumbnail": thumbnail}
    common |= {"flattened": flattened, "notes": notes(evaluation.summary), "texts": evaluation.setup.queries.texts}
    if isinstance(evaluation, ImageEvaluation):
        return environment.get_template("report_images.html.jinja").render(common, examples=_samples(evaluation))
    return environment.get_template("report.html.jinja").render(
        common,
        published=tables.PUBLISHED.get(evaluation.summary["published"]),
        charts=_charts(evaluation),
        examples={direction: best_and_worst(evaluation, direction) for direction in evaluation.folds[0]},
        sample_pairs=_sample_pairs(evaluation),
        word_matches=word_matches,
    )


def _evenly_spaced(count: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, _EXAMPLES).astype(int)).tolist()


def _sample_pairs(evaluation: Evaluation) -> dict[int, int]:
    """Some texts' rows, each with a right image."""
    queries = evaluation.setup.queries
    return {row: images[0] for row in _evenly_spaced(len(queries.texts)) if (images := queries.right_images(row))}


def _samples(evaluation: ImageEvaluation) -> dict[int, dict[str, list[int]]]:
    """Some query images, with each ranking's first results. Without a relevance, graphs have scored only the listed
    pairs."""
    others = evaluation.others if evaluation.setup.relevances else {}
    rankings = {"model": evaluation.scores} | {name: other.scores for name, other in others.items()}
    tops = {tables.RANKING_LABELS[name]: evaluation.top(scores).items for name, scores in rankings.items()}
    queries = _evenly_spaced(len(evaluation.scores))
    return {query: {label: top[query, :_HITS].tolist() for label, top in tops.items()} for query in queries}


def _charts(evaluation: Evaluation) -> list[Chart]:
    def recalls(outcomes: Outcomes) -> np.ndarray:
        return 100 * np.mean(list(outcomes.recalls.values()), axis=1)

    def ndcgs(outcomes: Outcomes, name: str) -> np.ndarray:
        return np.ma.masked_invalid(outcomes.ndcg[name][:, :NDCG_DEPTH]).mean(axis=0).filled(0)

    folds = evaluation.folds
    charts = [Chart("Recall@k", {way: np.mean([recalls(fold[way]) for fold in folds], 0) for way in folds[0]}, 100)]
    for name in evaluation.setup.relevances:
        curves = {way: np.mean([ndcgs(fold[way], name) for fold in folds], 0) for way in folds[0]}
        if len(curves["t2i"]) > 1:
            charts.append(Chart(f"nDCG@k, {tables.RELEVANCE_LABELS.get(name, name)}", curves, 1))
    return charts


def best_and_worst(evaluation: Evaluation, direction: str) -> dict[str, list[Example]]:
    """The queries with the lowest and highest ranks, one per cluster. nDCG orders those of equal rank."""
    sides = [fold[direction] for fold in evaluation.folds]
    ranks = np.concatenate([side.ranks for side in sides])
    queries = np.concatenate([side.queries for side in sides])
    hits = [own for side in sides for own in side.top.items[:, :_HITS]]
    merit = np.zeros(len(ranks))
    for name in evaluation.setup.relevances:
        merit += np.nan_to_num(np.concatenate([side.ndcg[name][:, -1] for side in sides]))
    clusters = np.concatenate([len(sides) * side.clusters + fold for fold, side in enumerate(sides)])
    asked = evaluation.setup.queries

    def example(place: int) -> Example:
        query = int(queries[place])
        if direction == "t2i":
            right = asked.right_images(query)
        else:
            right = np.flatnonzero(asked.relation.weights(np.arange(len(asked.texts)), np.array([query]))).tolist()
        rank = f"rank {round(ranks[place] + 1, 1):g}" if ranks[place] < np.inf else "no right image was found"
        return Example(query, rank, hits[place].tolist(), right)

    def leading(order: np.ndarray) -> list[Example]:
        firsts = np.sort(np.unique(clusters[order], return_index=True)[1])
        return [example(place) for place in order[firsts[:_EXAMPLES]]]

    order = np.lexsort((-merit, ranks))
    return {"Best": leading(order), "Worst": leading(order[::-1])}
