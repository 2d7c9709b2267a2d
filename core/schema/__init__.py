"""The types of what is requested, what a worker reports, and what is stored.

A run holds cells, a cell is measured in rounds, and a round holds samples. The types are defined by subject:

- `spec`: what is requested for a cell, with `axes` for its place in the matrix and `cell_id` for its id.
- `report`: what a worker reports for one round.
- `profile`: what explains a cell's speed.
- `run`: what a run file and a history line hold.
- `system`: the machine and the software that a run used.
- `quality` and `serving`: the parts of a result that come from the user's data, or from a load test.
- `tuning`: the trials and the outcome of a --tune search.
- `scores` and `replies`: what workers send to the parent besides their reports.

Some early files of format 1 lack a field, and hold its value only inside a message or an id. The validators named
`_upgrade_*` fill in those fields as a file is read. No other code parses a message or an id.
"""

from veribench.core.schema.axes import Axes, Mode, OptionalAxes, PositiveInt, Weights
from veribench.core.schema.base_models import BaseSchema, StrictSchema
from veribench.core.schema.options import Downloads, Isolation
from veribench.core.schema.profile import Operator, Profile
from veribench.core.schema.quality import CalibrationMethod, DataSet, NamedArray, Quality, QuantizationRecipe
from veribench.core.schema.report import (
    BatchCount,
    Check,
    CheckLevel,
    CustomMetricInfo,
    Direction,
    Figure,
    Headline,
    Milliseconds,
    Observations,
    Ran,
    Report,
    Round,
    Series,
    ShapeOrigin,
    TimedInput,
    Timings,
    ValuesOrigin,
)
from veribench.core.schema.run import FORMAT, Duel, Finding, HistoryEntry, Preparation, Result, Run, Status
from veribench.core.schema.serving import Capacity, Probe, Request, Tally
from veribench.core.schema.spec import (
    BATCH,
    RECIPE_KEYS,
    SERVING,
    SIZE_NAME,
    BatchAxis,
    Cell,
    Download,
    Input,
    Rate,
    RuntimeOptions,
    Spec,
    TypeName,
)
from veribench.core.schema.system import Cpu, Gpu, System, UnusedGpu

__all__ = [
    "BATCH",
    "FORMAT",
    "RECIPE_KEYS",
    "SERVING",
    "SIZE_NAME",
    "Axes",
    "BaseSchema",
    "BatchAxis",
    "BatchCount",
    "CalibrationMethod",
    "Capacity",
    "Cell",
    "Check",
    "CheckLevel",
    "Cpu",
    "CustomMetricInfo",
    "DataSet",
    "Direction",
    "Download",
    "Downloads",
    "Duel",
    "Figure",
    "Finding",
    "Gpu",
    "Headline",
    "HistoryEntry",
    "Input",
    "Isolation",
    "Milliseconds",
    "Mode",
    "NamedArray",
    "Observations",
    "Operator",
    "OptionalAxes",
    "PositiveInt",
    "Preparation",
    "Probe",
    "Profile",
    "Quality",
    "QuantizationRecipe",
    "Ran",
    "Rate",
    "Report",
    "Request",
    "Result",
    "Round",
    "Run",
    "RuntimeOptions",
    "Series",
    "ShapeOrigin",
    "Spec",
    "Status",
    "StrictSchema",
    "System",
    "Tally",
    "TimedInput",
    "Timings",
    "TypeName",
    "UnusedGpu",
    "ValuesOrigin",
    "Weights",
]
