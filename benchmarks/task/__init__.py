"""`Task`, the base class of a workload, and everything else that a workload's module imports.

A task holds a model, its inputs and its right answer, and knows nothing of the runtime that executes it.
"""

from veribench.benchmarks.base.state import Arrays, State
from veribench.benchmarks.task.data import TaskData
from veribench.benchmarks.task.export import TaskExport
from veribench.benchmarks.task.reference import TaskReference
from veribench.benchmarks.task.task import Rerun, Task
from veribench.core.harness import Validator

__all__ = ["Arrays", "Rerun", "State", "Task", "TaskData", "TaskExport", "TaskReference", "Validator"]
