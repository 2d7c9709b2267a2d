"""Runs a benchmark script that was started directly: one round in this process, with its result on standard output."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator

from veribench.core.analysis.metrics.assemble import assemble_result
from veribench.core.common.errors import UsageError, unknown_name_error
from veribench.core.common.files import as_machine_error
from veribench.core.common.precision import PRECISIONS
from veribench.core.schema import Cell, Report, Spec
from veribench.core.schema.cell_id import cell_id
from veribench.core.worker.base_harness import Harness
from veribench.core.worker.faults import status_and_reason
from veribench.core.worker.flags import spec_from_args
from veribench.core.worker.round import RoundInProgress

EXIT_CODES = {"PASS": 0, "FAIL": 1, "SKIP": 3}


def run_standalone(benchmark: type[Harness], parser: argparse.ArgumentParser) -> int:
    """Measure one round as the command line asks, print the result as JSON, and return the exit code."""
    args, unknown_args = parser.parse_known_args()
    spec = spec_from_args(args, sys.argv[0]).model_copy(
        update={
            "framework": "pytorch" if "torch" in sys.modules else "python",
            "use_case": benchmark.use_case,
            "mode": benchmark.mode,
        }
    )
    try:
        if spec.precision not in PRECISIONS:
            raise unknown_name_error("precision", spec.precision, PRECISIONS)
        spec = benchmark.complete_spec(
            spec.model_copy(update={"device": benchmark.choose_device(args.device)}), unknown_args
        )
    except (UsageError, argparse.ArgumentTypeError) as error:
        parser.error(str(error))
    cell = Cell(id=cell_id(spec), spec=spec)
    with _stdout_to_stderr():
        try:
            result = assemble_result(cell, [measure(benchmark, spec, args)])
        except Exception as error:
            if machine_error := as_machine_error(error, "a file"):
                parser.exit(2, f"error: {machine_error}\n")
            result = assemble_result(cell, [], status_and_reason(error))
    print(result.to_json())
    return EXIT_CODES[result.status]


def measure(benchmark: type[Harness], spec: Spec, args: argparse.Namespace) -> Report:
    """Prepare and measure one round in this process, and return its report."""
    with contextlib.closing(benchmark(spec, args, benchmark(spec, args).prepare())) as harness:
        round_ = (harness.round_class or RoundInProgress)(harness, gpu_locator=_gpu_locator(spec))
        round_.load()
        round_.warm_up()
        round_.time()
        return round_.finish()


def _gpu_locator(spec: Spec) -> str | None:
    """Return what finds the sensors of the spec's GPU, or None if PyTorch is not using one."""
    torch = sys.modules.get("torch")
    if not torch or spec.device_kind != "cuda" or spec.device_index >= torch.cuda.device_count():
        return None
    from veribench.core.worker.gpu_properties import locator

    return locator(torch.cuda.get_device_properties(spec.device_index))


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirect standard output to standard error, even for C libraries, so that nothing spoils the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
