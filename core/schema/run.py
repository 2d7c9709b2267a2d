"""What is stored: a run file (`Run`), each cell's `Result` in it, and a line of the history (`HistoryEntry`)."""

import os
from typing import Any, Literal, Self

from veribench.core.common.files import working_folder
from veribench.core.common.notices import Fault
from veribench.core.schema.axes import Axes
from veribench.core.schema.base_models import BaseSchema, CellRecord
from veribench.core.schema.profile import Bound, Ceilings
from veribench.core.schema.quality import Quality
from veribench.core.schema.report import CheckLevel, Figure, Observations, Round, shape_metric_name
from veribench.core.schema.serving import Capacity
from veribench.core.schema.spec import Cell, Spec
from veribench.core.schema.system import System
from veribench.core.schema.tuning import Tuning

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

FORMAT = 1  # the version of the stored format

Status = Literal["PASS", "FAIL", "SKIP"]
Outcome = Literal["faster", "slower", "tie", "too_close"]


class Preparation(BaseSchema):
    """The time that a cell took outside its rounds, from which a later run estimates its duration."""

    seconds: float = 0
    building_s: float = 0  # the part spent filling the cache, which a warm cache saves
    folders: list[str] = []  # the cache folders that it used, relative to the cache


class Result(Observations, Axes, CellRecord):
    """The outcome of one cell: its status, its metrics, and the rounds that they come from."""

    status: Status
    reason: str = ""  # why it is a FAIL or a SKIP
    fault: str | None = None  # the kind of a FAIL, which is a value of `Fault`
    check_level: CheckLevel | None = None  # how strong the evidence is that its output was right
    quality: Quality | None = None
    bound: Bound | None = None  # what limits its speed
    ceilings: Ceilings | None = None  # of the device that it ran on, with its threads
    changes_weights: bool | None = None  # its variant makes a different model, as pruning does
    was_quantized: bool | None = None  # the cell quantized the model, which was not given in that precision
    capacity: Capacity | None = None
    unsupported: list[str] = []  # percentile metrics that rest on too few samples
    spec: Spec = Field(default_factory=Spec)
    rounds: list[Round] = []
    preparation: Preparation | None = None
    log: str | None = None  # the path of the workers' log
    log_tail: str | None = None  # the end of that log, for a FAIL
    server_quotes: list[str] = Field([], exclude=True, repr=False)  # a server's error texts; shown, but never stored

    @model_validator(mode="after")
    def _upgrade_fault(self) -> Self:
        """Take the missing fault of a FAIL from the label that its reason begins with."""
        if self.status == "FAIL" and self.fault is None:
            matches = (kind.value for kind in Fault if kind.label and self.reason.startswith(kind.message("")))
            self.fault = next(matches, None)
        return self

    @model_serializer(mode="wrap")
    def _keep_fixed_fields(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Write these three fields as null rather than leaving them out, since every result promises to have them."""
        fields: dict[str, Any] = dump(self)
        for name in ("batch_size", "workload", "weights_digest"):
            fields.setdefault(name, None)
        return fields

    def figures_by_shape(self, metric: str) -> dict[str, Figure]:
        """Return the figures that give `metric` for each shape of a kernel, by name. Other cells have none."""
        return {
            name: figure
            for name, figure in self.figures.items()
            if figure.series and name == shape_metric_name(metric, figure.series)
        }


class Finding(BaseSchema):
    """Something notable about one cell of a run, with the evidence for it and what to try next."""

    kind: str
    id: str  # the cell's id
    evidence: str
    next_step: str


class Duel(BaseSchema):
    """The live pairs that --settle measured between two cells, to decide which is faster.

    The outcome, the speed-up and its interval are those of the first cell relative to the second.
    """

    first: str  # a cell's id, as is `second`
    second: str
    metric: str
    outcome: Outcome = "too_close"
    speed_up: float | None = None
    interval: tuple[float, float] | None = None
    log_ratios: list[float] = []  # one for each pair
    looks: int = 0  # how often the outcome was tested; each test spends some of the 5% chance of a false winner


class Run(BaseSchema):
    """The contents of a run file: the request, the system, and a result for each cell that has finished."""

    format: int = FORMAT
    run_id: str
    started_at: str | None = None
    finished_at: str | None = None
    tag: str | None = None
    commit: str | None = None  # the git commit of the working folder
    has_local_changes: bool | None = None  # files that git tracks there had uncommitted changes
    is_baseline: bool | None = None  # written by --save-baseline, with only what the gate reads
    paired_with: str | None = None  # the id of the run that holds the other side of live pairs
    system: System = Field(default_factory=System)
    config: dict[str, Any] = {}  # the resolved request
    working_folder: str | None = None  # where the run was started; the relative paths in `config` begin there
    export_pending: bool | None = None  # --resume would make the export that `config` names
    findings: list[Finding] = []
    pending: list[Cell] = []  # the cells that --resume would measure
    contenders: list[Cell] = []  # the cells that --resume with --settle would compare in live pairs
    duels: list[Duel] = []
    tuning: Tuning | None = None  # the search of --tune
    results: list[Result] = []

    def resolve_config_path(self, path: str) -> str:
        """Return a path from the run's config in a form that is valid in the current working folder."""
        if self.working_folder is None or self.working_folder == working_folder():
            return path
        return os.path.join(self.working_folder, os.path.expanduser(path))


class HistoryEntry(Result):
    """One line of history.jsonl: a result without its samples, with fields copied from its `Run` and `System`."""

    format: int = FORMAT
    run_id: str
    time: str
    tag: str | None = None
    commit: str | None = None
    has_local_changes: bool | None = None
    given_name: str | None = None
    paired_with: str | None = None
    machine: str | None = None
    machine_name: str | None = None
    system: System = Field(default_factory=System)
