"""Every workload parameter takes several values, in flags, in config files and in the API."""

import json
import subprocess
import sys
from pathlib import Path

from veribench import api
from veribench.core.analysis.ranking.rankings import rankings
from veribench.core.common.errors import UsageError
from veribench.core.schema import Spec
from veribench.utils.options.merge import json_schema, make_request
from veribench.utils.reports.charts import model_charts

import jsonschema
import pytest

import simulate
from helpers import BRIEF, ROOT, card, made_up_system, plan
from openai_mock import running
from tiny_models import built

BERT = "--model bert-base --framework pytorch --batch_size 1 --downloads all"
LLM = "--model HuggingFaceTB/SmolLM2-135M-Instruct --downloads all"


def params(command, system=None):
    return [cell.spec.params for cell in plan(command, system).cells]


def test_each_value_gives_the_cell_that_it_gives_alone():
    ids = [cell.id for cell in plan(f"{BERT} --seq_len 16 64 16").cells]
    assert ids == [f"pytorch/text_classification/inference/bert-base/eager/fp32/cpu/b1/seq_len={n}" for n in (16, 64)]
    assert [cell.id for cell in plan(f"{BERT} --seq_len 64").cells] == ids[1:]
    assert params(f'{BERT} --script-args "--seq_len 16 64"') == [{"seq_len": 16}, {"seq_len": 64}]


def test_two_parameters_give_every_combination_and_only_to_the_workloads_that_have_them():
    cells = plan(
        f"{LLM} --model resnet18 --framework pytorch --batch_size 1 --prompt_tokens 32 512 --max_tokens 4 8"
    ).cells
    found = [(cell.spec.params.get("prompt_tokens"), cell.spec.params.get("max_tokens")) for cell in cells]
    assert found == [(32, 4), (32, 8), (512, 4), (512, 8), (None, None)]


def test_a_switch_that_is_off_leaves_the_plain_cell():
    system, command = made_up_system(card()), "--model stable_diffusion_1_5 --downloads all --cpu_offload"
    assert params(f"{command} false true", system) == [{}, {"cpu_offload": True}]
    assert params(command, system) == [{"cpu_offload": True}]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{BERT} --seq_len 16 0", "--seq_len"),
        (f"{BERT} --seq_len 16,64", "'16,64'"),
        (f"{LLM} --max_tokens 8 1", "2 or more"),
        ("--model stable_diffusion_1_5 --cpu_offload maybe", "neither true nor false"),
        (f"{LLM} --prompt_tokens {{0}} --max_tokens {{0}}".format(" ".join(map(str, range(2, 402)))), "160,000 cells"),
    ],
    ids=["zero", "commas", "one token", "switch", "too many"],
)
def test_a_wrong_value_is_named(command, message):
    with pytest.raises(UsageError, match=message):
        plan(command)


@pytest.mark.parametrize("values", ["[16, 64]", "16, 64", "16 64", "['16', 64]", "\n  - 16\n  - 64"])
def test_a_config_names_a_parameter_as_its_flag_does(values):
    Path("c.yaml").write_text(f"seq-len: {values}")
    assert params(f"--config c.yaml {BERT}") == [{"seq_len": 16}, {"seq_len": 64}]


def test_a_flag_or_an_entry_overrides_only_the_parameter_that_it_names():
    models = [
        {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "name": "long", "prompt_tokens": 512},
    ]
    config = {"prompt_tokens": [8, 16], "max_tokens": 4, "batch_size": 1, "framework": "pytorch", "models": models}
    jsonschema.validate(config, json.loads(json_schema()))
    Path("c.json").write_text(json.dumps(config))

    def sizes(flags):
        return [(each["prompt_tokens"], each["max_tokens"]) for each in params(f"--config c.json {flags}")]

    assert sizes("") == [(8, 4), (16, 4), (512, 4)]
    assert sizes("--max_tokens 6") == [(8, 6), (16, 6), (512, 6)]
    assert sizes("--prompt_tokens 32") == [(32, 4), (32, 4)]
    assert sizes("--set prompt_tokens=[9] models.long.max_tokens=5") == [(9, 4), (512, 5)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seq_len": {"a": 1}}, "seq_len takes one value or a list"),
        ({"seq_len": [[1]]}, "seq_len takes one value or a list"),
        ({"seq_length": 1}, "Did you mean seq_len"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(UsageError, match=message):
        make_request(settings)


def test_the_api_takes_several_values():
    cells = api.plan(model="bert-base", framework="pytorch", batch_size=1, seq_len=range(16, 65, 48))
    assert [cell.spec.params for cell in cells] == [{"seq_len": 16}, {"seq_len": 64}]


def timed(framework, length, ms, reference):
    spec = Spec(
        framework=framework, model="m", source="m", batch_size=1, params={"seq_len": length}, reference=reference
    )
    return simulate.result(f"{framework}{length}", [ms] * 3, spec=spec, **spec.axes())


@pytest.mark.parametrize("reference", [None, "m"])
def test_sizes_are_drawn_against_each_other_and_never_ranked(reference):
    times = [("a", 64, 8), ("b", 64, 4), ("a", 16, 1), ("b", 16, 2)]
    results = [timed(*each, reference) for each in times]
    assert [[place.result.id for place in each.places] for each in rankings(results)] == [
        ["b64", "a64"],
        ["a16", "b16"],
    ]
    charts = {chart.title: chart for chart in model_charts(results)}
    points = [(mark.group[0], mark.position, round(mark.value)) for mark in charts["Speed against seq_len"].marks]
    assert points == [("a", 16, 1000), ("b", 16, 500), ("a", 64, 125), ("b", 64, 250)]
    assert len({mark.group for mark in charts["Speed against seq_len"].marks}) == 2
    assert [round(mark.value) for mark in charts["Speed, at seq_len=64"].marks] == [250, 125]


def test_a_server_gets_prompts_of_each_length(bench):
    with running(ttft_s=0.002, gap_s=0.0005) as mock:
        words = ["--prompt_tokens", 32, 128, "--max_tokens", 4, "--rounds", 1, "--iterations", 4]
        short, long = bench("--server", mock.url, *words).passed()
    assert [each["metrics"]["prompt_tokens"] for each in (short, long)] == pytest.approx([32, 128], abs=2)
    assert list(api.dataframe(api.load())["param_prompt_tokens"]) == [32, 128]


@pytest.mark.model
def test_each_length_is_timed_and_exported_and_one_that_is_too_long_is_skipped(bench):
    model = built("language") / "sentiment"
    words = ["--framework", "onnx", "--batch_size", 1, "--export", "out", *BRIEF]
    outcome = bench("--model", model, "--seq_len", 4096, 32, 64, *words)
    assert outcome.statuses == ["SKIP", "PASS", "PASS"], outcome.out
    assert [result["inputs"][0]["shape"] for result in outcome.results[1:]] == [[1, 32], [1, 64]]
    assert sorted(path.name for path in Path("out").glob("*/")) == ["sentiment-seq_len-32", "sentiment-seq_len-64"]
    assert "Speed against seq_len" in outcome.run_file.with_suffix(".html").read_text(encoding="utf-8")


@pytest.mark.model
def test_a_harness_that_runs_alone_takes_one_value():
    script = ROOT / "benchmarks" / "onnx" / "harness.py"
    words = ["--use-case", "text_classification", "--seq_len", "16", "64"]
    run = subprocess.run([sys.executable, script, *words], capture_output=True, text=True)
    assert (run.returncode, "--seq_len takes one value" in run.stderr) == (2, True)
