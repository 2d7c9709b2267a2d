"""Judges a candidate against a baseline that was timed beside it in live pairs. The pair is the statistical unit."""

import math
from collections.abc import Sequence
from statistics import fmean, median

from veribench.core.analysis.gate.result_pair import ResultPair
from veribench.core.analysis.gate.stored_runs import GateSettings
from veribench.core.analysis.gate.verdicts import CellVerdict, judge_change, verdict_from_statuses, worst_verdict
from veribench.core.analysis.metrics.definitions import EACH_PASS
from veribench.core.analysis.metrics.readings import MetricReading, timed_figures
from veribench.core.analysis.sequential import SequentialTest
from veribench.core.schema import Result, Round

# One worker's turn: the median milliseconds of each series. The round's main samples have the key "".
SliceMedians = dict[str, float]
# One pair of live workers: the baseline's and the candidate's slice from each turn.
Pair = list[tuple[SliceMedians, SliceMedians]]


def judge_pairs(
    before: Result, after: Result, pairs: Sequence[Pair], gate: GateSettings, test: SequentialTest
) -> CellVerdict:
    """Return the verdict on the candidate `after` against the baseline `before`, from the pairs so far."""
    cell = verdict_from_statuses(before, after) or _judge_metrics(before, after, pairs, gate, test)
    cell.baseline_id = before.id if before.id != after.id else None
    cell.pairs = len(pairs)
    return cell


def _judge_metrics(
    before: Result, after: Result, pairs: Sequence[Pair], gate: GateSettings, test: SequentialTest
) -> CellVerdict:
    """Return the verdict on two results that both passed."""
    results = ResultPair(before, after)
    notes = results.describe_differences()
    if before.workload != after.workload:
        notes.append("the two sides do different workloads")
    matched = results.match_metrics(gate.metrics, gate.threshold, gate.max_quality_loss)
    changes = list(matched.changes)
    for old, new in matched.readings:
        ratios = log_ratios(before, after, old, new, pairs)
        if len(ratios) < 2 or gate.plain_threshold:
            change = judge_change(old, new, gate.threshold, median(ratios))
            change.method = "threshold"
        else:
            analysis = test.analyse(ratios, metrics=len(matched.readings))
            change = judge_change(old, new, gate.threshold, analysis.change, analysis.interval, analysis.is_significant)
            change.method = "pairs"
        changes.append(change)
    return worst_verdict(after.id, changes, [*notes, *matched.notes, *results.describe_memory_rises(gate.metrics)])


def log_ratios(
    before: Result, after: Result, old: MetricReading, new: MetricReading, pairs: Sequence[Pair]
) -> list[float]:
    """Return log(candidate / baseline) of one metric for each pair.

    It is the median over the pair's turns. Two sides that time the same batches of the user's data are paired batch
    by batch. For any other metric, such as memory or a tail percentile, it comes from the pair's two rounds.
    """
    old_figure, new_figure = timed_figures(before).get(old.metric), timed_figures(after).get(new.metric)
    by_pair = []
    if old_figure and new_figure and new_figure.percentile in (None, 50):
        if before.batches and before.batches == after.batches and before.workload == after.workload:
            summarise = fmean if new_figure.series == EACH_PASS else median
            for old_round, new_round in zip(before.rounds, after.rounds, strict=False):
                old_times, new_times = _paired_batch_times(old_round, new_round, before.batches.timed)
                by_pair.append(
                    math.log(new_figure.value(summarise(new_times)) / old_figure.value(summarise(old_times)))
                )
        for pair in pairs:
            ratios = []
            for old_slice, new_slice in pair:
                old_ms, new_ms = old_slice.get(old_figure.series or ""), new_slice.get(new_figure.series or "")
                if old_ms and new_ms:
                    ratios.append(math.log(new_figure.value(new_ms) / old_figure.value(old_ms)))
            if ratios:
                by_pair.append(median(ratios))
    return by_pair or [new_log - old_log for old_log, new_log in zip(old.logs, new.logs, strict=False)]


def _paired_batch_times(old_round: Round, new_round: Round, batches: int) -> tuple[list[float], list[float]]:
    """Return each batch's usual time on the baseline and on the candidate, from whole passes that were timed in turns.

    The candidate's is the baseline's multiplied by the median ratio of calls that ran side by side. So a disturbed call
    does not count, and a change to only a few long batches still counts with their full share of the time.
    """
    old_ms, new_ms = old_round.samples_ms or [], new_round.samples_ms or []
    old_times, new_times = [], []
    for batch in range(batches):
        old, new = old_ms[batch::batches], new_ms[batch::batches]
        ratios = [new[repeat * len(new) // len(old)] / old[repeat] for repeat in range(len(old))]
        old_times.append(median(old))
        new_times.append(median(old) * median(ratios))
    return old_times, new_times
