"""`tern.evaluate`: the metrics of a score matrix, or all that `tern evaluate` does for a model and its data."""

import os
from collections.abc import Mapping
from typing import Any, overload

from numpy.typing import ArrayLike

from tern.evaluation import metrics

PathLike = str | os.PathLike[str]


@overload
def evaluate(checkpoint: PathLike, data: Any, out: PathLike, *overrides: str) -> dict[str, float]: ...


@overload
def evaluate(
    scores: ArrayLike,
    caption_images: ArrayLike,
    *,
    relevance: Mapping[str, ArrayLike] | None = None,
    protocol: str = "full",
    folds: int = 1,
    gain: str = "exponential",
) -> dict[str, float]: ...


def evaluate(*arguments: Any, **keywords: Any) -> dict[str, float]:
    """The metrics of a model, or of any [captions, images] scores, under the keys of `metrics.json`.

    `evaluate(checkpoint, data, out, *overrides)` is `tern evaluate`. `checkpoint` is a run or a pretrained model's
    name, `data` is a path or a data set as for `tern.train`, and `overrides` are that command's, such as "split=val".

    `evaluate(scores, caption_images, relevance=None, protocol="full", folds=1, gain="exponential")` needs no model and
    writes nothing. `caption_images` gives the column of each caption's image. docs/evaluation.md explains the rest.
    """
    if "checkpoint" in keywords or (arguments and isinstance(arguments[0], str | os.PathLike)):
        return _evaluate_model(*arguments, **keywords)
    return metrics.evaluate(*arguments, **keywords)


def _evaluate_model(checkpoint: PathLike, data: Any, out: PathLike, *overrides: str) -> dict[str, float]:
    """Empty on all ranks but the first. The imports are late, since a score matrix needs none of them."""
    from tern.data.datasets import is_dataset
    from tern.evaluation.pipeline import run_evaluation
    from tern.evaluation.settings import EvaluateSettings
    from tern.runtime.composition import compose_config, hydra_override, resolved
    from tern.runtime.config_groups import custom_config_folder

    config = compose_config("evaluate", [*map(hydra_override, overrides), "out=."], custom_config_folder())
    # conf/evaluate.yaml asks Hydra which reranker was chosen, which only a running command can.
    rerank = dict(override.partition("=")[::2] for override in overrides).get("rerank", "null")
    config.rerank = None if rerank == "null" else rerank
    values = resolved(config)
    values.update(checkpoint=os.fspath(checkpoint), out=os.fspath(out))
    values["data"]["dataset" if is_dataset(data) else "path"] = data
    summary = run_evaluation(EvaluateSettings.of(values))
    return dict(summary["metrics"]) if summary else {}
