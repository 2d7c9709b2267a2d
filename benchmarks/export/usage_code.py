"""An exported model's loading code, and running that code as its reader will: in a fresh process, inside the folder."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from veribench.benchmarks.base.state import Arrays
from veribench.core.common.errors import Failure
from veribench.core.schema import Spec

# This follows the model card's lines in the fresh process. Its names start with _ to stay clear of theirs.
RUN_USAGE_CHECKS = """
import copy as _copy, pickle as _pickle
with open({file!r}, "rb") as _file:
    _trials, _results = _pickle.load(_file), []
for _variables, _steps, _result in _trials:
    globals().update(_variables)
    exec("\\n".join(_steps))
    _results.append(_copy.deepcopy(eval(_result)))
with open({file!r}, "wb") as _file:
    _pickle.dump(_results, _file)
"""


@dataclass(frozen=True)
class ExportedModel:
    """A model whose files a runtime has just written, with the code that loads and runs it."""

    lines: list[str]  # they define `run(inputs)`, from a dict of arrays to a list of arrays
    dynamic_axes: dict[str, list[int]]  # the dynamic axes of each input
    convert_inputs: Callable[[Arrays], Any] = dict  # from the task's inputs to what `run` takes
    batch_was_made_dynamic: bool = False  # the original model takes only one batch size
    notes: list[str] = field(default_factory=list)  # for the model card


ExportWriter = Callable[[Path], ExportedModel]  # writes a model's files into that folder


class WriterNotApplicable(Exception):
    """Raised by a writer that does not apply to the model, so that the next writer is tried."""


class UsageCheck(NamedTuple):
    """A call to make after a model card's lines: set these variables, run these steps, and return that expression."""

    variables: dict[str, Any]
    steps: list[str]
    result: str


def with_source_line(lines: Sequence[str], spec: Spec, for_model_card: bool) -> list[str]:
    """Return the lines with the placeholder line "SOURCE" replaced by one that sets SOURCE to the model's location.

    A model card holds no local path, so with `for_model_card` it gets only the file's name.
    """
    location = spec.source.rpartition(":")[0] if ".py:" in spec.source else spec.source
    source_line = f"SOURCE = {location!r}"
    if for_model_card and os.path.isabs(location):
        source_line = f"SOURCE = {Path(location).name!r}  # where you keep your model"
    return [source_line if line == "SOURCE" else line for line in lines]


def run_in_fresh_process(lines: Sequence[str], folder: Path, usage_checks: Sequence[UsageCheck] = ()) -> list[Any]:
    """Run the lines and then each check in a new process, and return the checks' results. Raise Failure on an error."""
    with tempfile.TemporaryDirectory() as scratch:
        file, script = Path(scratch, "cases"), Path(scratch, "card.py")
        file.write_bytes(pickle.dumps(list(map(tuple, usage_checks))))
        script.write_text("\n".join([*lines, RUN_USAGE_CHECKS.format(file=str(file))]), encoding="utf-8")
        process = subprocess.run(
            [sys.executable, "-B", script], cwd=folder, capture_output=True, errors="replace", text=True
        )
        if process.returncode:
            print(process.stderr)
            message = re.split(r'(?m)^  File ".*\n(?:    .*\n)*', process.stderr)[-1]  # what follows the traceback
            raise Failure(f"the model card's code does not run: {' '.join(message.split())[:400].rstrip('.')}")
        return list(pickle.loads(file.read_bytes()))
