"""The format of an evaluation's folder, and the migration of its older versions. See docs/formats.md."""

from collections.abc import Mapping
from typing import Any

from tern.evaluation.outcomes import RECALL_DEPTHS
from tern.io.manifest import FolderFormat

RESULTS = FolderFormat(kind="metrics", version=2, made_by="`tern evaluate`")
QUERIES = "queries.csv"

# The rows of queries.csv, by their direction and fold.
QueryRows = dict[tuple[str, str], list[dict[str, str]]]


def alone_key(reranker: str) -> str:
    """The section of metrics.json with a reranker's figures without the model. No other section's key ends so."""
    return "graph" if reranker == "graph" else f"{reranker}_alone"  # the first is as version 1 has it


def upgrade_summary(summary: Mapping[str, Any]) -> dict[str, Any]:
    """The contents of metrics.json, upgraded to the current version of the format.

    Its `ranks_sha256` is None if there is no queries.csv. It has a `protocol_variant` if its figures cannot be compared
    with current ones under the same protocol.
    """
    upgraded = dict(summary)
    if summary["version"] == 1:
        upgraded.setdefault("ranks_sha256", None)  # tern 0.1 kept no ranks
        if summary["protocol"] == "full":
            upgraded["protocol_variant"] = "full as tern 0.2 scored it"  # with one right image for each caption
        if "reranked" in summary:
            upgraded["reranked"] = {"reranker": "graph", **summary["reranked"]}
    return upgraded


def upgrade_query_rows(rows: QueryRows, summary: Mapping[str, Any]) -> None:
    """Add the columns that version 1 lacks. In that version each image is a cluster, and hits follow from the rank."""
    if summary["version"] != 1 or summary["protocol"] == "i2i":
        return
    for (_, fold), queries in rows.items():
        clusters = {row["image"]: str(number) for number, row in enumerate(rows["i2t", fold], start=1)}
        for row in queries:
            row["cluster"] = clusters[row["image"]]
            for k in RECALL_DEPTHS:
                row[f"hit_{k}"] = "1" if int(row["rank"]) <= k else "0"
