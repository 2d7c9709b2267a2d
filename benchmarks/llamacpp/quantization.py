"""Makes a quantized copy of a GGUF model with llama-quantize, and keeps it in the cache."""

import re
import subprocess
from pathlib import Path
from typing import Any

from veribench.benchmarks.llamacpp.server import environment, find_program
from veribench.core.common.cache import cached_folder, file_digest
from veribench.core.common.errors import Failure, Skip

PROGRAM = "llama-quantize"
FLOAT_TYPES = {"fp32", "fp16", "bf16"}
FILE_NAME = "model.gguf"


def quantized_file(source: Path, description: dict[str, Any], precision: str, server: str) -> Path:
    """Return the source quantized to that type. `description` is what `describe_gguf` says of the source.

    Raise Skip if the source is already quantized, since the errors of both roundings would add up.
    """
    if quantized := [kind for kind in description["ran"].get("precision_shares", ()) if kind not in FLOAT_TYPES]:
        raise Skip(
            f"{source.name} is already quantized, to {quantized[0]}, and quantizing it again would lose more quality. "
            "Give the F16 or BF16 file, or leave out --precision"
        )
    if not (program := find_program(PROGRAM, server)):
        raise Skip(f"making {precision} needs {PROGRAM}, which is not beside llama-server")

    def quantize(folder: Path) -> None:
        done = subprocess.run(
            [program, source, folder / FILE_NAME, precision.upper()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment(),
            errors="replace",
        )
        if done.returncode:
            print(done.stdout)
            cause = re.search(r"(?:failed to quantize|invalid ftype).*", done.stdout)
            raise Failure(f"{PROGRAM} ended with code {done.returncode}: {cause[0] if cause else 'see the log'}")

    key = [description["weights_digest"], precision, file_digest(Path(program))]
    return cached_folder("gguf", key, quantize) / FILE_NAME


def exported_name(source: Path, precision: str) -> str:
    """Return the usual name for the quantized copy: `model-Q4_K_M.gguf` for `model-F16.gguf`."""
    stem = re.sub(r"(?i)([-_.]?b?fp?(16|32))?(-\d{5}-of-\d{5})?$", "", source.stem, count=1)
    return f"{stem or 'model'}-{precision.upper()}.gguf"
