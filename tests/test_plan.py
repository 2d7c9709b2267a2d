"""From flags to cells."""

import subprocess
import sys

from veribench.core.common.errors import UsageError
from veribench.utils.models import hub

import pytest

from helpers import ROOT, TOY, card, made_up_system, plan, strict_json

RANDOM = "--model resnet18 --weights random"


def test_the_quick_preset():
    assert [cell.id for cell in plan("--preset quick").cells] == [
        f"{framework}/classification/inference/resnet18/eager/fp32/cpu/b{batch}"
        for framework in ("pytorch", "onnx")
        for batch in (1, 4)
    ]


def test_defaults_follow_the_best_device():
    cells = plan(RANDOM, made_up_system(card(0, 8), card(1, 80))).cells
    assert {cell.spec.device for cell in cells} == {"cuda:1"}
    assert {cell.spec.batch_size for cell in cells} == {1, 16, 64}
    assert {(cell.spec.framework, cell.spec.precision) for cell in cells} == {
        *(("pytorch", name) for name in ("fp32", "fp16", "bf16")),
        *(("onnx", name) for name in ("fp32", "fp16")),
    }


def test_ids_are_unique_and_hold_nothing_of_this_machine():
    command = f"{RANDOM} --framework pytorch --precision fp32 fp32 --batch-size 1 --device cuda:1 cuda --threads 2"
    stem = "pytorch/classification/inference/resnet18/eager/fp32/cuda/b1/weights=random/threads=2"
    assert [cell.id for cell in plan(command, made_up_system(card(0), card(1))).cells] == [stem, f"{stem}#2"]
    (cell,) = plan(["--script", TOY, "--script-args", "--data /some/where/x.npy"]).cells
    assert cell.id == "python/toy/inference/toy/eager/fp32/cpu/b1/args=--data x.npy"


@pytest.mark.parametrize(
    ("flags", "system", "reason"),
    [
        ("--precision tf32", made_up_system(), "tf32 needs"),
        ("--precision tf32 --device cpu", made_up_system(), "tf32 needs"),
        ("--precision fp16", made_up_system(), "no native fp16"),
        ("--precision mixed_bf16 --framework pytorch", made_up_system(), "no native bf16"),
        ("--precision bf16 --framework pytorch", made_up_system(card(precisions=["fp32"])), "no native bf16"),
        ("--precision bf16 --framework onnx", made_up_system(card()), "is for PyTorch"),
        ("--device cuda:3", made_up_system(card()), "no device cuda:3 here"),
        ("--framework onnx", made_up_system(without=["onnxruntime-gpu"]), "pip install onnxruntime"),
        ("--framework onnx --provider vitisai", made_up_system(), "has no VitisAIExecutionProvider"),
        ("--framework onnx --provider CUDAA", made_up_system(), "Did you mean CUDA?"),
        ("--framework onnx --provider cuda", made_up_system(), "no device cuda:0"),
        ("--framework onnx --provider cuda --device cpu", made_up_system(card()), "does not run on cpu"),
    ],
)
def test_skips_are_planned(flags, system, reason):
    assert {reason in (cell.skip or "") for cell in plan(f"{RANDOM} {flags}", system).cells} == {True}


def test_half_precision_on_a_cpu_runs_when_native_or_demanded():
    command = f"{RANDOM} --framework pytorch --precision bf16 --batch_size 1"
    (native,) = plan(command, made_up_system(instruction_sets=["avx512_bf16"])).cells
    (demanded,) = plan(f"{command} --device cpu").cells
    assert (native.skip, native.warnings, demanded.skip) == (None, [], None)
    assert "no native bf16" in demanded.warnings[0]


def test_rocm_is_never_forked():
    assert {cell.forkable for cell in plan(RANDOM, made_up_system(card(backend="rocm"))).cells} == {False}


def test_downloads_are_listed_or_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(hub, "cached", lambda repo, **_: None)
    sizes = {item.name: item.size_gb for item in plan("--model resnet18 vgg11 --downloads all").downloads}
    assert (sizes["timm/resnet18.a1_in1k"], sizes["vgg11-8a719046.pth"]) == (0.047, 0.531)
    for command in ("--model vgg11 --downloads hub", "--model resnet18 --downloads none"):
        assert {"--weights random" in cell.skip for cell in plan(command).cells} == {True}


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
    ("words", "message"),
    [
        (["--batch_size", "0"], "not a whole number above 0"),
        (["--timeout", "nan"], "not a number above 0"),
        (["--device", "cude"], "Did you mean cuda"),
        (["--bach_size", "1"], "Did you mean --batch_size"),
    ],
)
def test_bad_flags_name_their_cause(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        plan(words)
    assert message in capsys.readouterr().err


def test_a_huge_matrix_is_refused_without_being_built():
    numbers = list(range(1, 3001))
    with pytest.raises(UsageError, match="18,000,000 cells"):
        plan(["--model", "resnet18", "--batch_size", *numbers, "--threads", *numbers])


def test_a_dry_run_writes_nothing(bench):
    folders = {name: bench.cwd / name for name in ("VERIBENCH_CACHE", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME")}
    outcome = bench("--preset", "quick", "--dry-run", "--json", env=folders | {"VERIBENCH_DOWNLOADS": "hub"})
    shown = strict_json(outcome.out)
    assert [cell["status"] for cell in shown["cells"]] == ["RUN"] * 4
    assert shown["downloads"] == [{"name": "timm/resnet18.a1_in1k", "size_gb": 0.047}]
    assert list(bench.cwd.iterdir()) == []


def test_the_fingerprint_holds_no_secret(bench):
    env = {"HF_TOKEN": "hunter2", "OMP_SECRET": "hunter2", "OMP_PROC_BIND": "false"}
    outcome = bench.toy("", env=env)
    system = outcome.run["system"]
    assert system["environment"]["OMP_PROC_BIND"] == "false"
    assert {"torch", "numpy", "veribench"} <= system["libraries"].keys()
    assert not [path for path in bench.folder.rglob("*.*") if "hunter2" in path.read_text(encoding="utf-8")]


def test_the_parent_imports_no_runtime(tmp_path):
    program = (
        "import sys; from veribench.benchmark import main; "
        f"main(['--list-benchmarks']); main(['--preset', 'full', '--dry-run']); main(['--script', {str(TOY)!r}]); "
        "assert not {'torch', 'onnxruntime', 'transformers', 'ruptures', 'scipy.stats', 'pandas'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "vit_b_16" in done.stdout


@pytest.mark.parametrize("framework", ["onnx", "openvino"])
def test_the_workers_of_other_runtimes_import_no_torch(framework):
    """It would add two seconds to every run, and such a worker would be taken for PyTorch's."""
    (cell,) = plan(f"{RANDOM} --framework {framework} --batch_size 1").cells
    program = f"import sys, {', '.join(cell.imports)}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_every_workload_in_the_registry_has_its_script():
    modules = {cell.module for cell in plan("--preset full", made_up_system(card())).cells}
    assert [name for name in modules if not ROOT.joinpath(*name.split(".")[1:]).with_suffix(".py").is_file()] == []


def skips(command, system=None, **room):
    return {cell.spec.model: cell.skip for cell in plan(f"--downloads all {command}", system, **room).cells}


@pytest.fixture
def nothing_cached(monkeypatch):
    monkeypatch.setattr(hub, "cached", lambda repo, **_: None)
    monkeypatch.setattr(hub, "has_token", lambda: False)


def test_the_default_matrix_fits_itself_to_the_machine(nothing_cached):
    on_a_cpu, on_a_small_gpu = skips(""), skips("", made_up_system(card(memory_gb=8)))
    assert [on_a_cpu[name] for name in ("resnet50", "yolo11s", "bert-base", "gemm_ops", "reduction_ops")] == [None] * 5
    assert "name it with --model" in on_a_cpu["stable_diffusion_1_5"]
    assert "needs about 44.4 GB of RAM, and 24.0 GB is free" in on_a_cpu["z_image_turbo"]
    assert on_a_small_gpu["stable_diffusion_1_5"] is None
    assert "18.6 GB of memory on cuda:0, and 8.0 GB is free" in on_a_small_gpu["flux_2_klein_4b"]
    assert "is gated: request access" in skips("", made_up_system(card()))["stable_diffusion_3_5_medium"]


@pytest.mark.parametrize(
    ("command", "system"),
    [
        ("--model stable_diffusion_1_5", made_up_system()),
        ("--model flux_2_klein_4b --skip-vram-check", made_up_system(card(memory_gb=8))),
        ("--model flux_2_klein_4b --script-args --cpu_offload", made_up_system(card(memory_gb=12))),
    ],
)
def test_what_does_not_fit_can_be_asked_for(nothing_cached, command, system):
    assert set(skips(command, system).values()) == {None}


def test_downloads_share_the_disk(nothing_cached):
    found = skips("--model flux_2_klein_4b z_image_turbo resnet50", made_up_system(card()), disk_gb=40)
    assert (found["flux_2_klein_4b"], found["resnet50"]) == (None, None)
    assert "needs 33.0 GB of disk for its download, and 24.0 GB would be free" in found["z_image_turbo"]


def test_training_and_the_large_models_are_in_the_full_preset():
    def training(command):
        cells = plan(command, made_up_system(card())).cells
        return {(c.spec.model, c.spec.precision, c.spec.batch_size) for c in cells if c.spec.mode == "training"}

    usual = {(model, precision, 32) for model in ("resnet50", "vit_b_16") for precision in ("fp32", "bf16")}
    assert (training(""), training("--mode training"), training("--preset full")) == (set(), usual, usual)
    assert {cell.spec.mode for cell in plan("--mode training").cells} == {"training"}
    assert "flux_1_dev" in skips("--preset full").keys() - skips("").keys()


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


def test_a_missing_extra_names_its_install_command():
    assert (
        "Run `pip install ultralytics`" in skips("--model yolov8n", made_up_system(without=["ultralytics"]))["yolov8n"]
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "is empty"), (b"version https://git-lfs.github", "LFS pointer"), (b"PK\3\4", "truncated")],
)
def test_a_broken_model_file_is_named(tmp_path, content, cause):
    (tmp_path / "best.pt").write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        plan(["--model", tmp_path / "best.pt"])
