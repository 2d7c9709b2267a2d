"""Scores a language model by llama.cpp's method, so that every runtime gives the same figures.

The samples are joined into one text, which is cut into windows of tokens. The second half of each window is scored.
"""

import math
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from veribench.benchmarks.quality.score_files import NO_LABEL
from veribench.benchmarks.samples.loading import load_samples
from veribench.core.common.errors import SkipModel
from veribench.core.common.files import check_disk_space, digest
from veribench.core.common.notices import WarningKind, kinds_of
from veribench.core.schema import Check
from veribench.core.schema.quality import DataSet
from veribench.core.schema.scores import Scores, write_row

import numpy as np

MIN_WINDOW_TOKENS = 128
MAX_WINDOW_TOKENS = 8192  # All the logits of half a window are in memory at once.
MIN_WINDOWS = 2
MAX_LOGITS_BYTES = 2 * 10**9  # of the reference, on disk, at two bytes each
OTHER_TOKENS_WARNING = WarningKind.NOT_COMPARED.message(
    "it has other tokens than the reference, so there is no KL divergence"
)


class TextTooShort(Exception):
    """The user's text has fewer than MIN_WINDOWS windows."""


def window_tokens(prompt_tokens: int) -> int:
    """Return the length of the windows in which a cell with such a prompt is scored."""
    return min(max(MIN_WINDOW_TOKENS, prompt_tokens), MAX_WINDOW_TOKENS)


def windows_with_logits(window: int, vocabulary_size: int) -> int:
    """Return how many windows of the reference's logits fit in MAX_LOGITS_BYTES. It is at least one."""
    return max(1, MAX_LOGITS_BYTES // (math.ceil(window / 2) * (2 * vocabulary_size + 32)))


def joined_text(data: DataSet) -> str:
    """Return the data's samples as one text, with a line for each. They keep the data's order, to form a context."""
    samples = load_samples(data)
    return "\n".join(samples.rows[number].text or "" for number in samples.numbers_in_data_order)


def too_short_scores(data: DataSet, window: int) -> Scores:
    """Return why a cell with a long prompt is not scored. Raise SkipModel if the text is too short for any cell."""
    reason = f"a perplexity needs {MIN_WINDOWS * window:,} tokens, and the samples of {data.name} have fewer"
    if window == MIN_WINDOW_TOKENS:
        raise SkipModel(reason)
    return Scores(why_unscored=f"at this length of prompt, {reason}")


def reference_logits(reference: dict[str, Any], window: int, save: Callable[[Path], object]) -> Path:
    """Return the file of the reference's logits, and call `save` to write it unless an earlier cell has.

    `reference` is what `score_quality` is given. Only one such file exists at a time, and the parent deletes the last.
    """
    folder = Path(reference["logits_folder"])
    file = folder / digest(reference["spec"], window)
    if not file.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        save(folder / "partial")
        check_disk_space([folder])  # llama-perplexity does not notice a full disk.
        (folder / "partial").rename(file)
    return file


def divergence_metrics(kl_divergence: float, agreement_percent: float) -> dict[str, float]:
    """Return the metrics of a comparison with the reference's logits, or none if the model's were not finite."""
    if not math.isfinite(kl_divergence):
        return {}
    return {"kl_divergence": max(0, kl_divergence), "agreement_percent": agreement_percent}


def add_divergence(scores: Scores, metrics: dict[str, float] | None) -> None:
    """Add `divergence_metrics` to the scores. None stands for a reference that has other tokens."""
    if metrics is None:
        scores.warnings |= kinds_of([OTHER_TOKENS_WARNING])
    else:
        scores.metrics |= metrics


def _distinct_share(data: DataSet) -> float:
    """Return the share of the text that is left when repeated samples are counted once."""
    lines = [row.text or "" for row in load_samples(data).rows]
    return sum(map(len, set(lines))) / sum(map(len, lines))


def scores_from_losses(losses: Iterable[float], window: int, data: DataSet, file: Path) -> Scores:
    """Write each window's mean negative log-likelihood to `file`, and return the scores that describe it."""
    values = np.fromiter(losses, float)
    with file.open("wb") as opened:
        write_row(opened, [NO_LABEL, values])
    not_finite = int((~np.isfinite(values)).sum())
    failed = Check(
        name="finite_on_the_data", passed=False, detail=f"{not_finite} windows have no likelihood", level="finite"
    )
    return Scores(
        kind="language",
        window_tokens=window,
        distinct_share=_distinct_share(data),
        checks=[failed] if not_finite else [],
    )
