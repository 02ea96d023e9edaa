"""Renders report.html: one self-contained page with an evaluation's metrics, curves, and best and worst queries."""

import base64
import io
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from tern.errors import TernError
from tern.evaluation import tables
from tern.evaluation.contrast.evaluation import ContrastEvaluation
from tern.evaluation.contrast.failures import failures_by_kind, failures_of_reranking, marked_words
from tern.evaluation.cross_modal import CrossModalEvaluation
from tern.evaluation.image_to_image import ImageEvaluation, top_other_images
from tern.evaluation.notes import notes
from tern.evaluation.origin import flattened
from tern.evaluation.outcomes import NDCG_DEPTH
from tern.evaluation.query_table import Evaluation
from tern.evaluation.report_training import Axis, TrainingCurves
from tern.evaluation.task import EvaluationTask
from tern.io.photos import open_photo

_EXAMPLES = 4  # queries in each list of examples
_HITS = 5  # results shown for each example
_MAX_WORDS = 24  # of a text, whose matching regions are shown
_THUMBNAIL_PIXELS = 220
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


@dataclass(frozen=True)
class Chart:
    """A metric plotted over the depth k."""

    title: str
    curves: dict[str, np.ndarray]  # by direction, at k = 1, 2 and so on, up to NDCG_DEPTH
    ceiling: float  # the metric's highest possible value

    @property
    def ticks(self) -> np.ndarray:
        """The y-axis ticks: round values that enclose the curves."""
        values = np.concatenate(list(self.curves.values()))
        steps = self.ceiling * np.array([0.01, 0.02, 0.05, 0.1, 0.2])
        step = steps[np.searchsorted(5 * steps, np.ptp(values)).clip(max=len(steps) - 1)]
        low = min(np.floor(values.min() / step), round(self.ceiling / step) - 1)
        return step * np.arange(low, max(np.ceil(values.max() / step - 1e-9), low + 1) + 1)


@dataclass(frozen=True)
class ExampleQuery:
    """One query with its top results. Items are rows or columns of the score matrix."""

    query: int
    rank: str
    hits: list[int]
    right: list[int]  # all its right answers


class Thumbnail(NamedTuple):
    url: str  # a data URL
    aspect: float  # width over height


def render_report(evaluation: Evaluation) -> str:
    """The page, as HTML."""
    collection = evaluation.task.collection
    texts = evaluation.task.queries.texts
    thumbnail = cache(partial(_thumbnail, evaluation.task))
    common = {
        "summary": evaluation.summary,
        "notes": notes(evaluation.summary),
        "collection": collection,
        "texts": texts,
        "tables": tables,
        "thumbnail": thumbnail,
        "flattened": flattened,
    }
    if isinstance(evaluation, ImageEvaluation):
        template = _TEMPLATES.get_template("report_images.html.jinja")
        return template.render(common, examples=_sample_image_queries(evaluation))
    model = evaluation.model
    common |= {"training": TrainingCurves.of(model) if model and model.history else None, "Axis": Axis}
    if isinstance(evaluation, ContrastEvaluation):
        results = {"the model": evaluation.result, "reranked": evaluation.reranked}
        return _TEMPLATES.get_template("report_contrast.html.jinja").render(
            common,
            items=evaluation.items,
            results={label: result for label, result in results.items() if result},
            failures_by_kind=failures_by_kind(evaluation),
            failures_of_reranking=failures_of_reranking(evaluation),
            marked_words=marked_words,
        )

    @cache
    def word_matches(row: int, image: int) -> list[Any]:
        """Each word's best region, without punctuation. Empty if there is no photo, or the model aligns no words."""
        if model is None or thumbnail(image) is None:
            return []
        matches = model.word_matches(collection, texts[row], image)
        return [match for match in matches if any(map(str.isalnum, match.word))][:_MAX_WORDS]

    return _TEMPLATES.get_template("report.html.jinja").render(
        common,
        published=tables.PUBLISHED.get(evaluation.summary["published"]),
        charts=_charts(evaluation),
        examples={direction: _best_and_worst(evaluation, direction) for direction in evaluation.folds[0]},
        sample_pairs=_sample_pairs(evaluation),
        word_matches=word_matches,
    )


def _thumbnail(task: EvaluationTask, image: int) -> Thumbnail | None:
    """None if the photo cannot be read. The page then shows the image's id."""
    try:
        photo = open_photo(task.photo(image)).copy()  # a data set may hold the very image, and it is shrunk below
    except TernError:
        return None
    photo.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    jpeg = io.BytesIO()
    photo.save(jpeg, "JPEG", quality=80)
    url = "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
    return Thumbnail(url, photo.width / photo.height)


def _evenly_spaced(count: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, _EXAMPLES).astype(int)).tolist()


def _sample_pairs(evaluation: CrossModalEvaluation) -> dict[int, int]:
    """The rows of a few evenly spaced texts, each mapped to one of its right images."""
    queries = evaluation.task.queries
    right_images = {row: queries.right_images(row) for row in _evenly_spaced(len(queries.texts))}
    return {row: images[0] for row, images in right_images.items() if images}


def _sample_image_queries(evaluation: ImageEvaluation) -> dict[int, dict[str, list[int]]]:
    """A few evenly spaced query images, each with its top results in every ranking, by the ranking's label."""
    rankings = {"the model": evaluation.scores}
    if evaluation.task.relevances:  # without a relevance, a reranker has scored only the judged and rated pairs
        for key, label in tables.ranking_labels(evaluation.summary).items():
            rankings[label] = evaluation.alternatives[key].scores
    tops = {label: top_other_images(scores).items for label, scores in rankings.items()}
    queries = _evenly_spaced(len(evaluation.scores))
    return {query: {label: top[query, :_HITS].tolist() for label, top in tops.items()} for query in queries}


def _charts(evaluation: CrossModalEvaluation) -> list[Chart]:
    """Recall@k, and nDCG@k for each relevance. Each curve is the mean over the folds."""

    def recall_curve(direction: str) -> np.ndarray:
        per_fold = [100 * np.mean(list(fold[direction].recalls.values()), axis=1) for fold in evaluation.folds]
        return np.mean(per_fold, axis=0)

    def ndcg_curve(direction: str, name: str) -> np.ndarray:
        per_query = [np.ma.masked_invalid(fold[direction].ndcg[name][:, :NDCG_DEPTH]) for fold in evaluation.folds]
        return np.mean([curves.mean(axis=0).filled(0) for curves in per_query], axis=0)

    directions = list(evaluation.folds[0])
    charts = [Chart("Recall@k", {direction: recall_curve(direction) for direction in directions}, 100)]
    for name in evaluation.task.relevances:
        curves = {direction: ndcg_curve(direction, name) for direction in directions}
        if len(curves["t2i"]) > 1:
            charts.append(Chart(f"nDCG@k, {tables.RELEVANCE_LABELS.get(name, name)}", curves, 1))
    return charts


def _best_and_worst(evaluation: CrossModalEvaluation, direction: str) -> dict[str, list[ExampleQuery]]:
    """The queries with the lowest and highest ranks, one per cluster. Ties in rank are broken by nDCG."""
    folds = [fold[direction] for fold in evaluation.folds]
    ranks = np.concatenate([fold.ranks for fold in folds])
    queries = np.concatenate([fold.queries for fold in folds])
    hits = [results for fold in folds for results in fold.top.items[:, :_HITS]]
    ndcg_sums = np.zeros(len(ranks))
    for name in evaluation.task.relevances:
        ndcg_sums += np.nan_to_num(np.concatenate([fold.ndcg[name][:, -1] for fold in folds]))
    # Each fold numbers its clusters from 0, so make the numbers unique across folds.
    clusters = np.concatenate([len(folds) * fold.clusters + number for number, fold in enumerate(folds)])
    texts = evaluation.task.queries

    def example(position: int) -> ExampleQuery:
        query = int(queries[position])
        if direction == "t2i":
            right = texts.right_images(query)
        else:
            right = np.flatnonzero(texts.relation.weights(np.arange(len(texts.texts)), np.array([query]))).tolist()
        rank = f"rank {round(ranks[position] + 1, 1):g}" if ranks[position] < np.inf else "no right image was found"
        return ExampleQuery(query, rank, hits[position].tolist(), right)

    def first_examples(order: np.ndarray) -> list[ExampleQuery]:
        _, first_of_each_cluster = np.unique(clusters[order], return_index=True)
        return [example(position) for position in order[np.sort(first_of_each_cluster)[:_EXAMPLES]]]

    order = np.lexsort((-ndcg_sums, ranks))
    return {"Best": first_examples(order), "Worst": first_examples(order[::-1])}
