"""Caveats to print beside an evaluation's figures, such as that the run trained on some of the photos.

The terminal, the report and the model card all show them.
"""

from collections.abc import Iterator
from typing import Any

from tern.errors import counted
from tern.models.run import stop_notice

_FEWEST_PHOTOS_FOR_INTERVALS = 10


def notes(summary: dict[str, Any], *, of_models: bool = True) -> list[str]:
    """Sentences about the contents of metrics.json. `of_models=False` omits those that may name a model's path."""
    about_models = _about_models(summary) if of_models else ()
    return [*about_models, *_about_training(summary), *data_notes(summary)]


def data_notes(summary: dict[str, Any]) -> list[str]:
    """The notes that hold for every model on the same images."""
    return [*_about_photos(summary), *_about_texts(summary)]


def _about_models(summary: dict[str, Any]) -> Iterator[str]:
    for model in summary["origin"]["models"]:
        if model.get("stopped"):
            yield stop_notice(model["path"], model["step"])
        if model.get("dimensions"):
            baseline = " The model as it came keeps all of its own." if "pretrained" in summary else ""
            yield f"{model['path']} is cut to its first {counted(model['dimensions'], 'dimension')}.{baseline}"
        if "weights" in model and model.get("pooling") == "cls":
            yield f"{model['path']} is scored by its single vectors alone."
        if model.get("results"):
            yield f"The index gave {model['results']:,} results a query. A right image beyond them counts as not found."


def _about_training(summary: dict[str, Any]) -> Iterator[str]:
    if any(model.get("knows_photos") is False for model in summary["origin"]["models"]):
        yield "The run does not record all its training photos, so any that are among these flatter it."
    scored = summary["counts"].get("training_photos_scored")
    if scored:
        yield f"The run trained on {scored:,} of these photos, so the figures flatter it."


def _about_photos(summary: dict[str, Any]) -> Iterator[str]:
    counts = summary["counts"]
    if summary["protocol"] == "contrast" and counts["images"] < _FEWEST_PHOTOS_FOR_INTERVALS:
        yield f"The intervals resample only {counted(counts['images'], 'photo')}, so they are too narrow to trust."
    if "validation_photos_left_out" in counts:
        yield (
            f"The data has no splits. Left out {counted(counts['training_photos_left_out'], 'photo')} that the run "
            f"trained on, and {counts['validation_photos_left_out']:,} that it validated on."
        )
    elif counts.get("training_photos_left_out"):
        yield f"Left out {counted(counts['training_photos_left_out'], 'photo')} that the run trained on."


def _about_texts(summary: dict[str, Any]) -> Iterator[str]:
    counts = summary["counts"]
    protocol = summary["protocol"]
    if counts.get("skipped_pairs"):
        yield (
            f"Skipped {counted(counts['skipped_pairs'], 'judged pair')} whose images are not evaluated, and with them "
            f"{counts['skipped_queries']:,} of the queries."
        )
    if counts.get("skipped_items"):
        yield f"Skipped {counted(counts['skipped_items'], 'item')} with a caption missing, or a photo not evaluated."
    unanswerable = counts.get("unanswerable_queries")
    if unanswerable:
        yield f"No image is graded above 0 for {unanswerable:,} of the queries. They count as 0, as in trec_eval."
    if protocol == "full" and summary.get("group_field") and "judged_queries" not in counts:
        yield f"Images with the same {summary['group_field']} are right for each other's texts."
    if counts.get("shared_captions"):
        shared = f"{counts['shared_captions']:,} of the {counts['captions']:,} captions are also another image's"
        if protocol == "full":
            yield (
                f"{shared}. Each of the {counts['texts']:,} distinct texts is asked once, and all its images are "
                "right. Beside a paper's table, put protocol=paired."
            )
        else:
            yield f"{shared}, but only their own image counts, as in papers' tables. protocol=full credits them all."
