"""Runs the onnx package's own test models: python tests/onnx_suite.py [--operators]

Each that a plain ONNX Runtime session runs on its test data must pass, and every other must get a reason.
`--operators` takes the package's generated test of each operator instead of its stored models.
"""

import json
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from veribench.core.process.environment import runtime_settings

ROOT = Path(__file__).parent.parent
# A model may take its process down, so the plain session gets one of its own.
PLAIN = """
import os, sys, pathlib, numpy, onnx, onnxruntime
from onnx import numpy_helper as helper

def read(value, file):
    kind, data = value.type.WhichOneof("value"), file.read_bytes()
    if kind == "sequence_type":
        return helper.to_list(onnx.SequenceProto.FromString(data))
    if kind == "optional_type":
        return helper.to_optional(onnx.OptionalProto.FromString(data))
    return helper.to_array(onnx.TensorProto.FromString(data))

for path in map(pathlib.Path, sys.stdin.read().splitlines()):
    if os.fork():
        os.wait()
        continue
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        declared = {value.name: value for value in onnx.load(path).graph.input}
        feed = {}
        for number, each in enumerate(session.get_inputs()):
            file = path.parent / "test_data_set_0" / f"input_{number}.pb"
            feed[each.name] = read(declared[each.name], file) if file.exists() else numpy.ones(each.shape, "f")
        session.run(None, feed)
        print(path, flush=True)
    finally:
        os._exit(0)
"""


def stored_models():
    import onnx

    return sorted((Path(onnx.__file__).parent / "backend" / "test" / "data").rglob("*.onnx"))


def operator_models(folder):
    import numpy as np
    import onnx
    from onnx import numpy_helper
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    for case in cases:
        (data := folder / case.name / "test_data_set_0").mkdir(parents=True, exist_ok=True)
        onnx.save(case.model, data.parent / "model.onnx")
        for side, values in zip(("input", "output"), case.data_sets[0], strict=True):
            for number, (value, declared) in enumerate(zip(values, getattr(case.model.graph, side), strict=False)):
                if declared.type.HasField("sequence_type"):
                    value = numpy_helper.from_list(value)
                elif declared.type.HasField("optional_type"):
                    value = numpy_helper.from_optional(value)
                elif not isinstance(value, onnx.TensorProto):
                    value = numpy_helper.from_array(np.asarray(value))
                (data / f"{side}_{number}.pb").write_bytes(value.SerializeToString())
    return sorted(folder.glob("*/model.onnx"))


def plainly_runnable(paths):
    printed = subprocess.run(
        [sys.executable, "-c", PLAIN], input="\n".join(map(str, paths)), text=True, capture_output=True
    )
    return set(printed.stdout.splitlines())


def measured(paths, folder):
    (config := folder / "suite.json").write_text(json.dumps({"models": list(map(str, paths))}))
    words = ["--rounds", "1", "--warmup", "1", "--iterations", "2", "--threads", "1", "--device", "cpu", "--json"]
    command = [sys.executable, ROOT / "benchmark.py", "--config", config, "--output-dir", folder, *words]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return {result["spec"]["source"]: result for result in json.loads(done.stdout)["results"]}


def faults(results, runnable):
    return {
        path: f"{result['status']} {result['reason']}"
        for path, result in results.items()
        if (path in runnable and result["status"] != "PASS")
        or (result["status"] != "PASS" and not result["reason"])
        or result.get("fault") in ("crash", "terminated", "no result")
    }


if __name__ == "__main__":
    import os

    os.environ.update(runtime_settings())
    with tempfile.TemporaryDirectory() as name:
        models = operator_models(Path(name) / "models") if "--operators" in sys.argv else stored_models()
        plain, found = plainly_runnable(models), measured(models, Path(name))
    for model, fault in faults(found, plain).items():
        print(Path(model).parent.name, fault)
    print(
        f"{len(models)} models, of which a plain session runs {len(plain)}:",
        Counter(r["status"] for r in found.values()),
    )
