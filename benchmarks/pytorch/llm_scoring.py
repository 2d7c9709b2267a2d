"""Scores a transformers language model on windows of the user's text: its perplexity, and its KL divergence."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from veribench.benchmarks.quality import perplexity
from veribench.benchmarks.quality.score_files import ProgressCallback, range_with_progress
from veribench.core.schema.scores import read_rows, write_row

import numpy as np
import torch

POSITIONS_AT_ONCE = 256  # Only so many rows of logits are widened to fp32 together.


def logits_for(model: Any, tokens: torch.Tensor, first: int, call: Callable[..., Any] | None = None) -> torch.Tensor:
    """Return the logits that predict the tokens from position `first` on. `call` may be the model, compiled."""
    count = len(tokens) - first + 1
    options = {"logits_to_keep": count} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    logits: torch.Tensor = (call or model)(tokens[None], use_cache=False, **options).logits
    return logits[0, -count:-1]


def mean_loss(logits: torch.Tensor, tokens: torch.Tensor) -> float:
    """Return the mean negative log-likelihood of the tokens, given a row of logits for each."""
    parts = zip(logits.split(POSITIONS_AT_ONCE), tokens.split(POSITIONS_AT_ONCE), strict=True)
    losses = (torch.nn.functional.cross_entropy(rows.float(), wanted, reduction="sum").item() for rows, wanted in parts)
    return sum(losses) / len(tokens)


def split_into_windows(tokenizer: Any, text: str, size: int) -> torch.Tensor:
    """Return the text's tokens with a row for each window. Raise TextTooShort if there are too few."""
    tokens = torch.tensor(tokenizer(text, split_special_tokens=True, verbose=False)["input_ids"])
    if (count := len(tokens) // size) < perplexity.MIN_WINDOWS:
        raise perplexity.TextTooShort
    windows = tokens[: count * size].reshape(count, size)
    if tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id:
        windows[:, 0] = tokenizer.bos_token_id
    return windows


@dataclass
class WindowScorer:
    """Runs one model over the windows, of which the first half is only context."""

    model: Any
    windows: torch.Tensor
    progress: ProgressCallback
    call: Callable[..., Any] | None = None  # the model, compiled

    def save_logits(self, file: Path) -> None:
        """Write the top tokens and the log-probabilities of as many of the first windows as fit the limit on disk."""
        vocabulary_size = self.model.config.get_text_config().vocab_size
        count = min(len(self.windows), perplexity.windows_with_logits(self.windows.shape[1], vocabulary_size))
        with file.open("wb") as opened:
            for logits, _ in self._predictions(count):
                for rows in logits.split(POSITIONS_AT_ONCE):
                    log_probabilities = rows.float().log_softmax(-1).clamp(min=torch.finfo(torch.half).min).half()
                    write_row(opened, [rows.argmax(-1).cpu().numpy(), log_probabilities.cpu().numpy()])

    def score(self, reference_logits: Path | None) -> tuple[list[float], dict[str, float]]:
        """Return each window's mean negative log-likelihood, and the divergence from any saved logits."""
        saved = read_rows(reference_logits) if reference_logits else iter(())
        losses, divergence, agreements, positions = [], 0.0, 0, 0
        for logits, tokens in self._predictions(len(self.windows)):
            losses.append(mean_loss(logits, tokens))
            for rows, (top_tokens, log_probabilities) in zip(logits.split(POSITIONS_AT_ONCE), saved, strict=False):
                divergence += _summed_divergence(log_probabilities, rows)
                agreements += int((rows.argmax(-1).cpu().numpy() == top_tokens).sum())
                positions += len(rows)
        metrics = (
            perplexity.divergence_metrics(divergence / positions, 100 * agreements / positions) if positions else {}
        )
        return losses, metrics

    def _predictions(self, count: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield the logits for the scored tokens of each of the first windows, with those tokens."""
        first = self.windows.shape[1] // 2 + 1
        for number in range_with_progress(count, self.progress):
            window = self.windows[number].to(self.model.device)
            yield logits_for(self.model, window, first, self.call), window[first:]


def _summed_divergence(reference: np.ndarray, logits: torch.Tensor) -> float:
    """Return the sum over the rows of KL(reference || model). Normalizing again cancels the reference's rounding."""
    expected = torch.from_numpy(reference).to(logits.device).float().log_softmax(-1)
    actual = logits.float().log_softmax(-1).clamp(min=torch.finfo(torch.half).min)
    return float((expected.exp() * (expected - actual)).sum())
