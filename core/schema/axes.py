"""The axes of the matrix: the settings that take several values, with one cell for each combination.

Each axis is one annotated field here. Its flag, config key, place in a cell's id and table column all follow from that
field. A backend lists the axes that it supports in `axes`, and a worker reads the value from `self.spec`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Annotated, Any, Literal, TypeVar

from veribench.core.common.arguments import LARGEST_NUMBER, device_name, positive_int, positive_number
from veribench.core.common.precision import PRECISIONS, Precision, for_llm_on_gpu, precision_named
from veribench.core.schema.base_models import BaseSchema

from pydantic import BeforeValidator, Field

Mode = Literal["inference", "training"]
Weights = Literal["pretrained", "random"]
KernelSource = Literal["local", "hub"]
Batching = Literal["arrival", "sorted"]
KvCache = Literal["f16", "q8_0", "q4_0"]
Switch = Literal["on", "off"]
PositiveInt = Annotated[int, Field(gt=0, le=LARGEST_NUMBER)]
RequestRate = Annotated[float, Field(ge=0.001, le=100_000)]
Declaration = TypeVar("Declaration")
LOAD_AXES = ("concurrency", "rate")  # A cell has one or the other, never both.
# Cells that agree in these axes belong to the same model, and are prepared, ranked and charted together.
MODEL_KEY = ("model", "use_case", "mode")


@dataclass(frozen=True)
class Axis:
    """How an axis appears on the command line, in a config file, in a cell's id and in tables.

    Attributes:
        flag: The flag, such as `--threads`. None for an axis whose values follow from other settings of a config.
        metavar: What the help calls one value.
        help: Its line in --help-all, where {variants}, {devices} and {frameworks} list those that are installed.
        parse: Converts one word of the command line.
        config_type: The type, with its limits, of one value in a config file.
        may_contain_commas: Whether a config's `a, b` is one value rather than two.
        in_id: Formats a value for the cell's id, or returns None to leave it out.
        label: The name before the `=` in an id. The default is the field's name.
        column: The heading of its table column. Without one, tables show the value beside the model's name.
    """

    flag: str | None
    metavar: str = "NAME"
    help: str = ""
    parse: Callable[[str], Any] = str
    config_type: Any = str
    may_contain_commas: bool = False
    in_id: Callable[[Any], str | None] = str
    label: str | None = None
    column: str | None = None


def kind_of_device(device: str) -> str:
    """Return the device without its index: `cuda` for `cuda:1`."""
    return device.partition(":")[0]


def without_folder(word: str) -> str:
    """Return the word with an absolute path, alone or after `--flag=`, reduced to its file name."""
    match = re.fullmatch(r"(--[\w-]+=)?((?:/|[A-Za-z]:[\\/]).*)", word)
    return f"{match[1] or ''}{PurePath(match[2]).name}" if match else word


def _arguments_in_id(arguments: str) -> str:
    """Return a server's arguments without the folders of absolute paths, also in lists such as `/a/x:1,/b/y:2`."""
    words = (word.strip("'\"") for word in re.findall(r"""'[^']*'|"[^"]*"|\S+""", arguments))
    return " ".join(",".join(map(without_folder, word.split(","))) for word in words)


def _switch_as_text(value: Any) -> Any:
    """Return `on` or `off` for the booleans that YAML reads those words as."""
    return ("on" if value else "off") if isinstance(value, bool) else value


class Axes(BaseSchema):
    """The main axes, which every cell has. A cell's id begins with their values, in this order."""

    framework: Annotated[str, Axis("--framework", help="{frameworks}", column="Framework")] = "python"
    use_case: Annotated[str, Axis("--use-case", help="the workload; see --list-benchmarks")] = "custom"
    mode: Annotated[Mode, Axis("--mode", "MODE", "inference (the default) or training", config_type=Mode)] = "inference"
    model: Annotated[
        str,
        Axis(
            "--model",
            "MODEL",
            "a registry or torchvision name, a Hugging Face id, an Ollama name:tag, a path, or module:callable",
            may_contain_commas=True,
        ),
    ] = ""
    variant: Annotated[str, Axis("--variant", help="{variants}, or file.py:Class", may_contain_commas=True)] = "eager"
    precision: Annotated[
        str,
        Axis(
            "--precision",
            help=", ".join(name for name, precision in PRECISIONS.items() if not precision.is_gguf)
            + ", or a GGUF type such as q4_k_m",
            column="Precision",
        ),
    ] = "fp32"
    device: Annotated[
        str,
        Axis(
            "--device",
            help="{devices}; cuda:N covers ROCm (default: the best one)",
            parse=device_name,
            in_id=kind_of_device,
            column="Device",
        ),
    ] = "cpu"
    batch_size: Annotated[
        int | None,
        Axis("--batch_size", "N", "default: set by the workload", positive_int, PositiveInt, in_id="b{}".format),
    ] = None

    @property
    def model_key(self) -> tuple[str, ...]:
        """Return a key that is equal for all the cells of one model, use case and mode."""
        return tuple(getattr(self, name) for name in MODEL_KEY)

    @property
    def precision_info(self) -> Precision:
        """Return what is declared about the precision, such as whether it is quantized or needs calibration."""
        precision = precision_named(self.precision, self.mode)
        return for_llm_on_gpu(precision) if self.use_case == "text_generation" and self.device != "cpu" else precision

    @property
    def is_int8(self) -> bool:
        """Return whether the precision computes in int8, and so is made by an int8 recipe."""
        return self.precision_info.compute == "int8"


class OptionalAxes(BaseSchema):
    """The axes that appear in an id only when they differ from their default.

    Add a new axis here, so that no existing id changes.
    """

    weights: Annotated[
        Weights, Axis("--weights", "KIND", "pretrained (the default) or random", config_type=Weights)
    ] = "pretrained"
    options_name: Annotated[str | None, Axis(None, label="options")] = None
    threads: Annotated[
        int | None, Axis("--threads", "N", "default: OMP_NUM_THREADS, or the physical cores", positive_int, PositiveInt)
    ] = None
    provider: Annotated[
        str | None,
        Axis(
            "--provider",
            help="an execution provider or delegate, as NAME or NAME:option=value,... (default: set by the device)",
            may_contain_commas=True,
        ),
    ] = None
    kernels_from: Annotated[
        KernelSource,
        Axis(
            "--kernels-from",
            "WHERE",
            "local (the default), or hub: transformers may download and run kernels",
            config_type=KernelSource,
        ),
    ] = "local"
    concurrency: Annotated[
        int | None,
        Axis("--concurrency", "N", "load an LLM server with N requests in flight", positive_int, PositiveInt),
    ] = None
    rate: Annotated[
        float | None,
        Axis(
            "--rate",
            "N",
            "make N evenly spaced calls a second; an LLM server gets them as Poisson arrivals",
            positive_number,
            RequestRate,
            in_id="{:g}".format,
        ),
    ] = None
    # Planning sets it for every cell that times the user's texts or clips, and for no other.
    batching: Annotated[
        Batching | None,
        Axis(
            "--batching",
            "ORDER",
            "how the texts or clips of --data are batched: arrival (in their order, the default) or sorted (by length)",
            config_type=Batching,
            in_id={"sorted": "sorted"}.get,
        ),
    ] = None
    kv_cache: Annotated[
        KvCache,
        Axis("--kv_cache", "TYPE", "llama.cpp's key-value cache: f16 (the default), q8_0 or q4_0", config_type=KvCache),
    ] = "f16"
    flash_attention: Annotated[
        Switch | None,
        Axis(
            "--flash_attention",
            "on|off",
            "llama.cpp's flash attention (default: the server chooses)",
            config_type=Annotated[Switch, BeforeValidator(_switch_as_text, Switch | bool)],
        ),
    ] = None
    micro_batch: Annotated[
        int | None,
        Axis("--micro_batch", "N", "how many prompt tokens llama.cpp computes at once", positive_int, PositiveInt),
    ] = None
    server_args: Annotated[
        str | None,
        Axis(
            "--server-args",
            '"ARGS"',
            "other arguments of llama-server, in quotes; repeat the flag to compare several sets",
            may_contain_commas=True,
            in_id=_arguments_in_id,
        ),
    ] = None


def field_annotations(model: type[BaseSchema], kind: type[Declaration]) -> dict[str, Declaration]:
    """Return the `kind` objects that annotate the model's fields, by field name and in the order of the fields."""
    return {
        name: annotation
        for name, field in model.model_fields.items()
        for annotation in field.metadata
        if isinstance(annotation, kind)
    }


MAIN_AXES = field_annotations(Axes, Axis)
OPTIONAL_AXES = field_annotations(OptionalAxes, Axis)
AXES = MAIN_AXES | OPTIONAL_AXES
AXIS_FLAGS = {name: axis.flag for name, axis in AXES.items() if axis.flag}
DEFAULTS = {name: field.default for name, field in (Axes.model_fields | OptionalAxes.model_fields).items()}
