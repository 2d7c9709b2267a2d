"""--tune against the exhaustive matrix of the same space, each from a cold cache.

    python tests/speed/tuning.py [--folder DIR] [convolutional] [distilbert] [minilm]

The search gets a third of the matrix's time, less a tenth for the step in progress. Its winner is then timed against
the matrix's best cell in live pairs. A matrix takes ten to twenty minutes on two cores, so one that is already in
--folder is not measured again.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from veribench import api
from veribench.core.analysis.metrics.readings import reported_headline
from veribench.core.analysis.significance import estimate_mean
from veribench.core.scheduler.cell_runner import CellRunner
from veribench.core.scheduler.launcher import Launcher
from veribench.core.scheduler.settling import latest_log_ratio, unrecorded_pair
from veribench.utils.machine.system import fingerprint
from veribench.utils.reports.export_choice import export_choices
from veribench.utils.reports.labels import short_name
from veribench.utils.reports.reproduce import reproduce_flags

from helpers import MINILM, ROOT, plan
from labelled_data import fashion_classifier, fashion_folder, reviews, save_table

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# Both sides get these flags. The whole space, with compiling and seven batch sizes, would take the matrix hours.
MODELS = {
    "minilm": f"--model {MINILM} --data texts.csv --variant eager --batch_size 1 2 4 8 16",
    "convolutional": "--model fashion-resnet --data fashion --variant eager channels_last --batch_size 1 4 16 64",
    "distilbert": f"--model {DISTILBERT} --data reviews.csv --variant eager --batch_size 1 8",
}
MATRIX = f"--framework pytorch onnx openvino --precision fp32 int8 int8_dynamic --threads 1 {os.cpu_count()}"


def make_inputs():
    if not Path("fashion-resnet").exists():
        save_table("reviews.csv", reviews())
        save_table("texts.csv", [[text] for text, _ in reviews()], ["text"])
        fashion_folder("fashion", 3000)
        fashion_classifier("fashion-resnet")


def from_a_cold_cache(flags, folder):
    """Return the run that the flags give, and its wall time."""
    with tempfile.TemporaryDirectory() as cache, open(f"{folder}.log", "w") as log:
        command = [sys.executable, ROOT / "benchmark.py", *flags.split(), "--output-dir", folder]
        started = time.monotonic()
        subprocess.run(command, env=os.environ | {"VERIBENCH_CACHE": cache}, stdout=log, stderr=log)
        seconds = time.monotonic() - started
    return api.load(output_dir=folder), seconds


def matrix(name):
    folder, record = f"{name}-matrix", Path(f"{name}-matrix.seconds")
    if not record.exists():
        record.write_text(str(from_a_cold_cache(f"{MODELS[name]} {MATRIX}", folder)[1]))
    return api.load(output_dir=folder), float(record.read_text())


def live_log_ratios(winner, best):
    """Return log(the winner's throughput / the best cell's) in each of twelve live pairs, on the same data."""
    cells = []
    for result in (winner, best):
        spec = result.spec.model_copy(update={"data": best.spec.data})
        (cell,) = plan(reproduce_flags(result.model_copy(update={"spec": spec})), fingerprint()).cells
        cells.append(cell.model_copy(update={"spec": cell.spec.model_copy(update={"parity_bound": 10})}))
    with tempfile.TemporaryDirectory() as folder, Launcher(Path(folder)) as launcher:
        Path(folder, "logs").mkdir()
        runner = CellRunner(launcher, Path(folder), "")
        assert not list(runner.prepare(cells))
        paired = unrecorded_pair(*cells, runner)
        return [latest_log_ratio(paired, "throughput")[0] for _ in range(12) if paired.add_pair()]


def compare(name):
    exhaustive, matrix_s = matrix(name)
    tuned, tune_s = from_a_cold_cache(f"{MODELS[name]} --tune {0.3 * matrix_s:.0f}", f"{name}-tune")
    best, winner = (export_choices(run)[0].winner.result for run in (exhaustive, tuned))
    print(f"{name}: the matrix of {len(exhaustive.results)} cells took {matrix_s:.0f} s, and --tune {tune_s:.0f} s")
    print(f"  time: {tune_s / matrix_s:.2f} of the matrix's (target: at most 0.33)")
    for label, result in (("matrix", best), ("--tune", winner)):
        print(f"  {label}: {short_name(result)}, {reported_headline(result):.0f} samples/s")
    if best.id.replace(f"/threads={os.cpu_count()}", "") == winner.id:
        print("  speed: the same cell")
        return
    estimate = estimate_mean(live_log_ratios(winner, best))
    low, high = map(math.exp, estimate.interval())
    print(f"  speed: {math.exp(estimate.change):.2f} of the best ({low:.2f} to {high:.2f}; target: at least 0.95)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--folder")
    args = parser.parse_args()
    os.environ.setdefault("VERIBENCH_DOWNLOADS", "hub")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(args.folder or scratch)
        make_inputs()
        for name in args.names:
            compare(name)
