"""How often live pairs cry wolf, how often they catch 10% more work, and how long a verdict takes.

python tests/speed/live_pairs.py [TRIALS]
"""

import json
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parent.parent.parent
RESNET = "--model resnet18 --framework pytorch --device cpu --batch_size 1"
PARTS = f"--script {shlex.quote(str(ROOT / 'tests/scripts/more_work.py'))} --device cpu"
CASES = {"unchanged ResNet-18": (RESNET, RESNET), "10% more work": (PARTS, f"{PARTS} --script-args '--parts 11'")}


def trial(baseline, candidate):
    with tempfile.TemporaryDirectory() as folder:
        words = ["--baseline", baseline, "--candidate", candidate, "--format", "json", "--output-dir", folder]
        started = time.perf_counter()
        done = subprocess.run([sys.executable, ROOT / "compare.py", *words], capture_output=True)
        return json.loads(done.stdout)["cells"][0], time.perf_counter() - started


if __name__ == "__main__":
    for name, sides in CASES.items():
        cells, seconds = zip(*(trial(*sides) for _ in range(int(sys.argv[1]) if sys.argv[1:] else 20)), strict=True)
        changes = [cell["change_percent"] for cell in cells]
        print(
            f"{name}: {dict(Counter(cell['verdict'] for cell in cells))}; "
            f"change {min(changes):+.1f}% to {max(changes):+.1f}%; up to {max(cell['pairs'] for cell in cells)} pairs; "
            f"median {median(seconds):.0f} s, longest {max(seconds):.0f} s",
            flush=True,
        )
