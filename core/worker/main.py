"""The main loop of a worker: it runs the benchmark's script, and carries out the steps that the parent requests."""

import argparse
import contextlib
import gc
import importlib.util
import os
import runpy
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from veribench.core.common.cache import usage
from veribench.core.common.errors import Failure, Skip, SkipModel
from veribench.core.common.files import as_machine_error
from veribench.core.common.notices import kind_of
from veribench.core.process.channel import ChannelClosed, Message, receive, send
from veribench.core.schema import Cell, Spec
from veribench.core.worker.base_harness import Harness
from veribench.core.worker.faults import status_and_reason
from veribench.core.worker.flags import script_arguments
from veribench.core.worker.round import RoundInProgress

# The channel to the parent is set only in a worker, which is how `run_main` knows that it is in one.
parent: Connection | None = None


def main(connection: Connection) -> NoReturn:
    """Receive a cell from the parent, run its script, and exit. The script's `run_main` calls `serve`."""
    global parent
    parent = connection
    code = 0
    try:
        _run_script(Cell.model_validate(receive(connection)))
        raise Failure("the script ended without calling run_main(TheClass, build_base_parser(...))")
    except SystemExit as exit_:
        code = exit_.code if isinstance(exit_.code, int) else int(exit_.code is not None)
        if isinstance(exit_.code, str):
            print(exit_.code, file=sys.stderr)
    except ChannelClosed:
        pass
    except BaseException as error:
        _report_error(connection, error)
    finally:
        os._exit(code)  # unloading torch takes longer than the rest of our overhead together


def _run_script(cell: Cell) -> None:
    """Run the user's script or the built-in workload as `__main__`, with the cell's flags as its arguments."""
    if cell.spec.script:
        path = cell.spec.script
        sys.path.insert(0, str(Path(path).parent))  # as `python FILE.py` would
    else:
        found = importlib.util.find_spec(cell.module or "")
        if not found or not found.origin:
            raise Failure(f"this environment has no module {cell.module}: install the plugin that has it")
        path = found.origin
    sys.argv = [path, *script_arguments(cell.spec)]
    runpy.run_path(path, run_name="__main__")


def _report_error(connection: Connection, error: BaseException) -> None:
    """Send an error to the parent: as a problem of the machine if it is one, or else as the cell's status."""
    if machine_error := as_machine_error(error, "a file or the worker's log"):
        with contextlib.suppress(OSError):  # the log may be on the disk that is full
            traceback.print_exception(error)
        send(connection, {"machine_error": str(machine_error)})
        return
    status, reason = status_and_reason(error)
    send(
        connection,
        {"status": status, "reason": reason, "fault": kind_of(reason), "whole_model": isinstance(error, SkipModel)},
    )


def serve(connection: Connection, benchmark: type[Harness], parser: argparse.ArgumentParser) -> NoReturn:
    """Tell the parent that the worker is ready, and answer its requests until it closes the channel."""
    steps = _StepRunner(benchmark, parser, lambda done, total: send(connection, {"progress": [done, total]}))
    send(connection, {"value": None})
    try:
        while True:
            request = receive(connection)
            try:
                send(connection, {"value": steps.run(request)})
            except Exception as error:
                _report_error(connection, error)
    finally:
        steps.close()


class _StepRunner:
    """Carries out the parent's requests, and holds the harness and the round between them."""

    def __init__(
        self, benchmark: type[Harness], parser: argparse.ArgumentParser, report_progress: Callable[[int, int], None]
    ) -> None:
        self._report_progress = report_progress
        self._benchmark = benchmark
        self._parser = parser
        self._harness: Harness | None = None

    def run(self, request: Message) -> Any:
        """Carry out one request and return its JSON reply. A step that is not named here is a method of the round."""
        step = request.pop("step")
        if step in ("prepare", "score", "export", "plan_repair"):  # a worker that does one of these is never timed
            gc.collect()  # frees the models that an earlier cell left in reference cycles
            gc.set_threshold(50_000)  # at the default, collecting takes a fifth of the time of imports and tracing
        if step == "prepare":
            return self._make_harness(request["spec"]).prepare()
        if step == "cache_usage":  # the usage since the last such request
            used = {"folders": list(map(str, usage.folders)), "building_s": usage.building_s}
            usage.folders, usage.building_s = set(), 0
            return used
        if step == "load":
            self._harness = self._make_harness(request["spec"], request["prepared"])
            self._harness.artifact_stem = Path(request["artifact_stem"])
            self._harness.round_number = request["round_number"]
            round_class = self._harness.round_class or RoundInProgress
            self._round = round_class(self._harness, Path(request["output_dir"]), request["gpu_locator"])
            return self._round.load()
        if step in (
            "score",
            "export",
            "plan_repair",
        ):  # only built-in workloads get these requests, and they have the methods
            built_in: Any = self._make_harness(request.pop("spec"), request.pop("prepared"))
            self._harness = built_in
            if step == "plan_repair":
                return [repair.to_dict() for repair in built_in.plan_int8_repair(**request)]
            reply = (
                built_in.score_quality(self._report_progress, **request)
                if step == "score"
                else built_in.export_if_unchanged(**request)
            )
            return reply.to_dict()
        if step == "ceilings":
            from veribench.core.worker.ceilings import measure_ceilings

            return measure_ceilings(**request).to_dict()
        if step in ("finish", "profile"):
            return getattr(self._round, step)(**request).to_dict()
        if step == "close":
            return self.close()
        return getattr(self._round, step)(**request)

    def close(self) -> None:
        """Close the current harness, if there is one."""
        harness, self._harness = self._harness, None
        if harness:
            harness.close()

    def _make_harness(self, fields: dict[str, Any], prepared: dict[str, Any] | None = None) -> Harness:
        """Return a harness for the spec in `fields`. Raise Skip if the benchmark measures another mode."""
        spec = Spec.model_validate(fields)
        if spec.mode != self._benchmark.mode:
            raise Skip(
                f"{self._benchmark.__name__} measures {self._benchmark.mode}; pass --mode {self._benchmark.mode}"
            )
        usage.model = spec.model
        self._parser.error = _raise_argument_error  # type: ignore[method-assign]
        return self._benchmark(spec, self._parser.parse_args(script_arguments(spec)), prepared)


def _raise_argument_error(message: str) -> NoReturn:
    raise Failure(f"the script refused its --script-args: {message}")
