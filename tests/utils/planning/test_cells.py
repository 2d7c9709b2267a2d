"""The cells that presets, defaults and flags give, and the requests that are refused."""

import subprocess
import sys

from veribench.core.common.errors import UsageError

import pytest

from helpers import RANDOM_RESNET, ROOT, TOY, card, made_up_system, plan, planned_skips


def test_the_quick_preset_has_four_resnet18_cells():
    assert [cell.id for cell in plan("--preset quick").cells] == [
        f"{framework}/classification/inference/resnet18/eager/fp32/cpu/b{batch}"
        for framework in ("pytorch", "onnx")
        for batch in (1, 4)
    ]


def test_defaults_follow_the_best_device():
    cells = plan(RANDOM_RESNET, made_up_system(card(0, 8), card(1, 80))).cells
    assert {cell.spec.device for cell in cells} == {"cuda:1"}
    assert {cell.spec.batch_size for cell in cells} == {1, 16, 64}
    assert {(cell.spec.framework, cell.spec.precision) for cell in cells} == {
        *(("pytorch", name) for name in ("fp32", "fp16", "bf16")),
        *(("onnx", name) for name in ("fp32", "fp16")),
    }


def test_default_language_models_follow_the_hardware():
    def chosen(system):
        cells = plan("--use-case text_generation --downloads all", system).cells
        assert {"`ollama serve`" in cell.skip for cell in cells if cell.spec.framework == "ollama"} == {True}
        return {(c.spec.model, c.spec.precision) for c in cells if c.spec.framework == "pytorch"}

    large = ["Qwen/Qwen3-1.7B", "Qwen/Qwen3-8B", "meta-llama/Llama-3.1-8B"]
    assert chosen(made_up_system()) == {("HuggingFaceTB/SmolLM2-135M-Instruct", "fp32")}
    assert chosen(made_up_system(card())) == {(name, "bf16") for name in large}
    assert chosen(made_up_system(card(precisions=["fp32", "fp16"]))) == {(name, "fp16") for name in large}
    cells = plan('--model Qwen/Qwen3-8B --script-args "--prompt_tokens 1024 --max_tokens 256"').cells
    assert cells[0].spec.params == {"prompt_tokens": 1024, "max_tokens": 256}


def test_training_and_the_large_models_are_in_the_full_preset():
    def training(command):
        cells = plan(command, made_up_system(card())).cells
        return {(c.spec.model, c.spec.precision, c.spec.batch_size) for c in cells if c.spec.mode == "training"}

    usual = {(model, precision, 32) for model in ("resnet50", "vit_b_16") for precision in ("fp32", "bf16")}
    assert (training(""), training("--mode training"), training("--preset full")) == (set(), usual, usual)
    assert {cell.spec.mode for cell in plan("--mode training").cells} == {"training"}
    assert "flux_1_dev" in planned_skips("--preset full").keys() - planned_skips("").keys()


def test_cell_ids_are_unique_and_machine_independent():
    command = (
        f"{RANDOM_RESNET} --framework pytorch --precision fp32 fp32 --batch-size 1 --device cuda:1 cuda --threads 2"
    )
    stem = "pytorch/classification/inference/resnet18/eager/fp32/cuda/b1/weights=random/threads=2"
    assert [cell.id for cell in plan(command, made_up_system(card(0), card(1))).cells] == [stem, f"{stem}#2"]
    (cell,) = plan(["--script", TOY, "--script-args", "--data /some/where/x.npy"]).cells
    assert cell.id == "python/toy/inference/toy/eager/fp32/cpu/b1/args=--data x.npy"


def test_kernels_run_only_in_precisions_that_mean_something():
    cells = plan("--model gpu_ops --precision fp32 tf32 fp16 bf16", made_up_system(card())).cells
    assert (len(cells), {cell.spec.batch_size for cell in cells}) == (20, {None})
    assert [(c.spec.model, c.spec.precision) for c in cells if c.skip] == [
        (name, "tf32") for name in ("memory_ops", "elementwise_ops", "reduction_ops")
    ]
    assert not any(cell.skip for cell in plan("--model gpu_ops", made_up_system(card())).cells)


def test_script_args_reach_only_the_workloads_that_take_them():
    cells = plan("--model resnet18 bert-base --framework pytorch --batch_size 1 --script-args '--seq-len 64'").cells
    assert [cell.spec.params for cell in cells] == [{}, {"seq_len": 64}]


def test_rocm_is_never_forked():
    assert {cell.forkable for cell in plan(RANDOM_RESNET, made_up_system(card(backend="rocm"))).cells} == {False}


@pytest.mark.parametrize("framework", ["onnx", "openvino"])
def test_the_workers_of_other_runtimes_import_no_torch(framework):
    """It would add two seconds to every run, and such a worker would be taken for PyTorch's."""
    (cell,) = plan(f"{RANDOM_RESNET} --framework {framework} --batch_size 1").cells
    program = f"import sys, {', '.join(cell.imports)}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_every_workload_in_the_registry_has_its_script():
    modules = {cell.module for cell in plan("--preset full", made_up_system(card())).cells}
    assert [name for name in modules if not ROOT.joinpath(*name.split(".")[1:]).with_suffix(".py").is_file()] == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--model resnet5O", "Did you mean resnet50"),
        ("--framework pytroch", "Did you mean pytorch"),
        ("--precision pf16", "Did you mean"),
        ("--use-case clasification", "Did you mean classification"),
        ("--preset quik", "Did you mean quick"),
        ("--weights randm", "Did you mean random"),
        ("--model missing/model.onnx", "no such file"),
        ("--model resnet18 --framework pytorch --provider cpu", "--provider applies to no cell"),
        ("--model resnet18 --script-args --cpu_offload", "--cpu_offload applies to no workload"),
        ("--model gpu_ops --batch_size 4", "--batch_size applies to no cell"),
        ("--model gpu_ops --framework onnx", "is a kernels model for pytorch"),
        ("--model bert-base --mode training", "has no cell with --mode training"),
        ("--model bert-base --script-args '--seq_len 0'", "not a whole number above 0"),
        ("--model resnet18 --iterations 5 --min-time 2", "no effect"),
        ("--script-args '\"'", "no closing quotation"),
    ],
)
def test_bad_requests_name_their_cause(command, message):
    with pytest.raises(UsageError, match=message):
        plan(command)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("--model qwen3:8b --precision fp16", "--precision applies to no cell"),
        ("--model qwen3:8b --script-args '--max_tokens 1'", "2 or more"),
        ("--model Qwen/Qwen3-8B --script-args '--gpu_layers 3'", "applies to no workload"),
        ("--model resnet18 --pull", "--pull applies to no cell"),
    ],
)
def test_options_that_would_be_ignored_are_errors(command, cause):
    with pytest.raises(UsageError, match=cause):
        plan(command)


def test_a_huge_matrix_is_refused_without_being_built():
    numbers = list(range(1, 3001))
    with pytest.raises(UsageError, match="18,000,000 cells"):
        plan(["--model", "resnet18", "--batch_size", *numbers, "--threads", *numbers])
