"""How often --settle finds 10% more work, how often it names a winner among equals, and how long a run takes with it.

Another process takes a core in short bursts.

python tests/speed/settling.py [TRIALS]
"""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

from veribench import api
from veribench.core.analysis.ranking.rankings import rank_run

from other_load import other_load

ROOT = Path(__file__).parent.parent.parent
PARTS = ROOT / "tests" / "scripts" / "ten_parts.py"
CASES = {"10% more work": "OneMore", "equal cells": "Unchanged"}


def trial(variant):
    with tempfile.TemporaryDirectory() as folder, other_load("bursts"):
        words = ["--model", f"{PARTS}:build", "--shape", "B,64,56,56", "--device", "cpu", "--batch_size", "1"]
        words += ["--variant", "eager", f"{PARTS}:{variant}", "--settle", "--output-dir", folder]
        started = time.perf_counter()
        subprocess.run([sys.executable, ROOT / "benchmark.py", *words], capture_output=True, check=True)
        seconds, run = time.perf_counter() - started, api.load(output_dir=folder)
    lead = rank_run(run)[0].leads[-1]
    outcome = "too close to call" if lead.too_close else "tie" if lead.ties else f"{lead.leader.variant} wins"
    return outcome, sum(len(duel.log_ratios) for duel in run.duels), seconds


if __name__ == "__main__":
    for name, variant in CASES.items():
        trials = [trial(variant) for _ in range(int(sys.argv[1]) if sys.argv[1:] else 20)]
        outcomes, pairs, seconds = zip(*trials, strict=True)
        print(
            f"{name}: {dict(Counter(outcomes))}; {min(pairs)} to {max(pairs)} pairs; "
            f"median {median(seconds):.0f} s, longest {max(seconds):.0f} s",
            flush=True,
        )
