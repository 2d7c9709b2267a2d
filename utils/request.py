"""What the user asked for, before it is expanded into cells."""

from typing import Annotated, Literal

from veribench.core.schema import Downloads, Isolation, Mode, Weights
from veribench.utils.config import Strict

from pydantic import Field

Positive = Annotated[int, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Choices(Strict):
    """The axes. An empty one takes the workload's defaults."""

    framework: list[str] = []
    use_case: list[str] = []
    mode: list[Mode] = []
    variant: list[str] = []
    precision: list[str] = []
    batch_size: list[Positive] = []
    device: list[str] = []
    threads: list[Positive] = []
    provider: list[str] = []
    weights: list[Weights] = []
    script_args: list[str] = []


class Entry(Choices):
    """One model, with axes of its own."""

    model: str
    when: Literal["gpu", "cpu"] | None = None  # only on a machine with a GPU, or only on one without


class Request(Choices):
    preset: str | None = None
    model: list[str] = []
    script: list[str] = []

    rounds: Positive | None = None
    warmup: Annotated[int, Field(ge=0)] | None = None
    iterations: Positive | None = None
    min_time: Seconds | None = None
    timeout: Seconds | None = None
    prepare_timeout: Seconds | None = None
    parity_bound: Seconds | None = None
    power: bool = False
    skip_vram_check: bool = False
    trust_code: bool = False
    pull: bool = False
    llama_server: str | None = None
    comfyui: str | None = None
    isolation: Isolation = "auto"
    python: str | None = None
    downloads: Downloads = "all"
