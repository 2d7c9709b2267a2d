"""Sizes a load of requests, and derives its figures and checks from the records of those requests.

The plan reports the sizes, and the worker keeps to them.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from veribench.core.analysis.metrics.budgets import samples_per_round
from veribench.core.analysis.metrics.definitions import FIRST_TOKEN, OUTPUT_TOKEN, metric_definition
from veribench.core.analysis.metrics.from_rounds import pooled_tally
from veribench.core.analysis.metrics.readings import split_direction
from veribench.core.schema import Check, Round, Spec
from veribench.core.schema.serving import Request, Tally

MIN_REQUESTS = 20  # so that three rounds support a p95
REQUESTS_PER_USER = 3
FIXED_RATE_DURATION_S = 10
MIN_QUESTIONS = 4
MAX_QUESTIONS = 32
MAX_IDLE_REQUESTS = 42  # the requests that a round sends to the idle server
DEFAULT_MAX_USERS = 256  # that a search tries, unless --concurrency says otherwise
DEFAULT_ERROR_PERCENT = 1.0
MAX_WRONG_SHARE = 0.1  # of the known-answer questions under load; one wrong answer is always allowed
UNDER_LOAD_CHECK = "known_answer_under_load"


@dataclass(frozen=True)
class LoadSize:
    """The number of requests in each phase of one round of load."""

    ramp_up: int  # this and `drain` are upper bounds
    steady: int
    questions: int  # requests with a known answer, which are mixed into the load
    drain: int
    seconds: float  # how long a fixed number of users must go on, however many requests that takes

    @property
    def max_requests(self) -> int:
        """Return the most requests that the round sends, unless `seconds` keeps it going for longer."""
        return MAX_IDLE_REQUESTS + self.ramp_up + self.steady + self.questions + self.drain


def load_size(spec: Spec) -> LoadSize:
    """Return the size of one round of the load that the spec asks for."""
    seconds = 0 if spec.iterations or spec.min_time_s == Spec().min_time_s else spec.min_time_s
    users = spec.concurrency or 1
    default_count = (
        math.ceil(spec.rate * (seconds or FIXED_RATE_DURATION_S)) if spec.rate else REQUESTS_PER_USER * users
    )
    steady = spec.iterations or max(default_count, MIN_REQUESTS, samples_per_round(spec))
    questions = 0 if spec.no_known_answers else min(MAX_QUESTIONS, max(MIN_QUESTIONS, steady // 10))
    if spec.rate:
        longest_ramp_up = max(steady, math.ceil(spec.rate * FIXED_RATE_DURATION_S))
        return LoadSize(longest_ramp_up if spec.warmup is None else spec.warmup, steady, questions, steady, 0)
    ramp_up = 2 * users - 1 if spec.warmup is None else spec.warmup
    return LoadSize(ramp_up, steady, questions, max(users, questions) if users > 1 else 0, seconds)


@dataclass(frozen=True)
class SteadyWindow:
    """The period of a load's steady state, on the clock of the requests' `due_ms`."""

    opened_ms: float
    closed_ms: float

    def share_of(self, start_ms: float, end_ms: float) -> float:
        """Return the share of a period that lies in the window. An instant lies either wholly inside or outside."""
        if end_ms <= start_ms:
            return float(self.opened_ms <= end_ms < self.closed_ms)
        return max(0, min(end_ms, self.closed_ms) - max(start_ms, self.opened_ms)) / (end_ms - start_ms)


@dataclass(frozen=True)
class Rates:
    """The tokens and requests that a server completed per second in the steady state."""

    tokens: float
    requests: float
    good_requests: float  # those within the budget, which make the goodput


def successful_requests(requests: Sequence[Request]) -> list[Request]:
    """Return the requests that had no error, without the known-answer questions."""
    return [request for request in requests if not request.error and request.is_right is None]


def steady_replies(requests: Sequence[Request]) -> list[Request]:
    """Return the successful requests of the steady phase."""
    return [request for request in successful_requests(requests) if request.phase == "steady"]


def times_per_output_token_ms(steady: Sequence[Request]) -> list[float]:
    """Return each reply's time per output token.

    If most replies have none, return nothing, since the rest would not represent the load.
    """
    known = [request.tpot_ms for request in steady if request.tpot_ms is not None]
    return known if 2 * len(known) >= len(steady) else []


def mean_sizes(steady: Sequence[Request]) -> dict[str, float]:
    """Return the mean prompt and reply lengths in tokens, and the cached share of the prompts if it was reported."""
    if not steady:
        return {}
    prompt = fmean(request.prompt_tokens or 0 for request in steady)
    sizes = {"prompt_tokens": prompt, "generated_tokens": fmean(request.output_tokens or 0 for request in steady)}
    if prompt and any(request.cached_tokens is not None for request in steady):
        sizes["cached_prompt_percent"] = 100 * fmean(request.cached_tokens or 0 for request in steady) / prompt
    return sizes


def known_answer_check_under_load(requests: Sequence[Request]) -> list[Check]:
    """Return a check that the server still answers under load what it got right when idle, if any such was asked."""
    asked = [request for request in requests if request.is_right is not None and not request.error]
    if not asked:
        return []
    wrong = [request.detail for request in asked if not request.is_right]
    passed = len(wrong) <= max(1, MAX_WRONG_SHARE * len(asked))
    detail = f"{len(asked) - len(wrong)} of {len(asked)} right under load"
    if wrong:
        detail += f", though it got the same questions right when idle: {wrong[0]}"
    remark = f"missed {len(wrong)} of {len(asked)} known answers under load" if wrong and passed else None
    return [Check(name=UNDER_LOAD_CHECK, passed=passed, detail=detail, remark=remark)]


def steady_state_rates(requests: Sequence[Request], window: SteadyWindow, spec: Spec) -> Rates:
    """Return the rates within the window. A request that lies partly in it counts in part.

    With a fixed number of users, a request's work is spread over its whole life, which is exact however the users
    bunch. At a fixed rate that would count a growing queue as work, so there it is spread from the first token on.
    """

    def share(request: Request) -> float:
        return window.share_of(
            request.due_ms + (request.ttft_ms or 0 if spec.rate else 0), request.due_ms + request.latency_ms
        )

    milliseconds = window.closed_ms - window.opened_ms
    weighted = [
        (request, 1000 * share(request) / milliseconds) for request in successful_requests(requests) if milliseconds > 0
    ]
    return Rates(
        sum(weight * (request.output_tokens or 0) for request, weight in weighted),
        sum(weight for _, weight in weighted),
        sum(weight for request, weight in weighted if is_within_budget(request, spec)),
    )


def is_within_budget(request: Request, spec: Spec) -> bool:
    """Return whether a request meets the budgets on times. A limit on any percentile applies to the request itself."""
    tpot_ms = request.tpot_ms or (0 if request.output_tokens == 1 else math.inf)  # an unknown time proves no limit
    times = {FIRST_TOKEN: request.ttft_ms, OUTPUT_TOKEN: tpot_ms, None: request.latency_ms}
    limits = ((metric_definition(split_direction(name)[0]), limit) for name, limit in (spec.budget or {}).items())
    return all((times.get(metric.series) or 0) <= limit for metric, limit in limits if metric.is_per_request)


def tally_requests(requests: Sequence[Request], steady_rates: Rates, spec: Spec) -> Tally:
    """Return the counts of a round's requests and errors, with its goodput if there is a budget.

    A known-answer question counts only if it had an error.
    """
    counted = [request for request in requests if request.is_right is None or request.error]
    errors = Counter(str(request.error) for request in counted if request.error)
    return Tally(sent=len(counted), errors=errors, goodput_per_sec=steady_rates.good_requests if spec.budget else None)


def max_error_percent(spec: Spec) -> float:
    """Return the percentage of requests that may fail: `--max-error-percent`, or else the budget, or else 1."""
    default = (spec.budget or {}).get("error_percent", DEFAULT_ERROR_PERCENT)
    return default if spec.max_error_percent is None else spec.max_error_percent


def describe_excess_errors(rounds: Sequence[Round], spec: Spec) -> str | None:
    """Return a description of the failed requests if there are more than the limit allows, and otherwise None."""
    total, limit = pooled_tally(rounds), max_error_percent(spec)
    if not total or 100 * total.failed <= limit * total.sent:
        return None
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(total.errors).most_common())
    details = (request.detail for round_ in rounds for request in round_.requests or () if request.error)
    detail = next(details, None)
    first = f". The first: {detail}" if detail else ""
    return f"{total.failed} of {total.sent} requests failed ({kinds}), and the limit is {limit:g}%{first}"
