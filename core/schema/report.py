"""What a worker reports for one round: its timings, its checks, and what really ran."""

from statistics import median
from typing import Annotated, Any, Literal, Self

from veribench.core.schema.base_models import BaseSchema, WithWarnings
from veribench.core.schema.profile import Profile, Work
from veribench.core.schema.quality import QuantizationRecipe
from veribench.core.schema.serving import Request, Tally

from pydantic import Field

Direction = Literal["higher", "lower"]
CheckLevel = Literal["finite", "parity", "known_answer"]  # from the weakest evidence to the strongest
ShapeOrigin = Literal["graph", "preprocessor", "user", "data", "guess"]  # where an input's shape came from
ValuesOrigin = Literal["noise", "data", "user", "length", "guess"]  # where an input's values came from
Milliseconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class TimedInput(BaseSchema):
    """One input of the model, as it was timed."""

    name: str | None = None
    shape: list[int]  # the largest, if it varies
    smallest_shape: list[int] | None = None  # set if it varies from batch to batch of the user's data
    dtype: str | None = None
    shape_from: ShapeOrigin
    batch_axis: int | None = None
    batch_is_a_guess: bool | None = None
    values_from: ValuesOrigin | None = None
    value: float | str | list[Any] | None = None  # for an input that is a setting, such as a length or a rate

    @classmethod
    def of_batches(cls, name: str, shapes: list[list[int]], batch_axis: int | None, dtype: str | None = None) -> Self:
        """Return the description of an input that batches of the user's data fill, given its shape in each."""
        return cls(
            name=name,
            shape=max(shapes),
            smallest_shape=min(shapes) if min(shapes) != max(shapes) else None,
            dtype=dtype,
            shape_from="data",
            batch_axis=batch_axis,
            values_from="data",
        )


class BatchCount(BaseSchema):
    """How many batches of the user's texts or clips each pass timed."""

    timed: int
    available: int  # how many batches all the drawn samples make
    typical: int | None = None  # the position of a timed batch of median size, whose work is counted


class Headline(BaseSchema):
    """The main metric of a cell, by which it is shown and ranked."""

    name: str = "throughput"
    unit: str = "samples/s"
    higher_is_better: bool = True


class Figure(BaseSchema):
    """How a metric follows from timings: a rate is `amount` per second, and a time is `amount` times milliseconds."""

    kind: Literal["rate", "time"]
    amount: float = 1.0
    unit: str
    series: str | None = None  # the named timings that it is computed from; None means the round's samples
    percentile: int | None = None  # of the samples; None means their mean
    gated: bool = False  # the gate judges it by default

    def value(self, milliseconds: float) -> float:
        """Return the metric's value for a sample that took this long."""
        return self.amount * (1000 / milliseconds if self.kind == "rate" else milliseconds)


def shape_metric_name(metric: str, shape: str) -> str:
    """Return the name that a metric has for one shape of a kernel, such as `gflops[small]`."""
    return f"{metric}[{shape}]"


class CustomMetricInfo(BaseSchema):
    """The unit and direction that a benchmark declared for a custom metric, with `Validator.record`."""

    unit: str | None = None
    direction: Direction | None = None  # the direction that is better


class Check(BaseSchema):
    """The outcome of one check on the model's output."""

    name: str
    passed: bool
    detail: str = ""
    level: CheckLevel = "known_answer"
    remark: str | None = None  # a miss that was tolerated, which the table shows


class Ran(BaseSchema):
    """What really ran, as read back from the runtime. A field is None if the runtime does not report it."""

    precision: str | None = None
    device: str | None = None
    weights: str | None = None  # the type of the weights, if it is narrower than that of the arithmetic
    converted_weights: float | None = None  # the fraction of a language model's weights that was quantized
    device_name: str | None = None  # for a device that `System` does not list
    threads: int | None = None
    provider: str | None = None
    server: str | None = None  # the server's name and version
    model: str | None = None  # the name in the server's replies, if it differs from the requested one
    precision_shares: dict[str, float] | None = None  # the fraction of the work that each precision did
    device_shares: dict[str, float] | None = None  # the same for each device
    provider_shares: dict[str, float] | None = None  # the same for each execution provider
    partitions: int | None = None  # how many pieces the graph was split into
    cpu_operators: dict[str, int] | None = None  # the operators that another provider left to the CPU, with counts
    draft_tokens: int | None = None  # drafted at each step of speculative decoding; 0 means that it is off
    kv_cache: str | None = None  # the type of the key-value cache, or `keys/values` if the two differ
    flash_attention: str | None = None  # on or off
    micro_batch: int | None = None  # how many prompt tokens are computed at once
    hub_kernels: dict[str, str] | None = None  # the revision of each repository whose kernels were loaded
    training_operators: list[str] | None = None  # operators such as dropout that ran in training mode
    evidence: Literal["observed", "configured"] | None = None  # whether execution was seen, or only its settings


class Timings(BaseSchema):
    """A list of timing samples, or its summary. A run file holds the samples; the history and baselines do not."""

    samples_ms: list[Milliseconds] | None = None
    median_ms: Milliseconds | None = None  # set where the samples are left out
    tails_ms: dict[str, Milliseconds] | None = None  # by percentile; in a baseline, and in a load test's history
    mean_ms: Milliseconds | None = None  # only in a baseline

    def median(self) -> float | None:
        """Return the median of the samples, or the stored median if they were left out."""
        return median(self.samples_ms) if self.samples_ms else self.median_ms


class Series(Timings):
    """Named timings within a round, such as the time to the first token, or one shape of a kernel."""

    calls_per_sample: int | None = None  # set if each sample is the mean of several calls


class Round(Timings):
    """The measurements of one worker process, which loaded the model, warmed it up and timed it."""

    pid: int | None = None
    started_at: str | None = None
    isolation: Literal["fork", "spawn"] | None = None
    clock: str | None = None  # the name of the clock that timed the samples
    wall_s: float | None = None  # the whole round, including loading and checks
    control_ms: Milliseconds | None = None  # a fixed workload timed around the round, to show the machine's speed
    load_s: float | None = None
    compile_s: float | None = None
    first_call_ms: float | None = None
    cpu_time_ms: float | None = None  # of all the worker's threads, for each timed call
    warmup_ms: list[float] | None = None
    warmup_settled: bool | None = None
    outliers: list[int] | None = None  # positions in `samples_ms`
    series: dict[str, Series] | None = None
    memory: dict[str, float] | None = None
    energy: dict[str, float] | None = None
    pacing: dict[str, float] | None = None  # the metrics of evenly spaced calls
    recompiling: dict[str, float] | None = None  # the metrics of the first calls on new shapes
    drafting: dict[str, float] | None = None  # the metrics of speculative decoding
    device_state: dict[str, float] | None = None  # GPU clocks and temperature, and the CPU use of other processes
    requests: list[Request] | None = None  # of a load test; only in the run file
    tally: Tally | None = None  # the summary of those requests

    def timings(self, series: str | None) -> Timings | None:
        """Return the series of that name if there is one, or the round's main timings for None."""
        return self if series is None else (self.series or {}).get(series)


class Observations(WithWarnings):
    """Everything besides timings that both a round's `Report` and a cell's `Result` hold."""

    workload: str | None = None  # a digest of the work that was timed; results are comparable only if it is equal
    inputs: list[TimedInput] | None = None
    batches: BatchCount | None = None
    weights_digest: str | None = None
    headline: Headline = Field(default_factory=Headline)
    figures: dict[str, Figure] = {}  # how each timing metric is computed
    ran: Ran = Field(default_factory=Ran)
    checks: list[Check] = []
    metrics: dict[str, Annotated[float, Field(allow_inf_nan=False)] | int] = {}
    recorded: dict[str, CustomMetricInfo] = {}  # the declarations of custom metrics, whose values are in `metrics`
    artifacts: dict[str, str] = {}  # paths relative to the output folder
    model_file: str | None = None  # the ONNX file or compiled package that ran
    profile: Profile | None = None
    work: list[Work] | None = None  # counted only in a cell's first round
    recipe: QuantizationRecipe | None = None


class Report(Observations):
    """What a worker sends to the parent at the end of a round."""

    use_case: str
    round: Round
    named_files_digest: str | None = None  # of the cell's `named_files`, to notice when they change between rounds
