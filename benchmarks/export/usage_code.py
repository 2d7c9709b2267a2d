"""The lines of a card, and running them as its reader will: in a fresh process, inside the folder."""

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

# MERGED: One way of shipping a model, once its files are written.


@dataclass(frozen=True)
class Way:
    lines: list[str]  # they define `run(inputs)`, from a dict of arrays to a list of arrays
    open_axes: dict[str, list[int]]  # of each input
    fed: Callable[[Arrays], Any] = dict  # what `run` takes
    was_fixed: bool = False  # the original has the one batch size
    notes: list[str] = field(default_factory=list)


class NotThisWay(Exception):
    """This way of shipping does not apply to the model, so the next is to be tried."""


Write = Callable[[Path], Way]


CALLING = """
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


class Trial(NamedTuple):
    """Something to try after a card's lines: set these variables, run these steps, and return that expression."""

    variables: dict[str, Any]
    steps: list[str]
    result: str


def source_line(spec: Spec, for_the_card: bool) -> str:
    """Sets SOURCE. A card holds no local path, so it has only the name."""
    place = spec.source.rpartition(":")[0] if ".py:" in spec.source else spec.source
    if for_the_card and os.path.isabs(place):
        return f"SOURCE = {Path(place).name!r}  # where you keep your model"
    return f"SOURCE = {place!r}"


def whole(lines: Sequence[str], spec: Spec, for_the_card: bool) -> list[str]:
    return [source_line(spec, for_the_card) if line == "SOURCE" else line for line in lines]


def run_afresh(lines: Sequence[str], folder: Path, trials: Sequence[Trial] = ()) -> list[Any]:
    """Run the lines in a new process, and then each trial. Return the trials' results."""
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch) / "cases").write_bytes(pickle.dumps(list(map(tuple, trials))))
        code = "\n".join([*lines, CALLING.format(file=str(file))])
        (script := Path(scratch) / "card.py").write_text(code, encoding="utf-8")
        ended = subprocess.run(
            [sys.executable, "-B", script], cwd=folder, capture_output=True, errors="replace", text=True
        )
        if ended.returncode:
            print(ended.stderr)
            after_the_traceback = re.split(r'(?m)^  File ".*\n(?:    .*\n)*', ended.stderr)[-1]
            raise Failure(f"its lines do not run: {' '.join(after_the_traceback.split())[:400].rstrip('.')}")
        return list(pickle.loads(file.read_bytes()))
