from tests.support import finish, start

# A GPU machine may have none of these.
ABSENT = "faiss spacy wandb fastapi uvicorn pyarrow python_calamine rouge_score eccv_caption"
WITHOUT = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT!r}.split()))
sys.path.insert(0, "benchmarks")
import tern.cli.app, tests.cuda.test_real
runpy.run_path("benchmarks/gpu.py", run_name="__main__")
"""


def test_the_gpu_kit_runs_small_on_a_cpu_with_nothing_from_outside(tmp_path):
    alone = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    out, _ = finish(start("-c", WITHOUT, "--device", "cpu", "--small", **alone))
    for row in ("step of 40 pairs", "scoring all pairs", "encoding stored images", "encoding photos"):
        assert f"| {row}" in out
