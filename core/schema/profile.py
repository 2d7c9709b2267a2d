"""What explains a cell's speed: the work that it does, the hardware's ceilings, and where a call spends its time."""

from typing import Literal

from veribench.core.schema.base_models import BaseSchema

Bound = Literal["compute", "memory", "overhead"]
Phase = Literal["call", "prefill", "decode"]


class Work(BaseSchema):
    """The counted work of one timed call. For a language model, it is that of the prefill or of one decode step."""

    phase: Phase = "call"
    gflop: dict[str, float]  # by the number type that computes; a multiply-add is 2
    gb: float | None = None  # read and written; for a decode step, only the weights and the cache that it reads
    operators: int | None = None  # how many operators that took, if the runtime shows them
    ms: float | None = None  # its median time, which the parent fills in from the rounds

    @property
    def total_gflop(self) -> float:
        """Return the GFLOP of all the number types together."""
        return sum(self.gflop.values())


class Ceilings(BaseSchema):
    """The best rates that were measured on one device, with one number of threads."""

    gflops: dict[str, float]  # of a large matrix product, by number type
    gb_per_s: float  # of memory that does not fit in the cache
    was_busy: bool | None = None  # other work ran meanwhile, so these may be too low, and were not cached


class Operator(BaseSchema):
    """The time that all the operators of one type take in a call."""

    name: str
    ms: float
    share: float  # of the time of all the rows
    calls: int


class Layer(BaseSchema):
    """The time that one layer takes in a call, without that of the layers inside it."""

    name: str
    ms: float
    fused: list[str] | None = None  # the other layers that the runtime computes as a part of this one


class Profile(BaseSchema):
    """Where a call spends its time, as the medians over many calls of a separate pass for --profile."""

    operators: list[Operator] = []
    layers: list[Layer] | None = None  # in the order in which they run
    times_launches: bool | None = None  # the times cover only launching the operators, not the device's work
    copy_in_ms: float | None = None
    compute_ms: float | None = None
    copy_out_ms: float | None = None
    decode_ms: float | None = None  # reading and decoding the files of one batch of the user's data
    preprocess_ms: float | None = None  # turning those samples into the model's inputs


# These rows of a profile hold the time that belongs to no layer or operator.
UNATTRIBUTED = "(framework overhead)"
TOP_LEVEL = "(top level)"
