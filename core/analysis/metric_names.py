"""What the name of a user's metric tells, where it leaves no doubt."""

import re

from veribench.core.schema import Direction

UNITS = {"_ms": "ms", "_s": "s", "_gb": "GB", "_percent": "%", "_w": "W"}
# At the end of a name, these change nothing about which way is better.
SUMMARIES = r"(_(percent|pct|mean|avg|median|max|min|p\d+|top_?\d+))*"
# These turn a name round, or may.
DOUBTFUL = re.compile(
    r"(^|_)(neg|negative|inv|inverse|no|non|minus|saved|savings?|gains?|speedup|improvement|reduction|recovered|"
    r"left|remaining|free|available|spare|headroom|slack|margin|budget|limit|until|between|before|within|"
    r"drop|dropped|pruned|removed|lost|failed|missed|skipped|wasted|delta|diff|change)(_|$)"
)
# After these the last word is not what is measured, unless it is a unit: `steps_to_accuracy`, `time_to_token_ms`.
LINKS = re.compile(r"(^|_)(to|in|per|of|for|from|over|vs|at|by)(_|$)")
WORK = "samples|tokens|images|frames|requests|queries|items|rows|steps|batches|sentences|words|gb|mb|bytes"
TIMES = "time|latency|duration|elapsed|load|compile|warmup|startup"
QUANTITIES: dict[Direction, str] = {
    "higher": rf"accuracy|throughput|gflops|cosine|cosine_similarity|({WORK})_per_(s|sec|second)",
    "lower": r"loss|error|error_rate|perplexity|(memory|size|disk)_gb|power_w|parameters"
    r"|(joules|seconds|ms)_per_[a-z]+",
}
A_TIME = rf"(?<!per_)ms|({TIMES})_s"


def direction_in(name: str) -> Direction | None:
    """By its last word: `accuracy_loss` is a loss, and `cosine_distance` is no cosine."""
    name = name.lower()
    if DOUBTFUL.search(name):
        return None
    if _before(A_TIME, name) is not None:
        return "lower"
    for way, endings in QUANTITIES.items():
        if (start := _before(endings, name)) is not None and not LINKS.search(start):
            return way
    return None


def _before(endings: str, name: str) -> str | None:
    """What stands before the ending, in a name that has one of them."""
    found = re.search(rf"(^|_)({endings}){SUMMARIES}$", name)
    return name[: found.start()] if found else None


def unit_in(name: str) -> str:
    return next((unit for ending, unit in UNITS.items() if name.endswith(ending) and "_per_" not in name), "")
