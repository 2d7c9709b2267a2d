"""The options that say how a cell is measured, such as --warmup. Each is one annotated field of `CellOptions`.

An option's flag, help text, config key, field in the `Spec` and place in the command that measures the cell again all
follow from that field. A worker reads the value from `self.spec`.

An option has one value for the whole run, and is not part of a cell's id. A setting that changes *what* is measured
must be an axis instead (see axes.py), or the history would compare cells that differ in it.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any, Literal

from veribench.core.common.arguments import (
    LARGEST_NUMBER,
    non_negative_int,
    non_negative_number,
    percentage,
    positive_int,
    positive_number,
)
from veribench.core.schema.axes import PositiveInt, field_annotations
from veribench.core.schema.base_models import BaseSchema

from pydantic import Field

Downloads = Literal["all", "hub", "none"]
Isolation = Literal["auto", "fork", "spawn"]
Count = Annotated[int, Field(ge=0, le=LARGEST_NUMBER)]
PositiveNumber = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Seconds = Annotated[PositiveNumber, Field(le=LARGEST_NUMBER)]
HelpSection = Literal["selection", "model", "quality", "measuring", "servers", "output"]


@dataclass(frozen=True, eq=False)
class Flag:
    """The command-line flag of a setting.

    Attributes:
        name: The flag, such as `--min-time`.
        metavar: What the help calls its value. None makes the flag a switch, which takes no value.
        help: Its line in --help-all.
        parse: Converts the word after the flag, and raises ArgumentTypeError if the word is invalid.
        section: The part of the help that lists it.
        argparse_settings: Further arguments for `add_argument`, such as `nargs`.
    """

    name: str
    metavar: str | None
    help: str
    parse: Callable[[str], Any] = str
    _: KW_ONLY
    section: HelpSection = "measuring"
    argparse_settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> str:
        """Return the setting's name in a config file and in the API: `min_time` for `--min-time`."""
        return self.name.removeprefix("--").replace("-", "_")

    @property
    def is_switch(self) -> bool:
        """Return whether the flag takes no value."""
        return self.metavar is None


@dataclass(frozen=True, eq=False)
class Option(Flag):
    """A flag whose value goes into the spec of each cell that it applies to.

    Attributes:
        config_type: The type, with its limits, that a config file may give. A switch needs none.
        scope: Which cells get the value. `all` is every cell. `opt_in` is the cells of a backend that lists the
            option's key in its `axes`, and it is a usage error if there are none. `scored` is the cells that are
            scored on --data.
        is_reproduced: Whether `CellOptions.as_flags` includes it.
    """

    config_type: Any = str
    _: KW_ONLY
    scope: Literal["all", "opt_in", "scored"] = "all"
    is_reproduced: bool = True


class CellOptions(BaseSchema):
    """The part of a `Spec` that says how the cell is measured. A field's name is stored in run files."""

    rounds: Annotated[
        int,
        # The caller of `as_flags` chooses the number of rounds, since live pairs take none.
        Option(
            "--rounds", "N", "fresh processes for each cell (default 3)", positive_int, PositiveInt, is_reproduced=False
        ),
    ] = 3
    warmup: Annotated[
        int | None,
        Option("--warmup", "N", "untimed calls first (default: until the timings settle)", non_negative_int, Count),
    ] = None
    iterations: Annotated[
        int | None,
        Option("--iterations", "N", "samples per round (default: set by --min-time)", positive_int, PositiveInt),
    ] = None
    min_time_s: Annotated[
        float,
        Option("--min-time", "S", "seconds of samples per round (default 1; 3 with --power)", positive_number, Seconds),
    ] = 1.0
    timeout_s: Annotated[
        float, Option("--timeout", "S", "seconds that a round may take (default 600)", positive_number, PositiveNumber)
    ] = 600.0
    prepare_timeout_s: Annotated[
        float,
        Option(
            "--prepare-timeout",
            "S",
            "seconds that downloading and converting a model may take (default 7200)",
            positive_number,
            PositiveNumber,
            is_reproduced=False,
        ),
    ] = 7200.0
    parity_bound: Annotated[
        float | None,
        Option("--parity-bound", "ERROR", "relative error allowed against fp32", positive_number, PositiveNumber),
    ] = None
    max_quality_loss: Annotated[
        float | None,
        Option(
            "--max-quality-loss",
            "POINTS",
            "a cell that loses more quality is a FAIL (default 1)",
            non_negative_number,
            Annotated[float, Field(ge=0, allow_inf_nan=False)],
            section="quality",
            scope="scored",
        ),
    ] = None
    power: Annotated[bool, Option("--power", None, "also measure watts and joules, where there is a sensor")] = False
    profile: Annotated[
        bool,
        Option(
            "--profile",
            None,
            "add an untimed pass that saves a trace and the slowest operators",
            scope="opt_in",
            is_reproduced=False,
        ),
    ] = False
    isolation: Annotated[
        Isolation,
        Option("--isolation", "HOW", "how workers start: auto (the default), fork or spawn", config_type=Isolation),
    ] = "auto"
    python: Annotated[str | None, Option("--python", "PATH", "measure in another Python environment")] = None
    downloads: Annotated[
        Downloads,
        Option(
            "--downloads",
            "WHAT",
            "what may be downloaded: all (the default), hub or none; also VERIBENCH_DOWNLOADS",
            config_type=Downloads,
            section="model",
            is_reproduced=False,
        ),
    ] = "all"
    trust_code: Annotated[bool, Option("--trust-code", None, "let a model file run code as it loads")] = False
    find_capacity: Annotated[
        bool | None,
        Option(
            "--find-capacity",
            None,
            "search for the most concurrent users that meet the --budget, up to --concurrency if that is given",
            section="servers",
            scope="opt_in",
        ),
    ] = None
    max_error_percent: Annotated[
        float | None,
        Option(
            "--max-error-percent",
            "N",
            "a cell with a larger share of failed requests is a FAIL (default 1)",
            percentage,
            Annotated[float, Field(ge=0, le=100)],
            section="servers",
            scope="opt_in",
        ),
    ] = None
    request_timeout_s: Annotated[
        float | None,
        Option(
            "--request-timeout",
            "S",
            "seconds that one request may take (default 300)",
            positive_number,
            Seconds,
            section="servers",
            scope="opt_in",
        ),
    ] = None
    no_known_answers: Annotated[
        bool | None,
        Option(
            "--no-known-answers",
            None,
            "skip the general-knowledge questions, for a model that cannot answer them; lowers the check level",
            section="servers",
            scope="opt_in",
        ),
    ] = None
    pull: Annotated[
        bool,
        Option(
            "--pull",
            None,
            "let Ollama download the models that it lacks",
            section="servers",
            scope="opt_in",
            is_reproduced=False,
        ),
    ] = False

    def as_flags(self) -> list[str]:
        """Return the command-line words that ask for these options again. Defaults are left out."""
        words = []
        for name, option in OPTIONS.items():
            value = getattr(self, name)
            if not option.is_reproduced or value == CellOptions.model_fields[name].default:
                continue
            if not option.is_switch:
                words += [option.name, f"{value:g}" if isinstance(value, float) else str(value)]
            elif value:
                words.append(option.name)
        return words


OPTIONS = field_annotations(CellOptions, Option)  # by the name of the spec's field
OPT_IN_KEYS = tuple(option.key for option in OPTIONS.values() if option.scope == "opt_in")
SCORED_KEYS = tuple(option.key for option in OPTIONS.values() if option.scope == "scored")
