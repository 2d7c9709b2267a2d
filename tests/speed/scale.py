"""What large histories, model files and matrices cost: python tests/speed/scale.py [history] [onnx] [cells]

Each case is a fresh process, measured in CPU time and peak memory. The largest history takes 5 GB of disk.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
STORED = ROOT / "tests/data/format1"


def cost(*words):
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    errors = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 1) and b"Traceback" not in errors, errors[-500:]
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss * 1024 / 1e6:.0f} MB"


def passing(results):
    return next(each for each in results if each["status"] == "PASS" and each["model"] == "resnet18")


def write_run(folder, run_id, results, started_at=None):
    run = json.loads(next(STORED.glob("run_*.json")).read_bytes())
    run |= {"run_id": run_id, "started_at": started_at, "results": results(passing(run["results"])), "findings": []}
    (folder / f"run_{run_id}.json").write_text(json.dumps(run))


def write_history(folder, lines, cells):
    """Real lines of 4.5 KB, with 2% noise. Halfway, every cell gets 30% slower."""
    line = passing(map(json.loads, (STORED / "history.jsonl").read_bytes().splitlines()))
    rng, runs = random.Random(0), lines // cells
    with (folder / "history.jsonl").open("w") as file:
        for run in range(runs):
            time = datetime(2020, 1, 1, tzinfo=UTC) + timedelta(hours=run)
            line |= {"run_id": f"{time:%Y%m%d_%H%M%S}", "time": time.isoformat()}
            for cell in range(cells):
                for round_ in line["rounds"]:
                    round_["median_ms"] = rng.gauss(30, 0.6) * (1.3 if run >= runs // 2 else 1)
                print(json.dumps(line | {"id": f"cell{cell}"}), file=file)
            if run >= runs - 2:
                write_run(
                    folder, line["run_id"], lambda one: [one | {"id": f"cell{n}"} for n in range(cells)], line["time"]
                )


def history():
    for lines, cells in [(10_000, 50), (100_000, 50), (1_000_000, 500)]:
        with tempfile.TemporaryDirectory() as folder:
            write_history(Path(folder), lines, cells)
            for words in ("previous last", "--history"):
                yield (
                    f"compare.py {words}, {lines:,} lines",
                    cost(ROOT / "compare.py", *words.split(), "--output-dir", folder),
                )


def onnx():
    program = (
        "import sys, pathlib, numpy; sys.path.insert(0, sys.argv[1]); from tiny_models import save_product; "
        "save_product(pathlib.Path(sys.argv[2]), numpy.zeros((1000, int(sys.argv[3]) * 250), numpy.float32))"
    )
    for megabytes in (100, 1000):
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(
                [sys.executable, "-c", program, ROOT / "tests", f"{folder}/m.onnx", str(megabytes)], check=True
            )
            yield (
                f"--dry-run, {megabytes:,} MB of ONNX",
                cost(ROOT / "benchmark.py", "--model", f"{folder}/m.onnx", "--dry-run"),
            )


FINDINGS = """
import sys, time, pathlib
from veribench.core.analysis.ranking.findings import findings
from veribench.utils.results import read_run
results = read_run(pathlib.Path(sys.argv[1])).results
started = time.process_time()
findings(results)
print(f"{time.process_time() - started:.2f} s")
"""


def cells():
    def sweep(one, count, device):
        one["rounds"] = [round_ | {"samples_ms": round_["samples_ms"][:5], "warmup_ms": []} for round_ in one["rounds"]]
        axes = ({"batch_size": batch, "device": device} for batch in range(1, count + 1))
        return [one | each | {"id": f"{device}/{each['batch_size']}", "spec": one["spec"] | each} for each in axes]

    for count in (200, 2000, 20_000):
        with tempfile.TemporaryDirectory() as folder:
            for run_id, device in enumerate(["cuda:0", "cpu"]):
                write_run(Path(folder), str(run_id), lambda one, count=count, device=device: sweep(one, count, device))
            yield (
                f"findings, {count:,} cells",
                subprocess.check_output([sys.executable, "-c", FINDINGS, f"{folder}/run_0.json"], text=True).strip(),
            )
            yield (
                f"compare.py, all {count:,} ids changed",
                cost(ROOT / "compare.py", "previous", "last", "--output-dir", folder),
            )


if __name__ == "__main__":
    for measure in (history, onnx, cells):
        if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
            for name, figures in measure():
                print(f"{name}: {figures}", flush=True)
