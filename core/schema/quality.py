"""What is stored of a user's data, of a model's quality on it, and of how an int8 model was made."""

from pathlib import PurePath
from typing import Literal

from veribench.core.schema.base_models import BaseSchema

DEFAULT_SAMPLES = 2000  # how many rows are drawn from the user's data
DEFAULT_MAX_QUALITY_LOSS = 1.0  # the loss of quality that is accepted, in points
SAMPLE_HASH_LENGTH = 6  # the characters in the base64 hash of one sample and its label
VERDICT_RULES_VERSION = 2  # raise it when a stored `kept` can no longer be trusted for an export

DataKind = Literal["images", "audio", "text", "arrays"]
SEQUENCE_KINDS: tuple[DataKind, ...] = ("text", "audio")  # their samples differ in length, and so in their cost
Target = Literal["label", "transcript", "boxes"]
Role = Literal["text", "text_pair", "query", "passage", "file", "label", "transcript"]
Columns = dict[Role, str]  # the table column that has each role; an empty name means that none has
CalibrationMethod = Literal["minmax", "percentile", "entropy"]
QualityVerdict = Literal["reference", "kept", "undecided", "lost"]


class NamedArray(BaseSchema):
    """The shape and type of one array in a data set of arrays."""

    shape: list[int]  # of one row
    dtype: str


class DataSet(BaseSchema):
    """A seeded random draw of samples from the user's file or folder."""

    path: str
    kind: DataKind
    rows: int  # how many usable rows the whole data has
    samples: int  # how many of them were drawn
    held_out: bool | None = None  # drawn from the other end of the shuffle, so that scoring does not use them
    after: int | None = None  # it follows this many rows of the shuffle, and holds no copy of one of them
    target: Target | None = None  # the kind of right answer that each row has, if any
    digest: str  # of the samples' content, whatever their names and order
    sequence_digest: str | None = None  # of texts or clips in the data's own order, without their answers
    arrays: dict[str, NamedArray] | None = None
    columns: Columns | None = None  # as the user named them
    has_pairs: bool | None = None  # each sample is a pair of texts
    has_queries: bool | None = None  # each pair is a query and a passage, and whole queries were drawn

    @property
    def name(self) -> str:
        """Return the name of the file or folder, without its path."""
        return PurePath(self.path).name


class QuantizationRecipe(BaseSchema):
    """The settings with which a model was quantized to int8."""

    per_channel: bool
    reduce_range: bool
    calibration_method: str | None = None  # only for static int8
    calibrated_on: str | None = None  # the calibration data, in words; only for static int8
    exclude_operators: list[str] | None = None
    library: str | None = None  # the one that quantized it, if that is not the runtime's usual one
    left_in_float: list[str] | None = None  # in words: what the default recipe does not quantize in this model


class Quality(BaseSchema):
    """How a cell's answers on the user's data compare with the reference's.

    Losses are in points of the measure. A point is one percent of a perplexity, or one hundredth of a cosine or
    of an NDCG.
    """

    verdict: QualityVerdict
    limit: float  # the largest loss that counts as `kept`
    reference: str  # what it was compared with
    rules: int = 1  # the version of the rules that gave the verdict
    data: str | None = None
    data_digest: str | None = None
    samples: int = 0  # for a perplexity, these are windows of tokens, and for a ranking they are queries
    independent_samples: int | None = None  # if fewer: duplicates and calibration samples add no evidence
    batch_size: int | None = None  # at which it was scored, if its answers depend on that
    window_tokens: int | None = None  # of a perplexity. Older results lack it, and scored shuffled samples
    same_outputs: bool | None = None  # every output equals the reference's, within fp32's parity bound
    measure: str | None = None  # the metric that was judged
    loss: float | None = None
    interval: tuple[float, float] | None = None  # the 95% interval of the loss, paired by sample
    samples_needed: int | None = None  # to reach a verdict, if the loss stays as it is
    flips: dict[str, int] | None = None  # the most common changes, as "the reference's class -> this cell's"
    why_undecided: str | None = None  # set if more samples would not help
    # The hashes of the samples that it got right and wrong let the gate compare runs whose data differs a little.
    outcomes: dict[Literal["right", "wrong"], str] | None = None

    @property
    def unit(self) -> str:
        """Return what `samples` counts: "query", "window" or "sample"."""
        if self.measure in ("ndcg_at_10", "top_hit_agreement_percent"):
            return "query"
        return "window" if self.measure == "perplexity" and self.rules > 1 else "sample"
