"""From the records of a load's requests to its figures and checks."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from veribench.core.analysis.metrics.budgets import samples_a_round
from veribench.core.analysis.metrics.definitions import FIRST_TOKEN, OUTPUT_TOKEN, metric_named
from veribench.core.analysis.metrics.from_rounds import pooled_tally
from veribench.core.analysis.metrics.readings import split_direction
from veribench.core.schema import Check, Round, Spec
from veribench.core.schema.serving import Request, Tally

# MERGED: How many requests a round of load sends. The plan tells these numbers, and the worker keeps to them.


FEWEST_REQUESTS = 20  # so that three rounds support a p95
REQUESTS_A_USER = 3
SECONDS_AT_A_RATE = 10
FEWEST_QUESTIONS = 4
MOST_QUESTIONS = 32
MOST_TRIALS = 42  # the requests that a round sends to the idle server
MOST_USERS = 256  # that a search tries, unless --concurrency says otherwise


@dataclass(frozen=True)
class LoadSize:
    ramp_up: int  # at most, as is the drain
    steady: int
    questions: int
    drain: int
    seconds: float  # that a fixed number of users must go on for, however many requests that takes

    @property
    def most(self) -> int:
        return MOST_TRIALS + self.ramp_up + self.steady + self.questions + self.drain


def load_size(spec: Spec) -> LoadSize:
    seconds = 0 if spec.iterations or spec.min_time_s == Spec().min_time_s else spec.min_time_s
    users = spec.concurrency or 1
    usual = math.ceil(spec.rate * (seconds or SECONDS_AT_A_RATE)) if spec.rate else REQUESTS_A_USER * users
    steady = spec.iterations or max(usual, FEWEST_REQUESTS, samples_a_round(spec))
    questions = 0 if spec.no_known_answers else min(MOST_QUESTIONS, max(FEWEST_QUESTIONS, steady // 10))
    if spec.rate:
        longest_ramp_up = max(steady, math.ceil(spec.rate * SECONDS_AT_A_RATE))
        return LoadSize(longest_ramp_up if spec.warmup is None else spec.warmup, steady, questions, steady, 0)
    ramp_up = 2 * users - 1 if spec.warmup is None else spec.warmup
    return LoadSize(ramp_up, steady, questions, max(users, questions) if users > 1 else 0, seconds)


DEFAULT_ERROR_PERCENT = 1.0
SLIPS_ALLOWED = 0.1  # a share of the questions under load; one is always allowed
UNDER_LOAD = "known_answer_under_load"


@dataclass(frozen=True)
class Window:
    """The steady state, on the clock of the requests' `due_ms`."""

    opened_ms: float
    closed_ms: float

    def share_of(self, start_ms: float, end_ms: float) -> float:
        if end_ms <= start_ms:
            return float(self.opened_ms <= end_ms < self.closed_ms)
        return max(0, min(end_ms, self.closed_ms) - max(start_ms, self.opened_ms)) / (end_ms - start_ms)


@dataclass(frozen=True)
class Rates:
    tokens: float  # each a second
    requests: float
    good_requests: float


def succeeded(requests: Sequence[Request]) -> list[Request]:
    return [each for each in requests if not each.error and each.is_right is None]


def steady_replies(requests: Sequence[Request]) -> list[Request]:
    return [each for each in succeeded(requests) if each.phase == "steady"]


def token_times_ms(steady: Sequence[Request]) -> list[float]:
    """Return each reply's TPOT, or nothing if most replies have none: the rest would not stand for the load."""
    known = [each.tpot_ms for each in steady if each.tpot_ms is not None]
    return known if 2 * len(known) >= len(steady) else []


def mean_sizes(steady: Sequence[Request]) -> dict[str, float]:
    if not steady:
        return {}
    prompt = fmean(each.prompt_tokens or 0 for each in steady)
    sizes = {"prompt_tokens": prompt, "generated_tokens": fmean(each.output_tokens or 0 for each in steady)}
    if prompt and any(each.cached_tokens is not None for each in steady):
        sizes["cached_prompt_percent"] = 100 * fmean(each.cached_tokens or 0 for each in steady) / prompt
    return sizes


def answers_under_load(requests: Sequence[Request]) -> list[Check]:
    """Of questions that the idle server got right."""
    if not (asked := [each for each in requests if each.is_right is not None and not each.error]):
        return []
    wrong = [each.detail for each in asked if not each.is_right]
    passed = len(wrong) <= max(1, SLIPS_ALLOWED * len(asked))
    detail = f"{len(asked) - len(wrong)} of {len(asked)} right under load"
    if wrong:
        detail += f", though it got the same questions right when idle: {wrong[0]}"
    remark = f"missed {len(wrong)} of {len(asked)} known answers under load" if wrong and passed else None
    return [Check(name=UNDER_LOAD, passed=passed, detail=detail, remark=remark)]


def rates(requests: Sequence[Request], window: Window, spec: Spec) -> Rates:
    """A request that lies partly in the window counts in part.

    With a fixed number of users its work is spread over its whole life, which is exact however the users bunch. At a
    rate that would count a growing queue as work, so there it is spread from the first token on.
    """

    def share(each: Request) -> float:
        return window.share_of(each.due_ms + (each.ttft_ms or 0 if spec.rate else 0), each.due_ms + each.latency_ms)

    milliseconds = window.closed_ms - window.opened_ms
    weighed = [(each, 1000 * share(each) / milliseconds) for each in succeeded(requests) if milliseconds > 0]
    return Rates(
        sum(weight * (each.output_tokens or 0) for each, weight in weighed),
        sum(weight for _, weight in weighed),
        sum(weight for each, weight in weighed if is_within_the_budget(each, spec)),
    )


def is_within_the_budget(request: Request, spec: Spec) -> bool:
    """A limit on any percentile of a time is here a limit on this request's own."""
    tpot_ms = request.tpot_ms or (0 if request.output_tokens == 1 else math.inf)  # an unknown time proves no limit
    times = {FIRST_TOKEN: request.ttft_ms, OUTPUT_TOKEN: tpot_ms, None: request.latency_ms}
    limits = ((metric_named(split_direction(name)[0]), limit) for name, limit in (spec.budget or {}).items())
    return all((times.get(metric.series) or 0) <= limit for metric, limit in limits if metric.is_of_each_request)


def tally(requests: Sequence[Request], found: Rates, spec: Spec) -> Tally:
    load = [each for each in requests if each.is_right is None or each.error]
    errors = Counter(str(each.error) for each in load if each.error)
    return Tally(sent=len(load), errors=errors, goodput_per_sec=found.good_requests if spec.budget else None)


def most_error_percent(spec: Spec) -> float:
    usual = (spec.budget or {}).get("error_percent", DEFAULT_ERROR_PERCENT)
    return usual if spec.max_error_percent is None else spec.max_error_percent


def too_many_errors(rounds: Sequence[Round], spec: Spec) -> str | None:
    found, limit = pooled_tally(rounds), most_error_percent(spec)
    if not found or 100 * found.failed <= limit * found.sent:
        return None
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(found.errors).most_common())
    details = (each.detail for round_ in rounds for each in round_.requests or () if each.error)
    first = f". The first: {detail}" if (detail := next(details, None)) else ""
    return f"{found.failed} of {found.sent} requests failed ({kinds}), and the limit is {limit:g}%{first}"
