"""The benchmark command: its help, exit codes and bad arguments, and running it from an installed wheel."""

import os
import shutil
import subprocess
import sys

from veribench import benchmark
from veribench.benchmark import main

import pytest

from helpers import BRIEF, ROOT, TOY, linux_only, plan, posix_only, strict_json

LATIN = os.fsdecode(b"caf\xe9") if os.name == "posix" else "caf\udce9"
NESTED = "[" * 300 + "]" * 300


def test_the_short_help_names_every_flag_that_the_long_one_explains(capsys):
    texts = []
    for flag in ("--help", "--help-all"):
        with pytest.raises(SystemExit):
            main([flag])
        texts.append(capsys.readouterr().out)
    short, whole = ({word.strip(",;)") for word in text.split() if word.startswith("--")} for text in texts)
    assert short == whole and texts[0].count("\n") < 0.6 * texts[1].count("\n")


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


def test_a_dry_run_writes_nothing(bench):
    folders = {name: bench.cwd / name for name in ("VERIBENCH_CACHE", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME")}
    outcome = bench("--preset", "quick", "--dry-run", "--json", env=folders | {"VERIBENCH_DOWNLOADS": "hub"})
    shown = strict_json(outcome.out)
    assert [cell["status"] for cell in shown["cells"]] == ["RUN"] * 4
    assert shown["downloads"] == [{"name": "timm/resnet18.a1_in1k", "size_gb": 0.047}]
    assert list(bench.cwd.iterdir()) == []


def test_the_parent_imports_no_runtime(tmp_path):
    program = (
        "import sys; from veribench.benchmark import main; "
        f"main(['--list-benchmarks']); main(['--preset', 'full', '--dry-run']); main(['--script', {str(TOY)!r}]); "
        "assert not {'torch', 'onnxruntime', 'transformers', 'ruptures', 'scipy.stats', 'pandas'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "vit_b_16" in done.stdout


def test_exit_code_is_3_when_everything_is_skipped(bench):
    outcome = bench.toy("--fault skip")
    assert (outcome.code, outcome.result["reason"]) == (3, "no widget here")


def test_an_unusable_output_folder_is_refused_before_measuring(bench):
    (bench.cwd / "file").touch()
    outcome = bench.toy("", "--output-dir", "file/results")
    assert outcome.code == 2
    assert "cannot write to file" in outcome.err
    assert not (bench.cwd / "loads").exists()


@posix_only
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--tag", LATIN], r"the tag caf\xe9 is not UTF-8"),
        (["--script", f"{LATIN}/toy.py"], r"caf\xe9/toy.py is not UTF-8"),
        (["--script-args", f"--fault {LATIN}"], r"caf\xe9 is not UTF-8"),
        (["--script", "x" * 300], "File name too long"),
        (["--config", f"{'x' * 300}.yaml"], "File name too long"),
        (["--output-dir", "x" * 300], "File name too long"),
        (["--python", "x" * 300], "is not a Python interpreter"),
        (["--rounds", "9" * 400], "over the limit of 1,000,000,000"),
        (["--set", f"rounds={'9' * 400}"], "less than or equal to 1000000000"),
        (["--min-time", "1e308"], "less than or equal to 1000000000"),
        (["--set", f"kwargs.a={NESTED}"], "nested over 32 levels"),
        (["--set", f"kwargs.a={'[' * 50_000}"], "nested over 32 levels"),
        (["--set", f"kwargs{'.a' * 2000}=1"], "nested over 32 levels"),
        (["--script", "/dev/zero"], "is not a file of under 20 MB"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_bad_arguments_exit_with_code_2_and_name_the_cause(capsys, words, cause):
    if sys.platform == "linux":
        os.mkdir(LATIN)
        shutil.copy(TOY, LATIN)
    try:
        code = benchmark.main(["--script", str(TOY), *words])
    except SystemExit as refused:  # by argparse
        code = refused.code
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert (code, cause in last_line, "unexpected" in last_line) == (2, True, False), last_line


@linux_only
def test_a_folder_with_a_latin_1_name_can_hold_results_but_not_a_model(bench):
    (folder := bench.cwd / LATIN).mkdir()
    assert (bench.toy("", "--output-dir", folder).code, len(list(folder.glob("run_*")))) == (0, 4)
    shutil.copy(TOY, folder)
    bench.cwd = folder
    outcome = bench("--script", "toy.py")
    assert (outcome.code, r"caf\xe9/toy.py is not UTF-8" in outcome.err) == (2, True)


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "benchmark_results", "*.egg-info", "build"))
    install = ["install", "-q", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site", source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    def files(root):
        found = (path for name in ("benchmarks", "core", "data", "utils") for path in (root / name).rglob("*.*"))
        return {path.relative_to(root) for path in found if path.suffix not in (".pyc", ".jpg")}

    assert files(tmp_path / "site" / "veribench") == files(source)
    program = (
        "import sys; sys.path.insert(0, 'site'); from veribench import benchmark; "
        "assert 'site' in benchmark.__file__; sys.exit(benchmark.main())"
    )
    subprocess.run([sys.executable, "-c", program, "--script", TOY, *BRIEF], cwd=tmp_path, check=True)
    assert len(list(tmp_path.glob("benchmark_results/run_*"))) >= 3
