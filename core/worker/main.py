"""A worker's life: run the script, and do the steps that the parent asks for."""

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
from veribench.core.common.errors import Failure, Skip, Unavailable
from veribench.core.common.files import trouble_behind
from veribench.core.common.notices import kind_of
from veribench.core.process.channel import Closed, Message, receive, send
from veribench.core.schema import Cell, Spec
from veribench.core.worker.base_harness import Harness
from veribench.core.worker.faults import explain
from veribench.core.worker.flags import flags_for
from veribench.core.worker.round import RoundInProgress

# Set while a script runs as a worker, which is how its `run_main` knows not to run alone.
parent: Connection | None = None


def main(connection: Connection) -> NoReturn:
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
    except Closed:
        pass
    except BaseException as error:
        _report_fault(connection, error)
    finally:
        os._exit(code)  # unloading torch takes longer than the rest of our overhead together


def _run_script(cell: Cell) -> None:
    if cell.spec.script:
        path = cell.spec.script
        sys.path.insert(0, str(Path(path).parent))  # as `python FILE.py` would
    else:
        found = importlib.util.find_spec(cell.module or "")
        if not found or not found.origin:
            raise Failure(f"this environment has no module {cell.module}: install the plug-in that has it")
        path = found.origin
    sys.argv = [path, *flags_for(cell.spec)]
    runpy.run_path(path, run_name="__main__")


def _report_fault(connection: Connection, error: BaseException) -> None:
    if trouble := trouble_behind(error, "a file or the worker's log"):
        with contextlib.suppress(OSError):  # the log may be on the disk that is full
            traceback.print_exception(error)
        send(connection, {"trouble": str(trouble)})
        return
    status, reason = explain(error)
    send(
        connection,
        {"status": status, "reason": reason, "fault": kind_of(reason), "whole_model": isinstance(error, Unavailable)},
    )


def serve(connection: Connection, benchmark: type[Harness], parser: argparse.ArgumentParser) -> NoReturn:
    steps = _Steps(benchmark, parser, lambda done, total: send(connection, {"progress": [done, total]}))
    send(connection, {"value": None})
    try:
        while True:
            request = receive(connection)
            try:
                send(connection, {"value": steps.do(request)})
            except Exception as error:
                _report_fault(connection, error)
    finally:
        steps.close()


class _Steps:
    def __init__(
        self, benchmark: type[Harness], parser: argparse.ArgumentParser, tell: Callable[[int, int], None]
    ) -> None:
        self._tell = tell
        self._benchmark = benchmark
        self._parser = parser
        self._harness: Harness | None = None

    def do(self, request: Message) -> Any:
        step = request.pop("step")
        if step in ("prepare", "score", "ship"):  # a worker that does one of these is never timed
            gc.collect()  # frees the models that an earlier cell left in reference cycles
            gc.set_threshold(50_000)  # at the default, collecting takes a fifth of the time of imports and tracing
        if step == "prepare":
            return self._build(request["spec"]).prepare()
        if step == "cache_usage":  # since it was last asked for
            used = {"folders": list(map(str, usage.folders)), "building_s": usage.building_s}
            usage.folders, usage.building_s = set(), 0
            return used
        if step == "load":
            self._harness = self._build(request["spec"], request["prepared"])
            self._harness.artifact_stem = Path(request["artifact_stem"])
            self._harness.round_number = request["round_number"]
            kind = self._harness.round_class or RoundInProgress
            self._round = kind(self._harness, Path(request["output_dir"]), request["gpu_locator"])
            return self._round.load()
        if step in ("score", "ship"):  # only the built-in workloads are asked, and they have these
            built_in: Any = self._build(request.pop("spec"), request.pop("prepared"))
            self._harness = built_in
            done = built_in.score_quality(self._tell, **request) if step == "score" else built_in.ship_to(**request)
            return done.to_dict()
        if step == "finish":
            return self._round.finish(**request).to_dict()
        if step == "close":
            return self.close()
        return getattr(self._round, step)(**request)

    def close(self) -> None:
        harness, self._harness = self._harness, None
        if harness:
            harness.close()

    def _build(self, fields: dict[str, Any], prepared: dict[str, Any] | None = None) -> Harness:
        spec = Spec.model_validate(fields)
        if spec.mode != self._benchmark.mode:
            raise Skip(
                f"{self._benchmark.__name__} measures {self._benchmark.mode}; pass --mode {self._benchmark.mode}"
            )
        usage.model = spec.model
        self._parser.error = _refuse  # type: ignore[method-assign]
        return self._benchmark(spec, self._parser.parse_args(flags_for(spec)), prepared)


def _refuse(message: str) -> NoReturn:
    raise Failure(f"the script refused its --script-args: {message}")
