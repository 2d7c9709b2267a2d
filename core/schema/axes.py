"""The axes of the matrix. Each is one annotated field here.

Its flag, its config key, its place in a cell's id and its column all follow from that field. A back end lists
the axes that it understands, and its workers find the value in `self.spec`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from veribench.core.common.arguments import LARGEST_NUMBER, device_name, positive_int, positive_number
from veribench.core.common.precision import PRECISIONS
from veribench.core.schema.base_models import Model

from pydantic import Field

Mode = Literal["inference", "training"]
Weights = Literal["pretrained", "random"]
KernelSource = Literal["local", "hub"]
Positive = Annotated[int, Field(gt=0, le=LARGEST_NUMBER)]
RequestRate = Annotated[float, Field(ge=0.001, le=100_000)]
LOAD_AXES = ("concurrency", "rate")  # a cell has one or the other
# Cells that agree in these are of the same model, and are prepared, ranked and drawn together.
MODEL_KEY = ("model", "use_case", "mode")


@dataclass(frozen=True)
class Axis:
    flag: str | None  # None: only a config's other settings give it values
    metavar: str = "NAME"
    help: str = ""  # {variants}, {devices} and {frameworks} stand for those that are installed
    value: Any = str  # the type of one value in a config
    parse: Callable[[str], Any] = str  # one word of the command line
    holds_commas: bool = False  # so a config's `a, b` is one value, not two
    in_id: Callable[[Any], str] = str
    label: str | None = None  # in an id, before the `=`; by default the field's name
    column: str | None = None  # without one, tables show it beside the model's name


def kind_of_device(device: str) -> str:
    return device.partition(":")[0]


class Axes(Model):
    """Where a cell lies in the matrix. An id begins with these, in this order."""

    framework: Annotated[str, Axis("--framework", help="{frameworks}", column="Framework")] = "python"
    use_case: Annotated[str, Axis("--use-case", help="see --list-benchmarks")] = "custom"
    mode: Annotated[Mode, Axis("--mode", "MODE", "inference (the default) or training", Mode)] = "inference"
    model: Annotated[
        str,
        Axis(
            "--model",
            "MODEL",
            "a registry or torchvision name, a Hugging Face id, an Ollama name:tag, a path, or module:callable",
            holds_commas=True,
        ),
    ] = ""
    variant: Annotated[str, Axis("--variant", help="{variants}, or file.py:Class", holds_commas=True)] = "eager"
    precision: Annotated[str, Axis("--precision", help=", ".join(PRECISIONS), column="Precision")] = "fp32"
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
        Axis("--batch_size", "N", "default: the workload's own", Positive, positive_int, in_id="b{}".format),
    ] = None

    @property
    def model_key(self) -> tuple[str, ...]:
        return tuple(getattr(self, name) for name in MODEL_KEY)

    @property
    def is_int8(self) -> bool:
        return self.precision in PRECISIONS and PRECISIONS[self.precision].compute == "int8"


class OptionalAxes(Model):
    """These are in an id only where they differ from their default, so a new one changes no existing id."""

    weights: Annotated[Weights, Axis("--weights", "KIND", "pretrained (the default) or random", Weights)] = "pretrained"
    options_name: Annotated[str | None, Axis(None, label="options")] = None
    threads: Annotated[
        int | None, Axis("--threads", "N", "default: OMP_NUM_THREADS, or the physical cores", Positive, positive_int)
    ] = None
    provider: Annotated[
        str | None,
        Axis(
            "--provider",
            help="an execution provider or delegate, as NAME or NAME:option=value,... (default: the device's own)",
            holds_commas=True,
        ),
    ] = None
    kernels_from: Annotated[
        KernelSource,
        Axis(
            "--kernels-from",
            "WHERE",
            "local (the default), or hub: transformers may fetch and run kernels",
            KernelSource,
        ),
    ] = "local"
    concurrency: Annotated[
        int | None, Axis("--concurrency", "N", "load an LLM server with N requests in flight", Positive, positive_int)
    ] = None
    rate: Annotated[
        float | None,
        Axis("--rate", "N", "or with N Poisson arrivals a second", RequestRate, positive_number, in_id="{:g}".format),
    ] = None


def _declared_in(fields: type[Model]) -> dict[str, Axis]:
    return {
        name: next(each for each in field.metadata if isinstance(each, Axis))
        for name, field in fields.model_fields.items()
    }


MAIN_AXES = _declared_in(Axes)
OPTIONAL_AXES = _declared_in(OptionalAxes)
AXES = MAIN_AXES | OPTIONAL_AXES
AXIS_FLAGS = {name: axis.flag for name, axis in AXES.items() if axis.flag}
DEFAULTS = {name: field.default for name, field in (Axes.model_fields | OptionalAxes.model_fields).items()}
