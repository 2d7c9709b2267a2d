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
    r"dropped|lost|failed|missed|skipped|wasted|delta|diff|change)(_|$)"
)
WORK = "samples|tokens|images|frames|requests|queries|items|rows|steps|batches|sentences|words|gb|mb|bytes"
TIMES = "time|latency|duration|elapsed|load|compile|warmup|startup"
ENDINGS: dict[Direction, str] = {
    "higher": rf"accuracy|throughput|gflops|cosine|cosine_similarity|({WORK})_per_(s|sec|second)",
    "lower": rf"loss|error|error_rate|perplexity|(?<!per_)ms|({TIMES})_s|(memory|size|disk)_gb|power_w|parameters"
    r"|(joules|seconds|ms)_per_[a-z]+",
}


def direction_in(name: str) -> Direction | None:
    """By its last word: `accuracy_loss` is a loss, and `cosine_distance` is no cosine."""
    name = name.lower()
    if DOUBTFUL.search(name):
        return None
    return next((way for way, endings in ENDINGS.items() if re.search(rf"(^|_)({endings}){SUMMARIES}$", name)), None)


def unit_in(name: str) -> str:
    return next((unit for ending, unit in UNITS.items() if name.endswith(ending) and "_per_" not in name), "")
