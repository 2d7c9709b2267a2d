"""Builds the lines of the history from results, and scans a history for only the fields that a reader needs."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from statistics import fmean

from veribench.core.analysis.metrics.statistics import percentile
from veribench.core.schema import FORMAT, HistoryEntry, Result, Round, Run, Timings
from veribench.utils.results import read_history_lines, report_unreadable
from veribench.utils.store.partial_types import partial_type

import msgspec

# These fields say which series a line belongs to, and whether it counts towards it.
KEY_FIELDS = ("id", "run_id", "time", "status", "machine", "paired_with", "workload", "format")
# The analysis reads these as well.
MEASUREMENT_FIELDS = ("batch_size", "headline", "figures", "recorded", "metrics")
# It gets every field of a round but these, so that a field which the schema gains is there for it to read.
SKIPPED_ROUND_FIELDS = {
    "pid",
    "started_at",
    "clock",
    "warmup_ms",
    "warmup_settled",
    "outliers",
    "requests",
    "device_state",
}

EntryHeader = partial_type(HistoryEntry, *KEY_FIELDS)


def without_samples(result: Result, with_every_statistic: bool = False) -> Result:
    """Return a copy of the result in which each list of samples is replaced by its median.

    A load test also keeps its 95th and 99th percentiles. With `with_every_statistic`, as for a baseline, every result
    keeps those percentiles, and each round keeps its mean.
    """
    result = result.model_copy(deep=True)
    for round_ in result.rounds:
        if with_every_statistic and round_.samples_ms:
            round_.mean_ms = fmean(round_.samples_ms)
        timings: list[Timings] = [round_, *(round_.series or {}).values()]
        for timing in timings:
            has_load_test_tails = round_.tally and len(timing.samples_ms or ()) > 1
            if timing.samples_ms and (with_every_statistic or has_load_test_tails):
                ordered = sorted(timing.samples_ms)
                timing.tails_ms = {str(percent): percentile(ordered, percent) for percent in (95, 99)}
            timing.median_ms, timing.samples_ms = timing.median(), None
        round_.warmup_ms = round_.outliers = round_.requests = None
    return result


def make_history_entry(result: Result, run: Run, time: str) -> HistoryEntry:
    """Return the history line for one result of the run, dated `time`."""
    summary = without_samples(result)
    if summary.profile:
        summary.profile.layers = None  # There may be hundreds, and the run file has them.
    return HistoryEntry(
        **dict(summary),
        **{name: getattr(run, name) for name in ("run_id", "tag", "commit", "has_local_changes", "paired_with")},
        **{name: getattr(run.system, name) for name in ("machine", "machine_name", "given_name")},
        time=time,
        system=run.system,
    )


def is_in_series(entry: HistoryEntry) -> bool:
    """Return whether the entry counts towards its cell's series: it passed, and is no side of live pairs."""
    return entry.status == "PASS" and not entry.paired_with


@cache
def measurement_type() -> type[HistoryEntry]:
    """Return the partial type of a line that has all that the analysis reads from a `HistoryEntry`."""
    round_fields = (f"rounds.{name}" for name in Round.model_fields if name not in SKIPPED_ROUND_FIELDS)
    return partial_type(HistoryEntry, *KEY_FIELDS, *MEASUREMENT_FIELDS, *round_fields)


def scan_history(
    path: Path, line_type: type[HistoryEntry], warn: Callable[[str], object]
) -> Iterator[tuple[HistoryEntry, int]]:
    """Yield each line of a history, decoded as the partial type `line_type`, with its offset in the file.

    A line that cannot be read is skipped with a warning. A line of a newer format raises NewerFormatError.
    """
    decode = msgspec.json.Decoder(line_type, strict=False).decode
    for number, offset, line in read_history_lines(path):
        try:
            entry = decode(line)
        except (ValueError, RecursionError):
            entry = None
        if entry and entry.format <= FORMAT:
            yield entry, offset
        else:
            report_unreadable(line, number, path, warn)
