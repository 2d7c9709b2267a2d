"""Declares the workload. Veribench's parent process imports this module, so it must not import a runtime."""

from veribench.benchmarks.plugin import Defaults, Workload

SMOOTHING = Workload(
    summary="A moving average over a noisy signal",
    task="veribench_smoothing.task:Smoothing",
    params={"length": 4096, "window": 5},
    models={"smoother-small": {}, "smoother-wide": {"params": {"window": 65}}},
    cpu=Defaults(precisions=["fp32"], batch_sizes=[1, 8]),
    data=["arrays"],
    optimisable=True,
)
