"""The rows of queries.csv for contrast items, and the bootstrap samples that a comparison draws from them."""

from collections.abc import Iterator

import numpy as np

from tern.evaluation.contrast.accuracy import Accuracies
from tern.evaluation.contrast.evaluation import ContrastEvaluation
from tern.evaluation.contrast.items import ItemScores
from tern.evaluation.outcomes import CONTRAST
from tern.io.text import spreadsheet_text


def item_rows(evaluation: ContrastEvaluation) -> Iterator[dict[str, str]]:
    """A row for each item, with the two captions that decide it: the lowest right one and the highest wrong one."""
    items = evaluation.items
    for number, (item, scores) in enumerate(zip(items.items, evaluation.result.scores, strict=True)):
        row = {
            "direction": "contrast",
            "fold": "1",
            "query": spreadsheet_text(item.where),
            "image": spreadsheet_text(item.image_id),
            "text": spreadsheet_text(item.right[np.argmin(scores.right)]),
            "wrong_text": spreadsheet_text(item.wrong[np.argmax(scores.wrong)]),
            "metric": CONTRAST + item.kind,
            "cluster": str(items.clusters[number] + 1),
            **_outcome(scores),
        }
        if evaluation.reranked:
            row |= {f"reranked_{name}": cell for name, cell in _outcome(evaluation.reranked.scores[number]).items()}
        yield row


def item_samples(rows: list[dict[str, str]], *, reranked: bool) -> dict[str, np.ndarray]:
    """The bootstrap samples of each metric, before or after reranking."""
    rank_heading = "reranked_rank" if reranked else "rank"
    kinds = [row["metric"].removeprefix(CONTRAST) for row in rows]
    clusters = np.array([int(row["cluster"]) - 1 for row in rows])
    return Accuracies(kinds, clusters, np.array([row[rank_heading] == "1" for row in rows])).samples()


def _outcome(scores: ItemScores) -> dict[str, str]:
    # Nine digits tell any two fp32 scores apart, so a tie in the table is a real one.
    right, wrong = f"{min(scores.right):.9g}", f"{max(scores.wrong):.9g}"
    return {"rank": str(scores.rank), "right_score": right, "wrong_score": wrong}
