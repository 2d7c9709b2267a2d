"""How often the gate on two stored runs, with no history, cries wolf on a busy machine and catches 10% on a quiet one.

python tests/speed/stored_runs.py [TRIALS]
"""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from veribench import api
from veribench.core.analysis.gate.stored_runs import GateSettings, compare_runs

from other_load import other_load

ROOT = Path(__file__).parent.parent.parent
CASES = {"unchanged": (10, None), "unchanged, beside a busy process": (10, "steady"), "10% more work": (11, None)}


def measure(parts, load):
    """The number of parts comes from the environment, so that the cell keeps its id."""
    with tempfile.TemporaryDirectory() as folder, other_load(load):
        words = ["--script", ROOT / "tests/scripts/more_work.py", "--device", "cpu", "--output-dir", folder]
        environment = os.environ | {"PARTS": str(parts)}
        subprocess.run(
            [sys.executable, ROOT / "benchmark.py", *words], env=environment, capture_output=True, check=True
        )
        return api.load(output_dir=folder)


if __name__ == "__main__":
    verdicts = {name: Counter() for name in CASES}
    baseline = measure(10, None)
    for _ in range(int(sys.argv[1]) if sys.argv[1:] else 20):
        candidates = {name: measure(*case) for name, case in reversed(CASES.items())}
        for name, candidate in candidates.items():
            verdicts[name][compare_runs(baseline, candidate, GateSettings()).cells[0].verdict] += 1
        baseline = candidates["unchanged"]
    for name, counts in verdicts.items():
        print(f"{name}: {dict(counts)}")
