"""What is stored of a user's data, of a model's quality on it, and of how an int8 model was made."""

from pathlib import PurePath
from typing import Literal

from veribench.core.schema.base_models import Model

DEFAULT_SAMPLES = 2000
DEFAULT_LIMIT = 1.0
MARK_LENGTH = 6  # a mark is that many characters of a digest of one sample and its label, in base64
VERDICT_RULES = 2  # raise it when a stored `kept` can no longer be trusted for an export

DataKind = Literal["images", "audio", "text", "arrays"]
Target = Literal["label", "transcript"]
Role = Literal["text", "text_pair", "file", "label", "transcript"]
Columns = dict[Role, str]  # the column of a table that has each role. An empty name stands for none
CalibrationMethod = Literal["minmax", "percentile", "entropy"]
QualityVerdict = Literal["reference", "kept", "undecided", "lost"]


class NamedArray(Model):
    shape: list[int]  # of one row
    dtype: str


class DataSet(Model):
    """A seeded draw from a file or folder."""

    path: str
    kind: DataKind
    rows: int  # that can be used, in the whole
    samples: int  # that were drawn
    held_out: bool | None = None  # drawn from the other end, so that scoring never meets them
    target: Target | None = None  # the right answer that each row has
    digest: str  # of the samples' content, whatever their names and order
    arrays: dict[str, NamedArray] | None = None
    columns: Columns | None = None  # as the user named them
    has_pairs: bool | None = None  # of texts

    @property
    def name(self) -> str:
        return PurePath(self.path).name


class Recipe(Model):
    """How an int8 model was made."""

    per_channel: bool
    reduce_range: bool
    calibration_method: str | None = None  # static int8 only, as is the next
    calibrated_on: str | None = None
    exclude_operators: list[str] | None = None
    left_in_float: list[str] | None = None  # in words: what the default recipe does not quantize in this model


class Quality(Model):
    """Losses are in points of the measure: percent of a perplexity, and hundredths of a cosine."""

    verdict: QualityVerdict
    limit: float
    reference: str
    rules: int = 1  # the version of the rules that gave the verdict
    data: str | None = None
    data_digest: str | None = None
    samples: int = 0  # for a perplexity, these are windows of tokens
    independent_samples: int | None = None  # if they are fewer: copies, and samples that calibrated, add no evidence
    batch_size: int | None = None  # at which it was scored, if its answers depend on that
    same_outputs: bool | None = None  # as the reference's on every sample, within fp32's parity bound
    measure: str | None = None  # the metric that was judged
    loss: float | None = None
    interval: tuple[float, float] | None = None  # 95%, paired by sample
    samples_needed: int | None = None  # to decide it, if the loss stays as it is
    flips: dict[str, int] | None = None  # the commonest, as "the reference's class -> this cell's"
    why_undecided: str | None = None  # where more samples would not help
    # The marks of the samples that it got `right` and `wrong`, for a gate between runs whose data differs a little.
    outcomes: dict[Literal["right", "wrong"], str] | None = None

    @property
    def unit(self) -> str:
        """What `samples` counts."""
        return "window" if self.measure == "perplexity" and self.rules > 1 else "sample"
