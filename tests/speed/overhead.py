"""What Veribench itself costs, each figure beside its baseline from the same run.

    python tests/speed/overhead.py

Run it on an idle machine. It is a benchmark, not a test: it prints figures and asserts no speed.
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from veribench.benchmarks.pytorch.classification import ImageClassification
from veribench.benchmarks.pytorch.kernels import Kernels
from veribench.core.harness import InferenceHarness
from veribench.core.schema import Spec
from veribench.core.worker.loop import TimedSamples
from veribench.core.worker.round import RoundInProgress
from veribench.utils.models import hub

import psutil
import torch

ROOT = Path(__file__).parent.parent.parent
BATCHES = ["1", "2", "3", "4", "6", "8"]
BARE = """
import sys, time, torch, torchvision
from safetensors.torch import load_file
model = torchvision.models.resnet18().eval()
model.load_state_dict(load_file(sys.argv[1]))
for batch in sys.argv[2:]:
    pixels = torch.randn(int(batch), 3, 224, 224)
    with torch.inference_mode():
        for _ in range(3):
            model(pixels)
        started = time.perf_counter()
        for _ in range(10):
            model(pixels)
    print(time.perf_counter() - started)
"""


def wall(*command):
    started = time.perf_counter()
    subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True)
    return time.perf_counter() - started


def veribench(*words):
    with tempfile.TemporaryDirectory() as folder:
        return wall(ROOT / "benchmark.py", *words, "--output-dir", folder)


def sweep():
    """Against a bare script for each cell, and against one unchecked process that does all six."""
    weights = hub.fetch("timm/resnet18.a1_in1k", "hub") / "model.safetensors"
    words = [
        "--model",
        "resnet18",
        "--framework",
        "pytorch",
        "--device",
        "cpu",
        "--rounds",
        "1",
        "--warmup",
        "3",
        "--iterations",
        "10",
    ]
    veribench(*words, "--batch_size", *BATCHES)  # fills the caches
    turns = [
        (
            veribench(*words, "--batch_size", *BATCHES),
            wall("-c", BARE, weights, *BATCHES),
            sum(wall("-c", BARE, weights, batch) for batch in BATCHES),
        )
        for _ in range(5)
    ]
    seconds = ", ".join(f"{median(side):.1f} s" for side in zip(*turns, strict=True))
    of_one, of_six = (median(turn[0] / turn[side] for turn in turns) for side in (1, 2))
    return f"{of_one:.2f} of one process and {of_six:.2f} of bare scripts ({seconds})", "1.15 and 0.5"


def per_round():
    """The cost of 40 more rounds of a model that does next to nothing, with torch loaded."""
    words = ["--script", ROOT / "docs/examples/mlp.py", "--script-args=--width 4", "--warmup", 0, "--iterations", 1]
    extra = median(veribench(*words, "--rounds", 41) - veribench(*words, "--rounds", 1) for _ in range(3))
    return f"{extra / 40:.3f} s", "0.15 s"


def per_sample():
    class Nothing(InferenceHarness):
        def run_step(self, model, inputs):
            return None

    harness, count = Nothing(Spec(), argparse.Namespace()), 100_000
    started = time.perf_counter()
    TimedSamples().record(lambda: harness.sample(None, None), count, 0)
    return f"{(time.perf_counter() - started) / count * 1e6:.2f} microseconds", "2"


def latency():
    """The harness's loop and a bare one take turns in one process, so both see the same noise."""
    spec = Spec(source="resnet18", use_case="classification", batch_size=1, iterations=1, downloads="hub")
    harness = ImageClassification(spec, argparse.Namespace(), ImageClassification(spec, argparse.Namespace()).prepare())
    round_ = RoundInProgress(harness)
    round_.load()
    round_.warm_up()
    model, (pixels,) = harness.load_model(), harness.prepare_inputs()

    def bare():
        with torch.inference_mode():
            model(pixels)
            started = time.perf_counter()
            model(pixels)
            return (time.perf_counter() - started) * 1000

    ratio = median(round_.time_slice(0, 1)[""] / bare() for _ in range(200))
    return f"ratio {ratio:.3f}", "0.98 to 1.02"


def openvino_latency():
    """The bare side compiles the same file by itself, with OpenVINO's defaults but for fp32."""
    from veribench.benchmarks.openvino.harness import OpenVinoHarness

    import openvino as ov

    spec = Spec(
        framework="openvino", source="resnet18", use_case="classification", batch_size=1, iterations=1, downloads="hub"
    )
    harness = OpenVinoHarness(spec, argparse.Namespace(), OpenVinoHarness(spec, argparse.Namespace()).prepare())
    round_ = RoundInProgress(harness)
    round_.load()
    round_.warm_up()
    model = ov.Core().read_model(harness.model_path)
    model.reshape([1, 3, 224, 224])
    request = ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request()
    request.infer(harness.task.inputs())

    def bare():
        request.infer()
        started = time.perf_counter()
        request.infer()
        return (time.perf_counter() - started) * 1000

    ratio = median(round_.time_slice(0, 1)[""] / bare() for _ in range(200))
    return f"ratio {ratio:.3f}", "0.97 to 1.03"


def kernel(group):
    """Each shape's speed in the harness over its speed in a bare loop, in turns."""
    harness = Kernels(Spec(source=group, use_case="kernels"), argparse.Namespace())
    round_ = RoundInProgress(harness)
    round_.load()
    round_.warm_up()
    shapes = harness._shapes

    def bare(shape, calls=10):
        started = time.perf_counter()
        for _ in range(calls * shape.calls):
            shape.inputs.call()
        return (time.perf_counter() - started) * 1000 / (calls * shape.calls)

    turns = [(round_.time_slice(0, 5), {shape.name: bare(shape) for shape in shapes}) for _ in range(25)]
    ratios = {shape.name: median(theirs[shape.name] / ours[shape.name] for ours, theirs in turns) for shape in shapes}
    return ", ".join(f"{name} {ratio:.3f}" for name, ratio in ratios.items()), "0.95"


def parent_cpu():
    with tempfile.TemporaryDirectory() as folder:
        words = ["--script", ROOT / "tests/scripts/toy.py", "--rounds", "1", "--min-time", "14", "--json"]
        command = [sys.executable, ROOT / "benchmark.py", *words, "--script-args=--ms 10"]
        parent = psutil.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        time.sleep(3)
        percent = parent.cpu_percent(interval=10)
        assert json.loads(parent.communicate()[0])["results"][0]["status"] == "PASS"
    return f"{percent:.1f}% of a core", "1%"


def planning():
    numbers = range(1, 101)
    words = ["--model", "resnet18", "--framework", "pytorch", "--batch_size", *numbers, "--threads", *numbers]
    return f"{median(veribench(*words, '--dry-run') for _ in range(3)):.2f} s", "2 s"


def report():
    """In a fresh process that, as after any run, has the statistics loaded for the terminal."""
    program = (
        "import sys, time, pathlib, veribench.utils.reports.ranking_tables; "
        "from veribench.utils.results import read_run; "
        "run = read_run(pathlib.Path(sys.argv[1])); started = time.perf_counter(); "
        "from veribench.utils.reports.html_page import as_html; "
        "from veribench.utils.reports.run_report import run_report; "
        "as_html(run_report(run, with_charts=True)); print(time.perf_counter() - started)"
    )
    stored = next((ROOT / "tests/data/format1").glob("run_*.json"))
    return f"{float(subprocess.check_output([sys.executable, '-c', program, stored])):.2f} s", "1 s"


def start_up(flag, target):
    return f"{median(veribench(flag) for _ in range(7)):.2f} s", target


MEASURES = {
    "six-cell sweep": sweep,
    "overhead a round": per_round,
    "overhead a sample": per_sample,
    "latency / bare loop": latency,
    "OpenVINO's latency / bare loop": openvino_latency,
    "GEMM / bare loop": lambda: kernel("gemm_ops"),
    "copy / bare loop": lambda: kernel("memory_ops"),
    "parent while a worker is timed": parent_cpu,
    "planning 10,000 cells": planning,
    "the HTML report": report,
    "--help": lambda: start_up("--help", "0.5 s"),
    "--list-benchmarks": lambda: start_up("--list-benchmarks", "0.5 s"),
    "--dry-run": lambda: start_up("--dry-run", "1 s"),
}

if __name__ == "__main__":
    os.environ.setdefault("VERIBENCH_DOWNLOADS", "hub")
    for name in ("benchmarks", "core", "utils"):  # as an install, or any earlier run, leaves them
        compileall.compile_dir(ROOT / name, quiet=1)
    for name, measure in MEASURES.items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            print("{}: {} (target {})".format(name, *measure()), flush=True)
