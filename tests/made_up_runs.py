"""Small made-up results and runs that the tests of the gate and the reports share."""

from veribench.core.analysis.gate.stored_runs import GateSettings, compare_runs
from veribench.core.schema import CustomMetricInfo, Headline, Round, Spec
from veribench.core.schema.cell_id import cell_id

from simulate import result, run

QUIET = [30, 30.1, 29.9]
NOISY = [25, 30, 41]
FRAMES_PER_SECOND = Headline(unit="frames/s")


def scaled(medians, factor):
    return [median * factor for median in medians]


def result_on(device, batch=1, model="m", precision="fp32", ms=QUIET):
    spec = Spec(framework="pytorch", model=model, device=device, batch_size=batch, precision=precision)
    return result(cell_id(spec), ms, spec=spec, **spec.axes())


def verdict_on(before, after, history=(), **gate):
    (cell,) = compare_runs(run(before), run(after), GateSettings(**gate), history).cells
    return cell


def run_that_records(value, name="top1_percent", direction=None):
    return run(result("c", QUIET, metrics={name: value}, recorded={name: CustomMetricInfo(direction=direction)}))


def skewed_result(ms, framework="onnx", memory_gb=0.1, source="m", **fields):
    """Return a result whose mean is ten times its median."""
    spec = Spec(model="m", source=source, framework=framework, batch_size=1)
    memory = {"peak_host_memory_gb": memory_gb}
    rounds = [Round(samples_ms=[ms * f, ms * f, 28 * ms * f], memory=memory) for f in (1 / 1.01, 1, 1.01)]
    metrics = {"throughput": 100 / ms, "latency_p50_ms": ms, "cv_percent": 135} | memory
    settings = {"spec": spec, "rounds": rounds, "metrics": metrics, "headline": FRAMES_PER_SECOND} | spec.axes()
    return result(cell_id(spec), [], **settings | fields)
