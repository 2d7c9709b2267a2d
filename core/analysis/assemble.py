"""From the reports of a cell's rounds to its result."""

from collections.abc import Iterable, Sequence
from typing import get_args

from veribench.core.analysis.metrics import NOISY_CV_PERCENT, SAMPLES_NEEDED, derive, pooled
from veribench.core.schema import Cell, Check, CheckLevel, Observations, Report, Result, Status


def merge_checks(checks: Iterable[Check]) -> list[Check]:
    """One check per name: its first failure, or else its latest pass."""
    merged: dict[str, Check] = {}
    for check in checks:
        if check.name not in merged or merged[check.name].passed:
            merged[check.name] = check
    return list(merged.values())


def check_failure(checks: Sequence[Check]) -> str | None:
    if not checks:
        return "the benchmark made no check; call v.expect_finite() or a sibling in validate_result()"
    failed = [f"{check.name} ({check.detail})" for check in checks if not check.passed]
    return f"check failed: {'; '.join(failed)}" if failed else None


def assemble(cell: Cell, reports: Sequence[Report], ended: tuple[Status, str] | None = None) -> Result:
    """`ended` is the FAIL or SKIP that cut the cell short, if one did."""
    checks = merge_checks(check for report in reports for check in report.checks)
    failure = check_failure(checks)
    status, reason = ended or (("FAIL", failure) if failure else ("PASS", ""))
    result = Result(
        id=cell.id, spec=cell.spec, status=status, reason=reason, headline=cell.headline, **cell.spec.axes()
    )
    if not reports:
        return result
    last = reports[-1]
    result = result.model_copy(update={name: getattr(last, name) for name in Observations.model_fields})
    result.use_case = last.use_case
    result.rounds = [report.round for report in reports]
    result.checks = checks
    levels = [check.level for check in checks if check.passed]
    result.check_level = max(levels, key=get_args(CheckLevel).index, default=None)
    result.metrics = _metrics(result)
    count = len(pooled(result.rounds))
    result.unsupported = [name for name, needed in SAMPLES_NEEDED.items() if count < needed]
    gaps = len(pooled(result.rounds, "token_gap"))
    result.unsupported += ["token_gap_p99_ms"] * (0 < gaps < SAMPLES_NEEDED["latency_p99_ms"])
    result.warnings = cell.warnings + _warnings(result, reports)
    return result


def _metrics(result: Result) -> dict[str, float]:
    metrics = derive(result.rounds, result.figures) | result.metrics
    # A kernel's headline is the best of its shapes, which are named `gflops[shape]`.
    shapes = [value for name, value in metrics.items() if name.startswith(f"{result.headline.name}[")]
    return {result.headline.name: max(shapes)} | metrics if shapes else metrics


def _warnings(result: Result, reports: Sequence[Report]) -> list[str]:
    # A warning is "topic: detail". Rounds repeat topics with slightly different numbers.
    by_topic = {text.partition(":")[0]: text for report in reports for text in report.warnings}
    warnings = list(by_topic.values())
    if (cv := result.metrics.get("cv_percent", 0)) > NOISY_CV_PERCENT:
        flagged = sum(len(round_.outliers or []) for round_ in result.rounds)
        kept = f", {flagged} outlier{'s' * (flagged > 1)} kept" if flagged else ""
        warnings.append(f"noisy: CV {cv:.0f}%{kept}")
    if unsettled := sum(round_.warmup_settled is False for round_ in result.rounds):
        warnings.append(f"unsettled warm-up: still speeding up in {unsettled} of {len(reports)} rounds; set --warmup")
    if len({(report.ran.precision, report.ran.device) for report in reports}) > 1:
        warnings.append("rounds disagree: they did not all run in the same precision on the same device")
    return warnings
