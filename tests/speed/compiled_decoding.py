"""Compiled decode speed, as a ratio to a bare script with transformers' static cache, in turns in one process.

python tests/speed/compiled_decoding.py [MODEL]

The bare script has no hook on the tokens. Its decoding takes the time of a whole reply, less that of a one-token one.
"""

import argparse
import os
import sys
import time
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parent.parent))

from veribench.benchmarks.pytorch.text_generation import TextGeneration
from veribench.core.worker.round import RoundInProgress

import torch
import transformers

from helpers import plan

TURNS, PROMPT_TOKENS, MAX_TOKENS = 20, 128, 64


@torch.inference_mode()
def bare_seconds(model, prompt, count):
    config = transformers.CompileConfig()
    config._compile_all_devices = True
    settings = {"cache_implementation": "static", "compile_config": config, "do_sample": False}
    started = time.perf_counter()
    model.generate(
        prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=count, max_new_tokens=count, **settings
    )
    return time.perf_counter() - started


if __name__ == "__main__":
    os.environ.setdefault("VERIBENCH_DOWNLOADS", "hub")
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    sizes = f"--prompt_tokens {PROMPT_TOKENS} --max_tokens {MAX_TOKENS} --iterations 1"
    (cell,) = plan(f"--model {name} --variant compile --device cpu {sizes}").cells
    harness = TextGeneration(cell.spec, argparse.Namespace(), TextGeneration(cell.spec, argparse.Namespace()).prepare())
    round_ = RoundInProgress(harness)
    round_.load()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = torch.randint(1000, 2000, (1, PROMPT_TOKENS), generator=torch.manual_seed(0))
    bare_seconds(model, prompt, MAX_TOKENS)
    turns = []
    for _ in range(TURNS):
        step_ms = round_.time_slice(0, 1)["decode_step"]
        bare_s = bare_seconds(model, prompt, MAX_TOKENS) - bare_seconds(model, prompt, 1)
        turns.append((1000 / step_ms, (MAX_TOKENS - 1) / bare_s))
    ratios = sorted(ours / bare for ours, bare in turns)
    ours, bare = (median(side) for side in zip(*turns, strict=True))
    print(
        f"{ours:.1f} tokens/s against {bare:.1f}; median ratio {median(ratios):.3f}, "
        f"from {ratios[0]:.2f} to {ratios[-1]:.2f} (target 0.95 to 1.05)"
    )
