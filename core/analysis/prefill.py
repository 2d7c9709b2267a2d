"""Finds a reused prompt by its timing, for a server that does not tell of reuse."""

from collections.abc import Sequence
from statistics import median_low

from veribench.core.analysis.metrics import pooled
from veribench.core.schema import Check, Report

LARGEST_FALL = 4


def prefill_checks(reports: Sequence[Report]) -> list[Check]:
    """A machine that speeds up shortens decoding too, and a cache does not."""
    rounds = [pairs for report in reports if report.ran.server and (pairs := _prefill_and_step_ms(report))]
    if not rounds or any(check.name == "no_prompt_cache" for check in reports[0].checks):
        return []
    usual_ms = max(median_low(prefill for prefill, _ in pairs) for pairs in rounds)
    usual_steps = max(median_low(prefill / step for prefill, step in pairs) for pairs in rounds)
    requests = [request for pairs in rounds for request in pairs]
    fallen = [ms for ms, step in requests if ms < usual_ms / LARGEST_FALL and ms / step < usual_steps / LARGEST_FALL]
    detail = f"the first token took {usual_ms:.3g} ms, and at the least {min(requests)[0]:.3g} ms"
    if fallen:
        detail += f". {len(fallen)} of {len(requests)} fell like that while decoding did not, so prompts were cached"
    return [Check(name="steady_prefill", passed=not fallen, detail=detail, level="finite")]


def _prefill_and_step_ms(report: Report) -> list[tuple[float, float]]:
    return list(zip(pooled([report.round], "ttft"), pooled([report.round], "decode_step"), strict=False))
