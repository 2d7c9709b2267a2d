"""Builds a cell's result from the reports of its rounds: its status, checks, metrics and warnings."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median_low
from typing import get_args

from veribench.core.analysis.metrics.budgets import budget_breaches, budgeted_metrics, unproven_budgets
from veribench.core.analysis.metrics.from_rounds import (
    NOISY_CV_PERCENT,
    derive_metrics,
    pooled_samples,
    pooled_tally,
    unsupported_percentiles,
)
from veribench.core.analysis.metrics.load import (
    UNDER_LOAD_CHECK,
    describe_excess_errors,
    known_answer_check_under_load,
    mean_sizes,
    steady_replies,
)
from veribench.core.analysis.metrics.roofline import roofline_metrics
from veribench.core.analysis.quality.assessment import Assessment, describe_quality
from veribench.core.common.formatting import pluralize
from veribench.core.common.notices import Fault, Notice, WarningKind, kind_of, notice
from veribench.core.schema import Cell, Check, CheckLevel, Observations, Report, Result, Status
from veribench.core.schema.profile import Ceilings

MAX_PREFILL_SPEED_UP = 4  # a prefill that is this many times faster than usual came from a cache


def prefill_checks(reports: Sequence[Report]) -> list[Check]:
    """Return a check that finds cached prompts by their timing, for a server that does not report them.

    A prompt counts as cached if its prefill is much shorter than usual, both in itself and relative to a decoding step.
    A machine that speeds up shortens decoding too, and a cache does not.
    """
    rounds = list(filter(None, (_prefill_and_step_ms(report) for report in reports if report.ran.server)))
    if not rounds or any(check.name == "no_prompt_cache" for check in reports[0].checks):
        return []
    usual_ms = max(median_low(prefill for prefill, _ in pairs) for pairs in rounds)
    usual_ratio = max(median_low(prefill / step for prefill, step in pairs) for pairs in rounds)
    requests = [request for pairs in rounds for request in pairs]
    cached = [
        ms
        for ms, step in requests
        if ms < usual_ms / MAX_PREFILL_SPEED_UP and ms / step < usual_ratio / MAX_PREFILL_SPEED_UP
    ]
    detail = f"the first token took {usual_ms:.3g} ms, and at the least {min(requests)[0]:.3g} ms"
    if cached:
        detail += f". {len(cached)} of {len(requests)} fell like that while decoding did not, so prompts were cached"
    return [Check(name="steady_prefill", passed=not cached, detail=detail, level="finite")]


def _prefill_and_step_ms(report: Report) -> list[tuple[float, float]]:
    return list(
        zip(pooled_samples([report.round], "ttft"), pooled_samples([report.round], "decode_step"), strict=False)
    )


def merge_checks(checks: Iterable[Check]) -> list[Check]:
    """Return one check for each name: its first failure, or else its latest pass."""
    merged: dict[str, Check] = {}
    for check in checks:
        if check.name not in merged or merged[check.name].passed:
            merged[check.name] = check
    return list(merged.values())


def check_failure_reason(checks: Sequence[Check]) -> str | None:
    """Return the reason for a FAIL if a check failed or none was made, and otherwise None."""
    if not checks:
        return Fault.NO_CHECK.message(
            "the benchmark made no check; call v.expect_finite() or a sibling in validate_result()"
        )
    failed = [f"{check.name} ({check.detail})" for check in checks if not check.passed]
    return Fault.CHECK_FAILED.message("; ".join(failed)) if failed else None


def assemble_result(
    cell: Cell,
    reports: Sequence[Report],
    ended: tuple[Status, str] | None = None,
    assessment: Assessment | None = None,
    ceilings: Ceilings | None = None,
) -> Result:
    """Return a cell's result, from the reports of its rounds and the assessment of its quality.

    `ended` is the status and the reason of the FAIL or SKIP that cut the cell short, if one did. `ceilings` are
    those of its device.
    """
    assessment = assessment or Assessment()
    round_checks = [check for report in reports for check in report.checks]
    requests = [request for report in reports for request in report.round.requests or ()]
    if any(check.name == UNDER_LOAD_CHECK for check in round_checks):
        round_checks += known_answer_check_under_load(requests)
    checks = merge_checks([*round_checks, *prefill_checks(reports), *assessment.checks])
    failure = check_failure_reason(checks)
    if assessment.quality and [check.name for check in checks if not check.passed] == ["quality"]:
        failure = Fault.QUALITY_LOST.message(describe_quality(assessment.quality, assessment.metrics))
    if len({report.weights_digest for report in reports}) > 1:
        failure = Fault.MODEL_CHANGED.message("its rounds ran different weights. Start a new run")
    status, reason = ended or (("FAIL", failure) if failure else ("PASS", ""))
    if status != "PASS" and not cell.skip and (invented := cell.warning_text(WarningKind.GUESSED_INPUT_VALUES)):
        text = f"{reason.rstrip('.')}. It ran on invented values: {invented}"
        reason = notice(kind_of(reason) or Fault.EXCEPTION, text) if status == "FAIL" else text
    result = Result(
        id=cell.id,
        ordinal=cell.ordinal,
        spec=cell.spec,
        status=status,
        reason=reason,
        fault=kind_of(reason),
        headline=cell.headline,
        **cell.spec.axes(),
    )
    if not reports:
        return result
    last = reports[-1]
    result = result.model_copy(update={name: getattr(last, name) for name in Observations.model_fields})
    result.use_case = last.use_case
    result.work = next(([work.model_copy() for work in report.work] for report in reports if report.work), None)
    result.ceilings = ceilings
    result.rounds = [report.round for report in reports]
    result.checks = checks
    levels = [check.level for check in checks if check.passed]
    result.check_level = max(levels, key=get_args(CheckLevel).index, default=None)
    result.metrics = result.metrics | mean_sizes(steady_replies(requests))
    _add_metrics(result)
    result.quality, result.metrics = assessment.quality, result.metrics | assessment.metrics
    result.unsupported = unsupported_percentiles(result.rounds, result.batches)
    result.warnings, result.warning_kinds = [], {}
    for warning in _collect_warnings(cell, result, reports, assessment):
        result.warn(warning)
    if not ended:
        _apply_limits(result)
    return result


def _apply_limits(result: Result) -> None:
    """Fail the result if too many requests failed, it cannot keep its rate, or a budget is exceeded or unproven."""
    failure = None
    if errors := describe_excess_errors(result.rounds, result.spec):
        failure = Fault.REQUESTS_FAILED.message(errors)
    elif result.status != "PASS":
        return
    elif result.spec.is_paced and (busy := result.metrics.get("busy_percent", 0)) > 100:
        # Its latency only shows how long the round lasted, so it must not be ranked, exported or called unchanged.
        most = 100 * (result.spec.rate or 0) / busy
        failure = Fault.RATE_TOO_HIGH.message(
            f"calls queue without end, since it can make only about {most:.3g} a second"
        )
    elif exceeded := budget_breaches(result):
        failure = Fault.OVER_BUDGET.message("; ".join(map(str, exceeded)))
    elif unproven := unproven_budgets(result):
        failure = Fault.BUDGET_UNPROVEN.message("; ".join(unproven))
    if failure:
        also = f". Also, {result.reason}" if result.reason else ""
        result.status, result.reason, result.fault = "FAIL", f"{failure}{also}", failure.kind
    elif missing := [name for name in budgeted_metrics(result.spec) if name not in result.metrics]:
        result.warn(
            WarningKind.BUDGET_NOT_APPLIED.message(f"it has no {' or '.join(missing)}, so that limit was not applied")
        )


def _add_metrics(result: Result) -> None:
    """Add the measured metrics to the result. A recorded metric of the same name gets the prefix `recorded_`."""
    measured = derive_metrics(result.rounds, result.figures)
    # A benchmark that records one of these itself, such as a count of its own, keeps it.
    result.metrics = roofline_metrics(result) | result.metrics
    # A kernel's headline is the best of its shapes.
    if shapes := [measured[name] for name in result.figures_by_shape(result.headline.name) if name in measured]:
        measured = {result.headline.name: max(shapes)} | measured

    def stored_name(name: str) -> str:
        return f"recorded_{name}" if name in measured else name

    result.recorded = {stored_name(name): recorded for name, recorded in result.recorded.items()}
    result.metrics = measured | {stored_name(name): value for name, value in result.metrics.items()}


def _collect_warnings(
    cell: Cell, result: Result, reports: Sequence[Report], assessment: Assessment
) -> Iterator[Notice]:
    """Yield the warnings from planning, from the rounds, about the rounds as a whole, and from scoring."""
    yield from (notice(cell.kind_of(text), text) for text in cell.warnings)
    # Rounds repeat a kind of warning with slightly different numbers.
    latest = {report.kind_of(text): text for report in reports for text in report.warnings}
    yield from (notice(kind, text) for kind, text in latest.items() if text not in cell.warnings)
    if (cv := result.metrics.get("cv_percent", 0)) > NOISY_CV_PERCENT:
        outliers = sum(len(round_.outliers or []) for round_ in result.rounds)
        kept = f", {pluralize(outliers, 'outlier')} kept" if outliers else ""
        yield WarningKind.NOISY.message(f"CV {cv:.0f}%{kept}")
    if (
        (tally := pooled_tally(result.rounds))
        and tally.errors
        and not describe_excess_errors(result.rounds, result.spec)
    ):
        kinds = ", ".join(tally.errors)
        yield WarningKind.FAILED_REQUESTS.message(f"{tally.error_percent:.2g}% ({kinds}), which are in no other figure")
    if unsettled := sum(round_.warmup_settled is False for round_ in result.rounds):
        yield WarningKind.UNSETTLED_WARM_UP.message(
            f"still speeding up in {unsettled} of {len(reports)} rounds; set --warmup"
        )
    if len({(report.ran.precision, report.ran.device) for report in reports}) > 1:
        yield WarningKind.ROUNDS_DISAGREE.message("they did not all run in the same precision on the same device")
    yield from assessment.warnings
