"""A result without its samples, as the history and a baseline keep it."""

from statistics import fmean

from veribench.core.analysis.samples import percentile
from veribench.core.schema import HistoryEntry, Result, Run, Timings


def without_samples(result: Result, with_every_statistic: bool = False) -> Result:
    """Each round keeps its median, and a load's its tails."""
    result = result.model_copy(deep=True)
    for round_ in result.rounds:
        if with_every_statistic and round_.samples_ms:
            round_.mean_ms = fmean(round_.samples_ms)
        timings: list[Timings] = [round_, *(round_.series or {}).values()]
        for timing in timings:
            if timing.samples_ms and (with_every_statistic or (round_.tally and len(timing.samples_ms) > 1)):
                ordered = sorted(timing.samples_ms)
                timing.tails_ms = {str(percent): percentile(ordered, percent) for percent in (95, 99)}
            timing.median_ms, timing.samples_ms = timing.median(), None
        round_.warmup_ms = round_.outliers = round_.requests = None
    return result


def entry_of(result: Result, run: Run, time: str) -> HistoryEntry:
    return HistoryEntry(
        **dict(without_samples(result)),
        **{name: getattr(run, name) for name in ("run_id", "tag", "commit", "has_local_changes", "paired_with")},
        **{name: getattr(run.system, name) for name in ("machine", "machine_name", "given_name")},
        time=time,
        system=run.system,
    )
