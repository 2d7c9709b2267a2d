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
from veribench.benchmarks.quality.passes import Tell
from veribench.core.common.errors import Failure
from veribench.core.schema.quality import DataSet

PROGRAM = "llama-perplexity"
SO_FAR = re.compile(r"\[(\d+)\]([^,\s]+),")  # the perplexity of all the windows up to this one


def beside(server: str) -> str | None:
    """Only the server's own build computes as the server does."""
    return shutil.which(PROGRAM, path=str(Path(server).parent)) or shutil.which(
        PROGRAM, path=str(Path(server).resolve().parent)
    )


def window_losses(command: list[str], data: DataSet, tell: Tell) -> Iterator[float]:
    with tempfile.TemporaryDirectory() as folder:
        # It takes one line break off the end.
        (text := Path(folder) / "text.txt").write_bytes(perplexity.joined(data).encode(errors="replace") + b"\n")
        command = [
            *command,
            "--file",
            str(text),
            "--ctx-size",
            str(perplexity.WINDOW),
            "--batch-size",
            "512",
            "--no-escape",
        ]
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment()
        ) as process:
            said = _follow(process, tell)
    print(said)
    totals = [int(count) * math.log(float(value)) for count, value in SO_FAR.findall(said)]
    if "you need at least" in said:
        raise perplexity.too_short(data)
    if process.returncode or len(totals) != _windows(said):
        raise Failure(f"{PROGRAM} ended with code {process.returncode} after {len(totals)} windows; see the log")
    return (total - before for before, total in zip([0, *totals], totals, strict=False))


def _follow(process: "subprocess.Popen[bytes]", tell: Tell) -> str:
    assert process.stdout
    said = ""
    while chunk := os.read(process.stdout.fileno(), 65536):
        said += chunk.decode(errors="replace")
        if total := _windows(said):
            done = SO_FAR.findall(said[-200:])
            tell(int(done[-1][0]) if done else 0, total)
    return said


def _windows(said: str) -> int | None:
    found = re.search(r"calculating perplexity over (\d+) chunks", said)
    return int(found[1]) if found else None
