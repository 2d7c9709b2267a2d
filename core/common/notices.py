"""The kinds of fault and of warning. Code tests the kind of a message, and never its text, which is for people."""

import re
from collections.abc import Iterable
from enum import StrEnum
from typing import Self

COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*m")  # some libraries put these in their error messages


class Notice(str):
    """The text of a warning or a fault, which carries its kind with it."""

    kind: str


def notice(kind: str, text: str) -> Notice:
    """Return the text as a Notice of that kind."""
    message = Notice(text)
    message.kind = str(kind)
    return message


def kind_of(text: object) -> str | None:
    """Return the kind of a Notice, or None for anything else."""
    return text.kind if isinstance(text, Notice) else None


def kinds_of(texts: Iterable[str]) -> dict[str, str]:
    """Return the kind of each Notice among the texts, by its text."""
    return {str(text): text.kind for text in texts if isinstance(text, Notice)}


class NoticeKind(StrEnum):
    """A kind of message, declared as its stored value and optionally a label.

    Its messages begin with the label and a colon. The label defaults to the value, and an empty label adds no prefix.
    """

    label: str

    def __new__(cls, value: str, label: str | None = None) -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.label = value if label is None else label
        return member

    def message(self, detail: str) -> Notice:
        """Return a message of this kind: its label, if it has one, followed by the detail."""
        return notice(self, f"{self.label}: {detail}" if self.label else detail)

    def without_label(self, text: str) -> str:
        """Return a message of this kind without the label at its start."""
        return text.removeprefix(self.message(""))


class Fault(NoticeKind):
    """The reasons why a cell can be a FAIL."""

    CHECK_FAILED = "check failed"
    NO_CHECK = "no check", ""
    OUT_OF_MEMORY = "out of memory", "OOM"
    TIMEOUT = "timeout"
    EXCEPTION = "exception", ""
    CRASH = "crash", ""
    TERMINATED = "terminated", ""
    NO_RESULT = "no result", ""
    LOG_FLOOD = "flood", ""
    LOST_JOB = "lost job", ""
    MODEL_CHANGED = "model changed"
    QUALITY_LOST = "quality lost"
    OVER_BUDGET = "over budget"
    BUDGET_UNPROVEN = "budget unproven"
    REQUESTS_FAILED = "requests failed"
    RATE_TOO_HIGH = "rate too high"


class WarningKind(NoticeKind):
    """The subjects that a warning can have."""

    ALREADY_LOADED = "already loaded"
    ANOTHER_NODE = "another node"
    BUSY_CPU = "busy CPU"
    BUSY_GPU = "busy GPU"
    CALIBRATED_ON_NOISE = "calibrated on noise"
    CALIBRATED_ON_SCORED_DATA = "calibrated on scored data"
    CALIBRATED_ON_BUILT_IN_SAMPLES = "calibrated on stand-ins"
    CHANGED_INPUTS = "changed inputs"
    CLIENT_LAG = "client lag"
    CPU_ONLY = "CPU only"
    TRUNCATED_TEXTS = "cut texts"
    EMPTY_OUTPUT = "empty output"
    EMULATED_PRECISION = "emulated precision"
    FAILED_REQUESTS = "failed requests"
    FAILED_TRIALS = "failed trials"
    FALLING_BEHIND = "falling behind"
    GUESSED_BATCH = "guessed batch"
    GUESSED_POOLING = "guessed pooling"
    IGNORED_SETTINGS = "ignored settings"
    GUESSED_INPUT_VALUES = "invented values"
    LABELS_UNUSED = "labels unused"
    SKIPPED_SAMPLES = "left out"
    NOISY = "noisy"
    NO_BETTER_THAN_CHANCE = "no better than chance"
    BUDGET_NOT_APPLIED = "no budget"
    NO_HUB_KERNELS = "no hub kernels"
    NO_MEMORY_FIGURE = "no memory figure"
    NO_POWER_FIGURE = "no power figure"
    NO_POWER_SENSOR = "no power sensor"
    NOT_COMPARED = "not compared"
    NOT_SETTLED = "not settled"
    NO_STEADY_STATE = "not steady"
    NOT_STREAMED = "not streamed"
    NOT_OBSERVED = "not observed"
    NOT_FINITE = "not finite"
    ONE_FORWARD_PASS = "one forward pass"
    DEVICE_MISMATCH = "other device"
    THREAD_COUNT_MISMATCH = "other thread count"
    PRECISION_MISMATCH = "other precision", ""
    PARTIAL_OFFLOAD = "partial offload"
    PAUSED = "paused"
    PROMPTS_REUSED = "prompts reused"
    REMOTE_SERVER = "remote server"
    REPEATED_SAMPLES = "repeated samples"
    ROUNDED_WEIGHTS = "rounded weights"
    ROUNDS_DISAGREE = "rounds disagree"
    SLOW_KERNELS = "slow kernels"
    SPECULATIVE = "speculative decoding"
    STOPPED_EARLY = "stopped early"
    THROTTLING = "throttling"
    TRAINING_MODE = "training mode"
    UNREADABLE = "unreadable"
    UNKNOWN_DEVICE = "unknown device"
    UNSETTLED_WARM_UP = "unsettled warm-up"
    UNUSED_WEIGHTS = "unused weights"
    UNVERIFIED_LABEL = "unverified label"
    DATA_DEPENDENT_WORK = "work follows the data"
