"""Veribench's decode speed as a ratio to llama-bench's, on the same file with the same settings, in turns.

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
TURNS, REPEATS, MAX_TOKENS = 7, 2, 64
# Each is the tokens already in the context, the cache's type, flash attention, and the micro-batch.
SETTINGS = [(128, "f16", "on", 512), (128, "q8_0", "on", 128), (1024, "f16", "off", 512), (1024, "q4_0", "on", 256)]


def ours(model, context, cache, flash_attention, micro_batch):
    settings = f"--prompt_tokens {context} --kv_cache {cache} --flash_attention {flash_attention}"
    settings += f" --micro_batch {micro_batch} --max_tokens {MAX_TOKENS} --rounds 1 --warmup 0 --iterations {REPEATS}"
    with tempfile.TemporaryDirectory() as folder:
        words = ["--model", model, *settings.split(), "--json", "--output-dir", folder]
        done = subprocess.run([sys.executable, ROOT / "benchmark.py", *words], check=True, capture_output=True)
    return json.loads(done.stdout)["results"][0]["metrics"]["decode_tokens_per_sec"]


def theirs(model, context, cache, flash_attention, micro_batch):
    """-d fills the context first, as our prompt does. Our first token comes from the prefill, so -n is one fewer."""
    settings = f"-d {context} -ctk {cache} -ctv {cache} -fa {int(flash_attention == 'on')} -ub {micro_batch}"
    settings += f" -p 0 -n {MAX_TOKENS - 1} -r {REPEATS} -t {thread_count(None)} -o json"
    done = subprocess.run(["llama-bench", "-m", model, *settings.split()], check=True, capture_output=True)
    return json.loads(done.stdout)[0]["avg_ts"]


if __name__ == "__main__":
    for setting in SETTINGS:
        turns = [(ours(sys.argv[1], *setting), theirs(sys.argv[1], *setting)) for _ in range(TURNS)]
        ratios = sorted(first / second for first, second in turns)
        speeds = [f"{median(side):.1f}" for side in zip(*turns, strict=True)]
        print(
            f"{setting}: {speeds[0]} tokens/s against {speeds[1]}; median ratio {median(ratios):.3f}, "
            f"from {ratios[0]:.2f} to {ratios[-1]:.2f} (target 0.95 to 1.05)",
            flush=True,
        )
