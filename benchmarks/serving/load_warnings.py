"""What a reader of a round's figures must be told."""

from collections.abc import Iterator, Sequence
from statistics import fmean, median

from veribench.core.analysis.metrics.load import token_times_ms
from veribench.core.analysis.metrics.statistics import percentile
from veribench.core.common.notices import Caution, Notice
from veribench.core.schema.serving import Request

HARMLESS_LAG_MS = 3  # timers are no finer
NOTICEABLE = 0.05
SHORT_SHARE = 0.95
BEHIND_SHARE = 0.85
SLACK_TOKENS = 16


def of_the_client(lags_ms: Sequence[float], steady: Sequence[Request]) -> Iterator[Notice]:
    if not lags_ms or not steady:
        return
    for percent in (50, 95):
        lag, ttft = (percentile(sorted(each), percent) for each in (lags_ms, [r.ttft_ms or 0 for r in steady]))
        if lag > max(HARMLESS_LAG_MS, NOTICEABLE * ttft):
            detail = (
                f"this client ran {lag:.0f} ms late at p{percent}, which is part of the {ttft:.0f} ms to a first token"
            )
            yield Caution.CLIENT_LAG.saying(f"{detail}. Give it a core or a machine of its own")
            return


def of_the_replies(steady: Sequence[Request], max_tokens: int, reusable_tokens: float) -> Iterator[Notice]:
    if not steady:
        return
    if (tokens := fmean(each.output_tokens or 0 for each in steady)) < SHORT_SHARE * max_tokens:
        yield Caution.STOPPED_EARLY.saying(
            f"{tokens:.0f} of {max_tokens} tokens on average; figures use the real count"
        )
    if not token_times_ms(steady):
        untimed = sum(each.tpot_ms is None for each in steady)
        detail = f"{untimed} of {len(steady)} replies did not stream token by token, so there is no TPOT"
        yield Caution.NOT_STREAMED.saying(f"{detail}. Does a proxy buffer them, or does the server hide some tokens?")
    if (cached := fmean(each.cached_tokens or 0 for each in steady)) > reusable_tokens + SLACK_TOKENS:
        yield Caution.PROMPTS_REUSED.saying(f"the server had {cached:.0f} tokens of each prompt in its cache already")


def of_the_queue(steady: Sequence[Request], rate: float, done_per_sec: float) -> Iterator[Notice]:
    third = len(steady) // 3
    if third and done_per_sec < BEHIND_SHARE * rate:
        early, late = (median(each.latency_ms for each in part) for part in (steady[:third], steady[-third:]))
        if late > 1.2 * early:
            detail = f"it finished {done_per_sec:.3g} of {rate:g} requests a second"
            yield Caution.FALLING_BEHIND.saying(f"{detail}, so its latencies grow for as long as the round lasts")
