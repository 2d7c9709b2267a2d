"""What measuring the ceilings costs, and the `bound` of three models whose limit is known beforehand.

python tests/speed/ceilings.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parent.parent.parent
MODELS = {"product": "2048,2048", "Elementwise": "16,2000000", "tiny": "1,8"}


def run(folder, name, *words):
    words = ["--model", f"{ROOT}/tests/scripts/explained_models.py:{name}", "--shape", MODELS[name], "--json", *words]
    started, environment = time.perf_counter(), os.environ | {"VERIBENCH_CACHE": f"{folder}/cache"}
    done = subprocess.run(
        [sys.executable, ROOT / "benchmark.py", *words], cwd=folder, env=environment, capture_output=True
    )
    return json.loads(done.stdout)["results"], time.perf_counter() - started


def cost_s(folder, framework):
    """Return how much longer a run takes without the cached ceilings."""
    words = ["--framework", framework, "--rounds", "1", "--iterations", "5"]
    for file in Path(folder).glob("cache/ceilings/*"):
        file.unlink()
    return run(folder, "tiny", *words)[1] - run(folder, "tiny", *words)[1]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name in MODELS:
            for result in run(folder, name, "--framework", "pytorch", "onnx", "openvino", "--rounds", "1")[0]:
                compute, bandwidth = (result["metrics"][f"peak_{kind}_percent"] for kind in ("compute", "bandwidth"))
                print(
                    f"{name} on {result['framework']}: {result['bound']}, {compute:.3g}% and {bandwidth:.3g}%",
                    flush=True,
                )
        print(result["ceilings"])
        for framework in ("pytorch", "onnx"):
            seconds = median(cost_s(folder, framework) for _ in range(3))
            print(f"measuring them adds {seconds:.1f} s on {framework} (target 3)")
