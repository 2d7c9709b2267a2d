"""Perplexity by llama.cpp's method, so that every runtime gives the same figure.

The samples are joined into one text, which is cut into windows of tokens. The second half of each window is scored.
"""

from collections.abc import Iterable
from pathlib import Path

from veribench.benchmarks.quality.score_files import NO_LABEL
from veribench.benchmarks.samples.loading import load_samples
from veribench.core.common.errors import SkipModel
from veribench.core.schema import Check
from veribench.core.schema.quality import DataSet
from veribench.core.schema.scores import Scores, write_row

import numpy as np

WINDOW_TOKENS = 128
MIN_WINDOWS = 2


def joined_text(data: DataSet) -> str:
    """Return the data's samples as one text, with a line for each."""
    return "\n".join(row.text or "" for row in load_samples(data).rows)


def too_short_error(data: DataSet) -> SkipModel:
    """Return the error for data that has too few tokens for a perplexity."""
    return SkipModel(
        f"a perplexity needs {MIN_WINDOWS * WINDOW_TOKENS} tokens, and the samples of {data.name} have fewer"
    )


def _distinct_share(data: DataSet) -> float:
    """Return the share of the text that is left when repeated samples are counted once."""
    lines = [row.text or "" for row in load_samples(data).rows]
    return sum(map(len, set(lines))) / sum(map(len, lines))


def scores_from_losses(losses: Iterable[float], data: DataSet, file: Path) -> Scores:
    """Write each window's mean negative log-likelihood to `file`, and return the scores that describe it."""
    values = np.fromiter(losses, float)
    with file.open("wb") as opened:
        write_row(opened, [NO_LABEL, values])
    not_finite = int((~np.isfinite(values)).sum())
    failed = Check(
        name="finite_on_the_data", passed=False, detail=f"{not_finite} windows have no likelihood", level="finite"
    )
    return Scores(kind="language", distinct_share=_distinct_share(data), checks=[failed] if not_finite else [])
