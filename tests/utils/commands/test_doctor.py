"""The checks of --doctor, with the real runtimes."""

import json
import shutil
import sys

import pytest

from fake_servers import FakeOllama, serving
from helpers import lacking

pytestmark = pytest.mark.server


def checks_of(outcome):
    assert outcome.code == 0, outcome.err
    return {each["runtime"]: each for each in json.loads(outcome.out)["checks"] if each.get("device") in ("cpu", None)}


def test_the_doctor_computes_on_each_runtime_and_downloads_nothing(bench, tmp_path):
    if not shutil.which("llama-server"):
        lacking("needs llama-server")
    outcome = bench("--doctor", "--json", env={"HF_HOME": tmp_path / "hub", "TORCH_HOME": tmp_path / "torch"})
    checks = checks_of(outcome)
    assert {checks[name]["state"] for name in ("PyTorch", "ONNX Runtime, CPU", "OpenVINO", "llama.cpp")} == {"computes"}
    assert (checks["Ollama"]["state"], "`ollama serve`" in checks["Ollama"]["detail"]) == ("absent", True)
    assert (list(tmp_path.iterdir()), sys.prefix in outcome.out) == ([], False)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell")
def test_a_runtime_that_is_installed_but_broken_is_reported(bench, tmp_path):
    (broken := tmp_path / "llama-server").write_text("#!/bin/sh\necho 'libggml.so: cannot open' >&2; exit 127\n")
    broken.chmod(0o755)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open')")
    with serving(FakeOllama()) as server:
        env = {"PYTHONPATH": tmp_path / "site", "COLUMNS": 400, "OLLAMA_HOST": server.url}
        outcome = bench("--doctor", "--llama-server", broken, env=env)
    rows = {line.split("  ")[0]: line for line in outcome.out.splitlines()}
    assert "fails" in rows["PyTorch"] and "libcudnn.so.9" in rows["PyTorch"]
    assert "fails" in rows["llama.cpp"] and "libggml.so" in rows["llama.cpp"]
    assert "computes" in rows["Ollama"]
