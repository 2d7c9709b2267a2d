"""Starting and stopping llama-server and reading its log, with scripts that stand in for it."""

import os
import re
import sys

from veribench.benchmarks.llamacpp.inspection import WeightSizes, weight_placement
from veribench.benchmarks.llamacpp.server import start_server
from veribench.benchmarks.serving.client import Client
from veribench.benchmarks.serving.server_process import ServerProcess
from veribench.core.common.errors import Failure
from veribench.core.worker.faults import status_and_reason

import pytest

from helpers import is_gone, posix_only, wait_until


@pytest.mark.parametrize(
    ("log", "devices"),
    [
        ("offloaded 31/31 layers to GPU\n CPU_Mapped model buffer size = 136.40 MiB", {"cpu": 1}),
        (
            "offloaded 8/32 layers to GPU\n CPU model buffer size = 9.0 MiB\n CUDA1 model buffer size = 1.0 MiB",
            {"cpu": 0.75, "cuda:1": 0.25},
        ),
        (
            "offloaded 32/32 layers to GPU\n CUDA_Host model buffer size = 1.0 MiB\n"
            " MTL0_Mapped model buffer size = 9.0 MiB",
            {"mps": 1},
        ),
        ("CUDA0 model buffer size = 0.00 MiB", None),
        (
            "offloaded 49/49 layers to GPU\n CPU model buffer size = 7.5 MiB\n CUDA0 model buffer size = 2.5 MiB",
            {"cpu": 0.75, "cuda:0": 0.25},
        ),
    ],
)
def test_the_device_is_read_from_what_was_offloaded(log, devices):
    assert weight_placement(log)[0] == devices


@pytest.mark.parametrize(
    ("cpu_mib", "gpu_mib", "devices"),
    [
        (2000, 1000, {"cuda:0": 1}),
        (2000, 985, {"cuda:0": 1}),
        (2990, 250, {"cpu": 0.75, "cuda:0": 0.25}),
        (2020, 980, {"cpu": 0.02, "cuda:0": 0.98}),
    ],
    ids=["a large embedding", "unused layers", "experts in a mapped span", "one layer's experts"],
)
def test_offload_shares_follow_the_weight_sizes_in_the_file(cpu_mib, gpu_mib, devices):
    buffers = {"CPU_Mapped": cpu_mib, "CUDA0": gpu_mib}
    log = "offloaded 49/49 layers" + "".join(
        f"\n {name} model buffer size = {mib} MiB" for name, mib in buffers.items()
    )
    assert weight_placement(log, WeightSizes(1000 * 2**20 / 1e9, 2000 * 2**20 / 1e9))[0] == pytest.approx(devices)


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        (["cudaMalloc failed: out of memory", "error loading model: no buffer"], "OOM: it exited with code 1 while"),
        (["vk::Device::allocateMemory: ErrorOutOfDeviceMemory"], "OOM: "),
        (["failed to allocate 9 MiB of pinned memory: out of memory", "error loading model: odd"], "it exited"),
        (["error loading model: unknown model architecture: 'x'"], "starting: error loading model: unknown model"),
    ],
)
def test_a_server_that_does_not_start_gives_its_own_cause(lines, reason):
    log = "\n".join(["ggml_cuda_init: failed to find NCCL", *lines, "main: exiting due to model loading error"])
    server = ServerProcess([sys.executable, "-S", "-c", f"raise SystemExit({log!r})"])
    with pytest.raises(Failure) as raised:
        server.wait_until_ready(Client("it", os.environ["OLLAMA_HOST"], 1), "/health", 60)
    server.stop()
    told = status_and_reason(raised.value)[1]
    assert reason in told and told.startswith("OOM") == reason.startswith("OOM")


CRASHING_SERVER = """
import http.server, os, pathlib, signal, sys
with open("starts", "a") as starts:
    print(os.getpid(), file=starts)
logs = sys.argv[1].split("|")
log = logs[min(len(pathlib.Path("starts").read_text().split()), len(logs)) - 1]
if log == "ready":
    pathlib.Path("health").write_text("{}")
    http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), http.server.SimpleHTTPRequestHandler).serve_forever()
print(log, flush=True)
os.kill(os.getpid(), signal.SIGSEGV)
"""


@posix_only
@pytest.mark.parametrize(
    ("logs", "starts", "reason"),
    [
        ("failed to allocate 9 GB", 1, "OOM: llama-server .* while starting: failed to allocate 9 GB"),
        ("loading|failed to find NCCL|failed to allocate 9 GB", 3, "OOM: llama-server .*: failed to allocate 9 GB"),
        ("loading", 5, "llama-server was ended by a signal .* while starting; its last line was: loading"),
        ("loading|ready", 2, "llama-server was ended by a signal .* while starting; its last line was: loading"),
    ],
    ids=["logged at once", "logged later", "never logged", "no second crash"],
)
def test_a_crash_whose_cause_was_not_logged_is_repeated_to_find_it(tmp_path, logs, starts, reason):
    with pytest.raises(Failure) as raised:
        start_server([sys.executable, "-S", "-c", CRASHING_SERVER, logs], 60)
    assert re.fullmatch(reason, status_and_reason(raised.value)[1])
    assert [is_gone(int(pid)) for pid in (tmp_path / "starts").read_text().split()] == [True] * starts


def test_a_server_behind_a_launcher_is_measured_and_stopped():
    real = "import os, time; held = b'x' * 200_000_000; print(os.getpid(), flush=True); time.sleep(60)"
    launcher = f"import subprocess, sys; subprocess.run([sys.executable, '-S', '-c', {real!r}])"
    server = ServerProcess([sys.executable, "-S", "-c", launcher])
    try:
        wait_until(lambda: server.log.read_text().endswith("\n"))
        pid, memory_gb = int(server.log.read_text()), server.peak_memory_gb()
    finally:
        server.stop()
    assert 0.2 < memory_gb < 0.3
    wait_until(lambda: is_gone(pid), 20)
