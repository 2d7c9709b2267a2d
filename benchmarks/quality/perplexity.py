"""Perplexity by llama.cpp's method, so that every runtime's is the same figure.

The samples are joined into one text, which is cut into windows. The second half of each is scored.
"""

from collections.abc import Iterable
from pathlib import Path

from veribench.benchmarks.quality.passes import NO_ANSWER
from veribench.benchmarks.samples.drawn import samples_of
from veribench.core.common.errors import Unavailable
from veribench.core.schema import Check
from veribench.core.schema.quality import DataSet
from veribench.core.schema.scores import Scores, write_row

import numpy as np

WINDOW = 128
FEWEST_WINDOWS = 2


def joined(data: DataSet) -> str:
    return "\n".join(row.text or "" for row in samples_of(data).rows)


def too_short(data: DataSet) -> Unavailable:
    return Unavailable(
        f"a perplexity needs {FEWEST_WINDOWS * WINDOW} tokens, and the samples of {data.name} have fewer"
    )


def _distinct_share(data: DataSet) -> float:
    lines = [row.text or "" for row in samples_of(data).rows]
    return sum(map(len, set(lines))) / sum(map(len, lines))


def scores_of(losses: Iterable[float], data: DataSet, file: Path) -> Scores:
    """`losses`: each window's mean negative log-likelihood."""
    values = np.fromiter(losses, float)
    with file.open("wb") as opened:
        write_row(opened, [NO_ANSWER, values])
    gaps = int((~np.isfinite(values)).sum())
    failed = Check(name="finite_on_the_data", passed=False, detail=f"{gaps} windows have no likelihood", level="finite")
    return Scores(kind="language", distinct_share=_distinct_share(data), checks=[failed] if gaps else [])
