"""The Python API: running, planning and loading, and benchmarking a model that is held in memory."""

import json
import os
import subprocess
import sys

from veribench import api
from veribench.core.common.errors import UsageError

import pytest

from helpers import TOY

QUICK = {"device": "cpu", "rounds": 1, "warmup": 1, "iterations": 2}


class MyVariant:
    def prepare(self, model):
        return model


def test_run_plan_load_and_dataframe(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run = api.run(script=TOY, batch_size=[1, 2], rounds=1, iterations=2, tag="mine")
    assert api.dataframe(run)[["batch_size", "status"]].values.tolist() == [[1, "PASS"], [2, "PASS"]]
    assert api.load("mine").results == run.results
    assert capsys.readouterr() == ("", "")
    (cell,) = api.plan(model="resnet18", framework="pytorch", batch_size=1, precision="fp32", variant=MyVariant)
    assert (cell.spec.variant, cell.spec.variant_source) == ("MyVariant", f"{__file__}:MyVariant")
    with pytest.raises(api.UsageError, match="Did you mean rounds"):
        api.plan(round=3)


def test_the_api_leaves_the_callers_environment_alone(tmp_path):
    program = (
        "import os; os.environ.clear(); os.environ['YOLO_OFFLINE'] = 'false'; before = dict(os.environ); "
        "from veribench import api; import veribench.benchmarks.plugin; api.plan(preset='quick', downloads='none'); "
        "assert os.environ == before, os.environ"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr == ""


NOTEBOOK = """
import torch
from veribench import api

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.drop = torch.nn.Linear(8, 3), torch.nn.Dropout()

    def forward(self, x, scale):
        return self.drop(self.layer(x)) * scale

net = Net()
inputs = {"scale": torch.ones(1), "x": torch.randn(4, 8)}
settings = dict(batch_axis=0, framework=["pytorch", "onnx"], device="cpu", rounds=1, warmup=1, iterations=2)
run = api.run(model=net, inputs=dict(reversed(inputs.items())), **settings)
assert net.training
run
"""


@pytest.mark.model
def test_a_model_from_a_notebook_is_measured_in_workers_and_shown_as_a_table():
    shell = (
        "import sys, json, os; from IPython import InteractiveShell; shell = InteractiveShell(); "
        "shell.display_formatter.active_types = ['text/html']; run = shell.run_cell(sys.argv[1]).result; "
        "print(json.dumps([os.getpid(), run.to_dict(), shell.display_formatter.format(run)[0]['text/html']]))"
    )
    printed = subprocess.check_output([sys.executable, "-c", shell, NOTEBOOK], env=os.environ | {"IPYTHONDIR": "."})
    pid, run, html = json.loads(printed.splitlines()[-1])
    told = [(r["model"], r["status"], r["batch_size"], r["check_level"]) for r in run["results"]]
    assert told == [("Net", "PASS", 4, "finite"), ("Net", "PASS", 4, "parity")]
    assert pid not in [result["rounds"][0]["pid"] for result in run["results"]]
    assert "Inputs: x 4x8, scale 1" in html


@pytest.mark.model
def test_an_in_memory_model_runs_at_any_batch_size_and_keeps_its_id_between_runs():
    import torch

    net = torch.nn.Sequential(torch.nn.Conv1d(2, 2, 3))
    first, second = (api.run(model=net, inputs=torch.randn(3, 2, 9), batch_size=[1, 8], **QUICK) for _ in range(2))
    assert [result.inputs[0].shape for result in first.results] == [[1, 2, 9], [8, 2, 9]]
    assert len({(r.id, r.workload, r.weights_digest) for run in (first, second) for r in run.results}) == 2
    net.generator = (number for number in range(3))
    with pytest.raises(UsageError, match="cannot be copied to a worker"):
        api.plan(model=net, inputs=torch.ones(1, 2, 9))
