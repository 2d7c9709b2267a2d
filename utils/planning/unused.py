"""An option that means nothing for any cell is a mistake, never passed over in silence."""

from collections.abc import Iterable

from veribench.core.common.errors import UsageError, suggestion
from veribench.core.schema.axes import AXIS_FLAGS, DEFAULTS, LOAD_AXES
from veribench.core.schema.options import OPT_IN_KEYS
from veribench.utils.config import registry
from veribench.utils.options.request import Entry, Request
from veribench.utils.options.script_args import parse_params
from veribench.utils.planning.blocks import PLAIN_AXES, Block, Fields

# These mean something only for some cells.
OF_AN_ENTRY = (
    "variant",
    *PLAIN_AXES,
    *LOAD_AXES,
    "batch_size",
    "shape",
    "inputs",
    "batch_axis",
    "architecture",
    "kwargs",
    "data",
    "calibration",
    "columns",
)
OF_THE_REQUEST = (*OPT_IN_KEYS, "llama_server", "comfyui")
CHOOSING_MODELS = ("framework", "use_case", "mode")


def flag_of(name: str) -> str:
    if name in ("inputs", "kwargs"):  # only a config has these
        return name
    return AXIS_FLAGS.get(name) or f"--{name.replace('_', '-')}"


class OptionsInUse:
    """Told of each option that applies to a cell, as the matrix is expanded."""

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._unused_words: dict[tuple[str, ...], list[str]] = {}
        self._known_params: set[str] = set()

    def add(self, names: Iterable[str]) -> None:
        self._used.update(names)

    def add_params(self, words: list[str], known: Fields) -> None:
        """A workload that takes the parameters `known` has been offered these --script-args."""
        self._known_params |= known.keys()
        self._unused_words[tuple(words)] = parse_params(self._unused_words.get(tuple(words), words), known)[1]

    def refuse_the_rest(self, request: Request, entries: list[Entry], blocks: list[Block]) -> None:
        idle = [
            f"{flag_of(axis)} {value}"
            for axis in CHOOSING_MODELS
            for value in set(getattr(request, axis)) - {block.fixed[axis] for block in blocks}
        ]
        given = {name for name in OF_THE_REQUEST if getattr(request, name) not in (None, False)}
        given |= {name for entry in entries for name in OF_AN_ENTRY if _asks_for_something(entry, name)}
        idle += map(flag_of, sorted(given - self._used))
        _check_options_of_quality(request, blocks)
        sets = {f"runtime_options.{name}" for entry in entries for name in entry.runtime_options}
        if idle := idle + sorted(sets - self._used):
            is_a_load = idle[0] in ("--concurrency", "--rate", "--find-capacity")
            advice = " It needs --server, a GGUF file or an Ollama model." if is_a_load else ""
            raise UsageError(f"{idle[0]} applies to no cell of this matrix.{advice}")
        for words in filter(None, self._unused_words.values()):
            word, flags = words[0].partition("=")[0], sorted(f"--{name}" for name in self._known_params)
            takers = [
                name for name, workload in registry().workloads.items() if word.removeprefix("--") in workload.params
            ]
            if takers:
                raise UsageError(
                    f"{word} applies to no workload of this matrix. It is for --use-case {' or '.join(takers)}."
                )
            hint = suggestion(word, flags) or (f" They take: {', '.join(flags)}." if flags else "")
            raise UsageError(f"--script-args {word} applies to no workload of this matrix.{hint}")


def _check_options_of_quality(request: Request, blocks: list[Block]) -> None:
    has_data = [bool(block.fixed.get("data")) for block in blocks if not block.error]
    for name in ("max_samples", "max_quality_loss"):
        if getattr(request, name) is not None and not any(has_data) and not any(block.error for block in blocks):
            raise UsageError(f"{flag_of(name)} applies only with --data, and to a workload that is scored.")
    if request.parity_bound and all(has_data):
        raise UsageError("--parity-bound does not apply beside --data. There, --max-quality-loss takes its place.")


def _asks_for_something(entry: Entry, name: str) -> bool:
    """`eager` and `pretrained` are true of every cell. `fp32` is not true of a server's."""
    values = getattr(entry, name)
    return (bool(values) or values == 0) and (name == "precision" or values != [DEFAULTS.get(name)])
