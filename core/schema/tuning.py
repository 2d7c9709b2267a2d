"""What a run stores of its --tune search. A resumed search reads its earlier measurements from here."""

from collections.abc import Mapping
from typing import Any, Literal

from veribench.core.schema.base_models import BaseSchema
from veribench.core.schema.profile import Ceilings, Work
from veribench.core.schema.quality import DataSet, Quality
from veribench.core.schema.spec import Cell

DEFAULT_TUNE_SECONDS = 300
TUNED_CONFIG = "tuned.yaml"  # among the run's artifacts
DropKind = Literal["quality", "budget", "failed", "slower", "ceiling", "no_time"]
Rejection = tuple[DropKind, str]  # why a leader was not confirmed


def tune_seconds(config: Mapping[str, Any]) -> float:
    """Return the time budget of a run's config, whose `tune` is a number of seconds or just True."""
    return DEFAULT_TUNE_SECONDS if config["tune"] is True else float(config["tune"])


class Screening(BaseSchema):
    """The outcome of scoring a candidate on one draw of samples. Without data, it is that of its parity checks."""

    quality: Quality | None = None
    failure: str | None = None  # why it is out, whatever its loss
    breach: str | None = None  # a limit of --budget that its held-out scores miss
    seconds_per_sample: float | None = None  # unless its scores came from the cache


class RepairStep(BaseSchema):
    """Operators to leave in floating point, and the share of int8's error in the outputs that is then left."""

    operators: list[str]
    error_share: float


class Trial(BaseSchema):
    """The short measurements that a search made of one candidate. They are too rough to report as its figures."""

    failure: str | None = None  # why it cannot run
    fault: str | None = None  # the kind of that failure
    kind: tuple[str, str] | None = None  # its framework and precision
    batch_size: int | None = None
    speed: float | None = None  # its headline figure, or the inverse of one that is better when lower
    figure: str | None = None  # that figure with its unit
    budget_use: float = 0  # the largest ratio of a metric to its limit. Above 1, it misses the budget
    breach: str | None = None  # the limit that it misses, in words
    is_lossy: bool = False
    int8_share: float | None = None  # of its multiply-adds
    call_ms: float | None = None
    round_s: float | None = None
    work: Work | None = None  # of one sample without padding, or of one decode step
    weight_bits: float | None = None  # the mean size of its weights
    live_pairs: dict[str, list[float]] = {}  # by a rival's id: log(its speed / the rival's) in each pair
    rejection: Rejection | None = None


class Dropped(BaseSchema):
    """A candidate that did not win, or that there was no time for."""

    name: str
    kind: DropKind
    reason: str
    figure: str | None = None  # its speed in its trial


class Tuning(BaseSchema):
    """The state and the outcome of a search. While it goes on, the run's pending cells are its candidates."""

    notes: list[str] = []  # what is left out of the search, and why
    candidates: int = 0  # how many cells the space has
    baselines: list[Cell] = []  # the unoptimized model at each batch size, until the search ends
    search_data: list[DataSet] = []  # ever larger draws of the samples that the search may see
    timing_data: DataSet | None = None  # the samples that its trials are timed on, which are not held out either
    final_data: list[DataSet] = []  # ever larger draws of the held-out samples
    fewest_final_samples: int = 0  # with which a lossy candidate can be shown to keep its quality
    final_samples: int | None = None  # how many of them a lossy winner is judged on
    may_repair: bool = False
    spent_s: float = 0
    ceilings: Ceilings | None = None  # of the baseline's device
    trials: dict[str, Trial] = {}  # by the candidate's id
    # Candidates that give the same answers share these two. Looks are listed by their number of samples.
    screenings: dict[str, dict[int, Screening]] = {}
    verdicts: dict[str, Quality] = {}  # on the held-out samples
    repairs: dict[str, list[RepairStep]] = {}  # by the candidate's id
    dropped: list[Dropped] = []
    needs_more_time: bool = False  # it has no leader, and no time to look for one
    finalists: list[str] = []  # the ids of the results that may win. The other result is only the baseline
    baseline: str | None = None  # the id of the result that the winner's speed-up is against
    config_file: str | None = None  # the path of tuned.yaml in the output folder
