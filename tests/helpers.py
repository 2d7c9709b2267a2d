"""Helpers that run the real commands, measure in this process, and plan for made-up systems."""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from veribench.core.analysis.metrics.assemble import assemble_result
from veribench.core.common.errors import Failure, Skip
from veribench.core.schema import Cell, Cpu, Gpu, Spec, System
from veribench.core.worker.faults import status_and_reason
from veribench.core.worker.round import RoundInProgress
from veribench.core.worker.runtime import RuntimeAdapter
from veribench.core.worker.standalone import measure
from veribench.utils.models import hub
from veribench.utils.options import flags
from veribench.utils.options.script_args import split_words
from veribench.utils.planning.backend import installed_backends
from veribench.utils.planning.memory import MemoryBudget
from veribench.utils.planning.plan import make_plan
from veribench.utils.results import parse_history_entry, read_lines_at
from veribench.utils.store.history_lines import EntryHeader, scan_history

import psutil
import pytest

ROOT = Path(__file__).parent.parent
SCRIPTS = ROOT / "tests" / "scripts"
TOY = SCRIPTS / "toy.py"
BRIEF = ["--rounds", "1", "--warmup", "1", "--iterations", "2"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="forking is for Linux")
CPU = ["--device", "cpu", *BRIEF]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RANDOM_RESNET = "--model resnet18 --weights random"
FIXTURES = ROOT / "tests" / "data"


def lacking(reason):
    """Skip for want of a model or a server, except in CI, which must have them all."""
    (pytest.fail if os.environ.get("VERIBENCH_TESTS_STRICT") else pytest.skip)(reason)


def hub_model(repo):
    try:
        return hub.fetch(repo, "hub")
    except Skip as why:
        lacking(str(why))


def check(result, name):
    return next(each for each in result["checks"] if each["name"] == name)


def measure_here(benchmark, **spec):
    """One short round in this process."""
    spec = Spec(**{"warmup": 0, "iterations": 2, "mode": benchmark.mode, "downloads": "hub"} | spec)
    return assemble_result(Cell(id="here", spec=spec), [measure(benchmark, spec, argparse.Namespace())])


def measure_served(benchmark, rounds=1, gpu_locator=None, **spec):
    """Short rounds on a server, from this process."""
    spec = Spec(**{"warmup": 0, "iterations": 2, "precision": "native", "device": "auto"} | spec)
    # A server's worker never imports torch, as other tests have here.
    benchmark = type(benchmark.__name__, (benchmark,), {"runtime": RuntimeAdapter(spec)})
    prepared, reports = benchmark(spec, argparse.Namespace()).prepare(), []
    for _ in range(rounds):
        with contextlib.closing(benchmark(spec, argparse.Namespace(), prepared)) as harness:
            round_ = RoundInProgress(harness, gpu_locator=gpu_locator)
            for step in (round_.load, round_.warm_up, round_.time):
                step()
            reports.append(round_.finish())
    return assemble_result(Cell(id="here", spec=spec), reports)


def ending_of(measure):
    """The status and the reason that a worker would report."""
    try:
        result = measure()
    except (Failure, Skip) as error:
        return status_and_reason(error)
    return result.status, result.reason


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@dataclass
class Outcome:
    code: int
    out: str
    err: str
    folder: Path

    @property
    def run_file(self):
        return sorted(self.folder.glob("run_*.json"), key=lambda path: path.stat().st_mtime_ns)[-1]

    @property
    def run(self):
        assert list(self.folder.glob("run_*.json")), self.err
        return strict_json(self.run_file.read_text(encoding="utf-8"))

    @property
    def results(self):
        return self.run["results"]

    @property
    def result(self):
        (only,) = self.results
        return only

    @property
    def statuses(self):
        return [result["status"] for result in self.results]

    @property
    def history(self):
        lines = (self.folder / "history.jsonl").read_text(encoding="utf-8").splitlines()
        return list(map(strict_json, lines))

    def passed(self):
        """The results, all of which must be PASS."""
        assert set(self.statuses) == {"PASS"}, self.out
        assert self.code == 0
        return self.results


class Command:
    """One of the entry points, run in an empty folder."""

    def __init__(self, cwd, entry="benchmark.py"):
        self.cwd = cwd
        self.entry = ROOT / entry
        self.folder = cwd / "benchmark_results"

    def start(self, *words, env=None, **options):
        """Start the command with `env` added to the environment. Its PYTHONPATH goes ahead of the inherited one."""
        env = {name: str(value) for name, value in (env or {}).items()}
        if "PYTHONPATH" in env and os.environ.get("PYTHONPATH"):  # The inherited one may be how Veribench is found.
            env["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
        return subprocess.Popen(
            [sys.executable, self.entry, *map(str, words)],
            cwd=self.cwd,
            env=os.environ | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            **options,
        )

    def wait(self, process):
        try:
            out, err = process.communicate(timeout=900)
        finally:
            process.kill()
        return Outcome(process.returncode, out, err, self.folder)

    def __call__(self, *words, **options):
        return self.wait(self.start(*words, **options))

    def toy(self, script_args, *words, **options):
        return self("--script", TOY, "--script-args", script_args, *BRIEF, *words, **options)


def toy_that_also(statement):
    """Flags for a copy of the toy that runs `statement` as it loads, with the number of that load in `count`."""
    place = "        self.calls = 0\n"
    added = f"        count = len(Path('loads').read_text().split())\n        {statement}\n"
    Path("mine.py").write_text(TOY.read_text().replace(place, place + added))
    return ["--script", "mine.py", *BRIEF]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


PACKAGES = (
    "torch torchvision onnx onnxscript onnxruntime-gpu timm transformers diffusers accelerate ultralytics "
    "numpy pydantic psutil platformdirs filelock huggingface-hub requests pillow safetensors gguf torch-pruning "
    "openvino nncf aiohttp torchao"
)


def made_up_system(*gpus, without=(), instruction_sets=("avx2",)):
    return System(
        machine="m1",
        machine_name="Test machine",
        cpu=Cpu(name="Test CPU", cores=2, instruction_sets=list(instruction_sets)),
        memory_gb=24,
        gpus=list(gpus),
        libraries={name: "1" for name in PACKAGES.split() if name not in without},
        providers=["CUDAExecutionProvider", "CPUExecutionProvider"],
    )


def card(index=0, memory_gb=80, precisions=("fp32", "tf32", "fp16", "bf16"), backend="cuda"):
    return Gpu(
        device=f"cuda:{index}", name="Test GPU", backend=backend, memory_gb=memory_gb, precisions=list(precisions)
    )


def plan(command, system=None, disk_gb=1000):
    words = split_words(command, "test") if isinstance(command, str) else list(map(str, command))
    request = flags.request_from_args(flags.build_parser().parse_args(words))
    system = system or made_up_system()
    room = MemoryBudget({"cpu": system.memory_gb} | {gpu.device: gpu.memory_gb for gpu in system.gpus}, disk_gb)
    return make_plan(request, installed_backends(), system, dry_run=True, memory_budget=room)


def read_history(path, warn):
    """Return the whole entry of each line that the history's scanner accepts."""
    offsets = [offset for _, offset in scan_history(path, EntryHeader, warn)]
    return [parse_history_entry(line, str(path)) for line in read_lines_at(path, offsets)]


def shuffled_copy(folder, name="shuffled"):
    import torch
    from safetensors.torch import load_file, save_file

    shutil.copytree(folder, name)
    torch.manual_seed(0)
    weights = load_file(file := f"{name}/model.safetensors")
    save_file({key: t.flatten()[torch.randperm(t.numel())].reshape(t.shape) for key, t in weights.items()}, file)
    return name


def variant_of_the_toy(bench, old, new):
    assert old in TOY.read_text()
    (bench.cwd / "mine.py").write_text(TOY.read_text().replace(old, new))
    return ["--script", "mine.py", *BRIEF]


def planned_skips(command, system=None, **room):
    return {cell.spec.model: cell.skip for cell in plan(f"--downloads all {command}", system, **room).cells}
