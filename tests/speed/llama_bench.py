"""Our decode figure beside llama-bench's, on the same file, in turns.

python tests/speed/llama_bench.py MODEL.gguf
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from veribench.core.process.environment import thread_count

ROOT = Path(__file__).parent.parent.parent


def ours(model):
    with tempfile.TemporaryDirectory() as folder:
        words = ["--model", model, "--rounds", "1", "--iterations", "2", "--json", "--output-dir", folder]
        done = subprocess.run([sys.executable, ROOT / "benchmark.py", *words], check=True, capture_output=True)
    return json.loads(done.stdout)["results"][0]["metrics"]["decode_tokens_per_sec"]


def theirs(model):
    """-d puts 128 tokens in the context first, as our prompt does. -fa is what llama-server chooses by itself."""
    words = [
        "-m",
        model,
        "-p",
        "0",
        "-n",
        "127",
        "-d",
        "128",
        "-r",
        "2",
        "-t",
        str(thread_count(None)),
        "-fa",
        "1",
        "-o",
        "json",
    ]
    return json.loads(subprocess.run(["llama-bench", *words], check=True, capture_output=True).stdout)[0]["avg_ts"]


if __name__ == "__main__":
    turns = [(ours(sys.argv[1]), theirs(sys.argv[1])) for _ in range(5)]
    for name, values in zip(("Veribench", "llama-bench"), zip(*turns, strict=True), strict=True):
        print(f"{name}: median {median(values):.1f} tokens/s, from {min(values):.1f} to {max(values):.1f}")
    print(f"median ratio {median(a / b for a, b in turns):.3f}")
