"""Runs llama-perplexity, since llama-server gives no likelihoods for a prompt."""

import math
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from veribench.benchmarks.llamacpp.server import environment
from veribench.benchmarks.quality import perplexity
from veribench.benchmarks.quality.score_files import ProgressCallback
from veribench.core.common.errors import Failure
from veribench.core.schema.quality import DataSet

PROGRAM = "llama-perplexity"
RUNNING_PERPLEXITY = re.compile(r"\[(\d+)\]([^,\s]+),")  # The perplexity of all the windows up to this one.


def find_perplexity_program(server: str) -> str | None:
    """Return the llama-perplexity in the server's folder, or None. Only the same build computes as the server does."""
    return shutil.which(PROGRAM, path=str(Path(server).parent)) or shutil.which(
        PROGRAM, path=str(Path(server).resolve().parent)
    )


def window_losses(command: list[str], data: DataSet, report_progress: ProgressCallback) -> Iterator[float]:
    """Run llama-perplexity on the data, and return each window's mean negative log-likelihood."""
    with tempfile.TemporaryDirectory() as folder:
        # llama-perplexity removes one line break from the end.
        text = Path(folder) / "text.txt"
        text.write_bytes(perplexity.joined_text(data).encode(errors="replace") + b"\n")
        command = [
            *command,
            "--file",
            str(text),
            "--ctx-size",
            str(perplexity.WINDOW_TOKENS),
            "--batch-size",
            "512",
            "--no-escape",
        ]
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment()
        ) as process:
            output = _read_with_progress(process, report_progress)
    print(output)
    totals = [int(count) * math.log(float(value)) for count, value in RUNNING_PERPLEXITY.findall(output)]
    if "you need at least" in output:
        raise perplexity.too_short_error(data)
    if process.returncode or len(totals) != _window_count(output):
        raise Failure(f"{PROGRAM} ended with code {process.returncode} after {len(totals)} windows; see the log")
    return (total - before for before, total in zip([0, *totals], totals, strict=False))


def _read_with_progress(process: "subprocess.Popen[bytes]", report_progress: ProgressCallback) -> str:
    assert process.stdout
    output = ""
    while chunk := os.read(process.stdout.fileno(), 65536):
        output += chunk.decode(errors="replace")
        if total := _window_count(output):
            done = RUNNING_PERPLEXITY.findall(output[-200:])
            report_progress(int(done[-1][0]) if done else 0, total)
    return output


def _window_count(output: str) -> int | None:
    match = re.search(r"calculating perplexity over (\d+) chunks", output)
    return int(match[1]) if match else None
