"""The warnings that say why a load's figures may mislead."""

from collections.abc import Iterator, Sequence
from statistics import fmean, median

from veribench.core.analysis.metrics.load import times_per_output_token_ms
from veribench.core.analysis.metrics.statistics import percentile
from veribench.core.common.notices import Notice, WarningKind
from veribench.core.schema.serving import Request

HARMLESS_LAG_MS = 3  # Timers are no more precise than this.
NOTICEABLE_LAG_SHARE = 0.05
SHORT_REPLY_SHARE = 0.95
FALLING_BEHIND_SHARE = 0.85
SLACK_TOKENS = 16


def client_lag_warnings(lags_ms: Sequence[float], steady: Sequence[Request]) -> Iterator[Notice]:
    """Yield a warning if the client ran so late that it inflated the time to the first token."""
    if not lags_ms or not steady:
        return
    for percent in (50, 95):
        lag, ttft = (percentile(sorted(times_ms), percent) for times_ms in (lags_ms, [r.ttft_ms or 0 for r in steady]))
        if lag > max(HARMLESS_LAG_MS, NOTICEABLE_LAG_SHARE * ttft):
            detail = (
                f"this client ran {lag:.0f} ms late at p{percent}, which is part of the {ttft:.0f} ms to a first token"
            )
            yield WarningKind.CLIENT_LAG.message(f"{detail}. Give it a core or a machine of its own")
            return


def reply_warnings(steady: Sequence[Request], max_tokens: int, reusable_tokens: float) -> Iterator[Notice]:
    """Yield warnings for replies that stopped early, were not streamed, or came from the server's prompt cache."""
    if not steady:
        return
    if (tokens := fmean(request.output_tokens or 0 for request in steady)) < SHORT_REPLY_SHARE * max_tokens:
        yield WarningKind.STOPPED_EARLY.message(
            f"{tokens:.0f} of {max_tokens} tokens on average; figures use the real count"
        )
    if not times_per_output_token_ms(steady):
        untimed = sum(request.tpot_ms is None for request in steady)
        detail = f"{untimed} of {len(steady)} replies did not stream token by token, so there is no TPOT"
        yield WarningKind.NOT_STREAMED.message(
            f"{detail}. Does a proxy buffer them, or does the server hide some tokens?"
        )
    if (cached := fmean(request.cached_tokens or 0 for request in steady)) > reusable_tokens + SLACK_TOKENS:
        yield WarningKind.PROMPTS_REUSED.message(
            f"the server had {cached:.0f} tokens of each prompt in its cache already"
        )


def queue_warnings(steady: Sequence[Request], rate: float, done_per_sec: float) -> Iterator[Notice]:
    """Yield a warning if the server finished requests more slowly than they arrived, so that its queue grew."""
    third = len(steady) // 3
    if third and done_per_sec < FALLING_BEHIND_SHARE * rate:
        early, late = (median(request.latency_ms for request in part) for part in (steady[:third], steady[-third:]))
        if late > 1.2 * early:
            detail = f"it finished {done_per_sec:.3g} of {rate:g} requests a second"
            yield WarningKind.FALLING_BEHIND.message(f"{detail}, so its latencies grow for as long as the round lasts")
