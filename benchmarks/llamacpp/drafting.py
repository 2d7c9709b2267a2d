"""Keeps speculative decoding honest. A server may draft from its earlier replies, and so copy one that repeats."""

import re

from veribench.core.common.notices import WarningKind

RUN_WORDS = 8  # Replies are compared by their runs of this many words, since shorter ones recur by chance.
MAX_REPEATED_SHARE = 0.5
NOTHING_DRAFTED = WarningKind.SPECULATIVE.message("it is on, but the server drafted no token while it was timed")


class ReplyHistory:
    """Remembers the replies that one server has written."""

    def __init__(self) -> None:
        self._runs: set[tuple[str, ...]] = set()

    def add(self, reply: str) -> bool:
        """Remember the reply, and return whether most of it repeats earlier ones."""
        words = reply.split()
        runs = [tuple(words[start : start + RUN_WORDS]) for start in range(len(words) - RUN_WORDS + 1)]
        repeated = sum(run in self._runs for run in runs)
        self._runs.update(runs)
        return repeated > MAX_REPEATED_SHARE * len(runs)


def is_drafting(log: str) -> bool:
    """Return whether llama-server's log shows that speculative decoding is on."""
    return bool(re.search(r"speculative decoding context initialized|loading draft model", log))


def may_copy_replies(log: str) -> bool:
    """Return whether the server may draft from its earlier replies. A draft model has no memory of them."""
    methods = re.findall(r"adding speculative implementation '([\w-]+)'", log)
    return is_drafting(log) and not (methods and all(method.startswith("draft") for method in methods))


def drafts_in_log(log: str) -> tuple[int, int]:
    """Return how many drafted tokens were accepted in this part of llama-server's log, and how many were drafted."""
    counts = re.findall(r"\( *(\d+) accepted / *(\d+) generated\)", log)
    return sum(int(accepted) for accepted, _ in counts), sum(int(drafted) for _, drafted in counts)


def acceptance_metrics(accepted: int, drafted: int, warnings: list[str]) -> dict[str, float] | None:
    """Return the acceptance rate as a round's metrics. If nothing was drafted, add a warning and return None."""
    if not drafted:
        warnings.append(NOTHING_DRAFTED)
        return None
    return {"draft_acceptance_percent": 100 * accepted / drafted}
