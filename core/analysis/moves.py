"""Cells that only the baseline has, and where they went. An id holds the device, so losing one renames cells."""

from collections import defaultdict
from itertools import islice

from veribench.core.analysis.verdicts import CellVerdict
from veribench.core.axes import kind_of_device
from veribench.core.cell_id import options
from veribench.core.schema import Result, Run

MOST_NAMED = 3


class Moves:
    def __init__(self, baseline: Run, candidate: Run) -> None:
        known = {result.id for result in baseline.results}
        self._twins: defaultdict[tuple[object, ...], list[Result]] = defaultdict(list)
        self._new_devices: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
        for result in candidate.results:
            if result.id not in known:
                self._twins[_but_for_device_and_precision(result)].append(result)
                self._new_devices[result.framework, *result.model_key].add(result.device)
        before, after = ({kind_of_device(gpu.device) for gpu in run.system.gpus} for run in (baseline, candidate))
        self._lost_kinds = before - after

    def verdict(self, before: Result) -> CellVerdict:
        twins = self._twins[_but_for_device_and_precision(before)]
        moved = (each for each in twins if (each.device, each.precision) != (before.device, before.precision))
        notes = [f"now runs on {each.device} in {each.precision}, as {each.id}" for each in islice(moved, MOST_NAMED)]
        if before.status == "PASS" and (change := self._lost_device(before)):
            return CellVerdict(id=before.id, verdict="device_changed", notes=notes or [change])
        return CellVerdict(id=before.id, verdict="missing", notes=notes, skipped_in_both=before.status == "SKIP")

    def _lost_device(self, before: Result) -> str | None:
        """A CPU's default batches, precisions and even models are not a GPU's, so there may be no twin."""
        kind = kind_of_device(before.device)
        if kind in self._lost_kinds:
            return f"it ran on {before.device}, which the candidate's system no longer sees"
        now = self._new_devices[before.framework, *before.model_key]
        if kind != "cpu" and now and kind not in map(kind_of_device, now):
            return f"the model now runs on {', '.join(sorted(now))}, and ran on {before.device}"
        return None


def _but_for_device_and_precision(result: Result) -> tuple[object, ...]:
    return result.framework, result.model_key, result.variant, result.batch_size, *options(result.spec)
