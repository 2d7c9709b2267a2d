"""Runs llama-perplexity for perplexity and KL divergence, since llama-server gives no likelihoods for a prompt."""

import math
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from veribench.benchmarks.llamacpp.arguments import FLAG, as_arguments
from veribench.benchmarks.llamacpp.server import environment
from veribench.benchmarks.quality import perplexity
from veribench.benchmarks.quality.score_files import ProgressCallback
from veribench.core.common.errors import Failure

PROGRAM = "llama-perplexity"
MIN_BATCH_TOKENS = 512  # Short windows are computed side by side, up to this many tokens.
RUNNING_PERPLEXITY = re.compile(r"\[(\d+)\]([^,\s]+),")  # The perplexity of all the windows up to this one.
FINISHED_WINDOW = re.compile(r"\[(\d+)\][^,\s]+,|^ *(\d+) +\S+ ±", re.MULTILINE)


@cache
def known_flags(program: str) -> frozenset[str]:
    """Return the flags that this llama-perplexity takes."""
    usage = subprocess.run([program, "--help"], capture_output=True, errors="replace", env=environment()).stdout
    declarations = re.findall(rf"^(?:{FLAG.pattern},? *)+", usage, re.MULTILINE)
    return frozenset(FLAG.findall(" ".join(declarations)))


@dataclass(frozen=True)
class PerplexityRun:
    """Runs llama-perplexity on one model with one cell's settings."""

    command: list[str]  # the program, with the model and its settings
    text: str
    window_tokens: int
    micro_batch: int | None
    report_progress: ProgressCallback

    def window_losses(self) -> Iterator[float]:
        """Return each window's mean negative log-likelihood. Raise TextTooShort unless there are enough windows."""
        output = self._run()
        totals = [int(count) * math.log(float(value)) for count, value in RUNNING_PERPLEXITY.findall(output)]
        if len(totals) != _window_count(output):
            raise Failure(f"{PROGRAM} ended after {len(totals)} windows; see the log")
        return (total - before for before, total in zip([0, *totals], totals, strict=False))

    def save_logits(self, file: Path, max_windows: int) -> None:
        """Write the tokens and the log-probabilities of the first windows to the file."""
        self._run("--chunks", str(max_windows), "--kl-divergence-base", str(file))

    def divergence_from(self, logits: Path) -> dict[str, float]:
        """Return the KL divergence from the saved logits, and the share of positions with the same top token."""
        output = self._run("--kl-divergence-base", str(logits), "--kl-divergence")
        divergence, agreement = (re.search(rf"{name}: +(\S+) ±", output) for name in ("Mean +KLD", "Same top p"))
        if not (divergence and agreement):
            raise Failure(f"{PROGRAM} gave no KL divergence; see the log")
        return perplexity.divergence_metrics(float(divergence[1]), float(agreement[1]))

    def _run(self, *arguments: str) -> str:
        """Run the program with these further arguments, and return all that it printed."""
        with tempfile.TemporaryDirectory() as folder:
            text = Path(folder) / "text.txt"
            text.write_bytes(self.text.encode(errors="replace") + b"\n")  # It removes one line break from the end.
            sizes = {"--ctx-size": self.window_tokens, "--batch-size": max(MIN_BATCH_TOKENS, self.micro_batch or 0)}
            command = [*self.command, *as_arguments(sizes), "--file", str(text), "--no-escape", *arguments]
            with subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment()
            ) as process:
                output = _read_with_progress(process, self.report_progress)
        print(output)
        if "you need at least" in output:
            raise perplexity.TextTooShort
        if process.returncode:
            raise Failure(f"{PROGRAM} ended with code {process.returncode}; see the log")
        return output


def _read_with_progress(process: "subprocess.Popen[bytes]", report_progress: ProgressCallback) -> str:
    assert process.stdout
    output, total, reported = b"", None, -1
    while chunk := os.read(process.stdout.fileno(), 65536):
        output += chunk
        if total := total or _window_count(output.decode(errors="replace")):
            finished = FINISHED_WINDOW.findall(output[-400:].decode(errors="replace"))
            if (done := int("".join(finished[-1])) if finished else 0) > reported:
                report_progress(reported := done, total)
    return output.decode(errors="replace")


def _window_count(output: str) -> int | None:
    match = re.search(r"(?:calculating perplexity|computing) over (\d+) chunks", output)
    return int(match[1]) if match else None
