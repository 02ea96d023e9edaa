"""`tern demo`: the very commands that real data takes, on drawn scenes."""

import json
import shlex
from collections.abc import Callable
from pathlib import Path

import yaml

from tern.data.scenes import draw_scenes
from tern.io.manifest import FolderFormat

_DEMO = FolderFormat(kind="demo", version=1, made_by="`tern demo`")
_SCENES = {"train": 700, "val": 60, "test": 200}
_EXTRACTOR = "timm/resnet18.a1_in1k"  # 47 MB, and ten times faster than SigLIP 2

_YOUR_TURN = """
Now with your own photos, and a CSV file with the columns `image` and `caption`:

  tern prepare captions.csv --images photos --out store
  tern train data.path=store experiment=siglip2 out=run
  tern index store --model run --out trained-index
  tern search trained-index "a dog on a beach"
"""


def run_demo(folder: Path, tern: Callable[[list[str]], object]) -> None:
    """`tern` runs one command. A second demo in the same folder continues the first."""
    if not _DEMO.holds(folder):
        with _DEMO.replacing(folder) as draft:
            draw_scenes(draft / "scenes", _SCENES)
            _DEMO.write(draft, {})
    scenes, store, run, results, index = (folder / name for name in ("scenes", "store", "run", "results", "index"))
    last_scene = json.loads((scenes / "metadata.jsonl").read_text(encoding="utf-8").splitlines()[-1])

    def step(*words: object) -> None:
        arguments = [str(word) for word in words]
        print(f"\n$ tern {shlex.join(arguments)}", flush=True)
        tern(arguments)

    step("prepare", scenes, "--extractor", _EXTRACTOR, "--out", store)
    step("train", f"data.path={store}", "experiment=demo", f"out={run}", *_margin_of(run))
    briefly = "relevance=[rouge_l]", "trainer.devices=1"
    step("evaluate", f"checkpoint={run}", f"data.path={store}", f"out={results}", *briefly)
    step("index", store, "--model", run, "--out", index)
    step("search", index, last_scene["caption"][0], "-k", 3)
    print(f"That caption belongs to {last_scene['file_name']}, which the model has not trained on.")
    print(f"Open {results / 'report.html'} to see more of what it finds.")
    print(_YOUR_TURN, end="")


def _margin_of(run: Path) -> list[str]:
    """A demo that tern 0.1 began has another margin than today's recipe, and can continue only with that."""
    margin = (run / "config.yaml").exists() and yaml.safe_load((run / "config.yaml").read_bytes())["loss"]["margin"]
    return ["loss.margin=0.2"] if margin == 0.2 else []
