"""Text generation without a real model: the definitions, and servers that misbehave."""

import contextlib
import os
import re
import sys

from veribench.benchmarks.llamacpp.inspection import WeightSizes, weight_placement
from veribench.benchmarks.llamacpp.server import start_server
from veribench.benchmarks.ollama.api import connect
from veribench.benchmarks.ollama.text_generation import OllamaGeneration
from veribench.benchmarks.serving.client import Client
from veribench.benchmarks.serving.server_process import ServerProcess
from veribench.core.analysis.metrics.assemble import prefill_checks
from veribench.core.common.errors import Failure, Skip, UsageError
from veribench.core.common.notices import WarningKind
from veribench.core.harness import Generation, GenerationHarness
from veribench.core.schema import Ran, Report, Round, Series
from veribench.core.worker.faults import explain
from veribench.core.worker.runtime import Clock
from veribench.core.worker.sensors import Sensor

import pytest

from fake_servers import FakeOllama, serving
from helpers import (
    BRIEF,
    card,
    ending_of,
    is_gone,
    made_up_system,
    measure_here,
    measure_served,
    plan,
    posix_only,
    wait_until,
)

TINY = ["--model", "tiny:1b", "--script-args", "--prompt_tokens 40 --max_tokens 9", *BRIEF]


class Scripted(GenerationHarness):
    """100 ms to the first token, then 10, 10, 10 and 50."""

    wanted_tokens = (20, 5)
    load_model = prepare_inputs = validate_result = lambda *_: None

    def make_clock(self):
        class FakeClock(Clock):
            now = 0

            def start(self):
                return self.now

            def stop(self, started):
                return self.now - started

        return FakeClock()

    def run_step(self, model, inputs):
        timer = self.token_timer()
        for milliseconds in (100, 10, 10, 10, 50):
            self.clock.now += milliseconds
            timer.tick()
        return timer.generation(prompt_tokens=20)


def test_one_definition_of_each_figure():
    result = measure_here(Scripted, batch_size=8)
    names = ["ttft_ms", "prefill_tokens_per_sec", "decode_tokens_per_sec", "token_gap_p50_ms", "token_gap_p99_ms"]
    assert [result.metrics[name] for name in names] == [100, 8 * 20 / 0.1, 8 * 4 / 0.08, 10, 50]
    assert (result.metrics["prompt_tokens"], result.metrics["generated_tokens"]) == (20, 5)
    assert [name for name, figure in result.figures.items() if figure.gated] == ["decode_tokens_per_sec", "ttft_ms"]


@pytest.mark.parametrize(
    ("odd_one", "failed"),
    [((19, 5, 0), "prompt_length"), ((20, 4, 0), "reply_length"), ((20, 5, 19), "no_prompt_cache")],
)
def test_one_odd_request_in_the_middle_fails_the_cell(odd_one, failed):
    replies = [Generation(p, n, 1, 1, cached_tokens=c) for p, n, c in [(20, 5, 0)] * 2 + [odd_one] + [(20, 5, 0)] * 2]
    odd = type("Odd", (Scripted,), {"run_step": lambda *_: replies.pop(0)})
    assert measure_here(odd, iterations=3).reason.startswith(f"check failed: {failed}")


@pytest.mark.parametrize("was_loaded", [False, True])
def test_ollama_figures_prompts_and_unloading(bench, was_loaded):
    with serving(FakeOllama(loaded=was_loaded)) as server:
        (result,) = bench(*TINY, env={"OLLAMA_HOST": server.url}).passed()
    metrics, ran = result["metrics"], result["ran"]
    assert (metrics["ttft_ms"], metrics["prefill_tokens_per_sec"], metrics["decode_tokens_per_sec"]) == (80, 500, 100)
    assert (metrics["server_memory_gb"], metrics["server_device_memory_gb"]) == (4, 3)
    assert (ran["precision_shares"], ran["device_shares"]) == ({"q4_k": 0.75, "q6_k": 0.25}, {"gpu": 0.75, "cpu": 0.25})
    assert "partial offload: 25% of the model stayed on the CPU" in result["warnings"]
    timed = [
        body
        for path, body in server.requests
        if path == "/api/generate" and body.get("options", {}).get("num_predict") == 9
    ]
    assert len({body["prompt"].split()[0] for body in timed}) == len(timed) == 4
    assert {(body["raw"], body["truncate"]) for body in timed} == {(True, False)}
    assert server.loaded == was_loaded


def test_a_short_reply_is_computed_from_its_real_count(bench):
    with serving(FakeOllama("short")) as server:
        (result,) = bench(*TINY, env={"OLLAMA_HOST": server.url}).passed()
    assert (result["metrics"]["generated_tokens"], result["metrics"]["decode_tokens_per_sec"]) == (5, 100)
    assert "stopped early: 5 of 9 tokens; figures use the real count" in result["warnings"]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("die", "went away"),
        ("rubbish", "not a JSON object"),
        ("cut", "before it was done"),
        ("error", "HTTP 500"),
        ("one_token", "stopped after 1 token"),
    ],
)
def test_a_server_that_misbehaves_is_a_fail(ollama, fault, reason):
    status, told = ending_of(ollama(fault=fault)[1])
    assert (status, reason in told) == ("FAIL", True), told


def test_a_server_that_stalls_is_a_timeout(bench):
    with serving(FakeOllama("stall")) as server:
        result = bench(*TINY, "--timeout", 5, env={"OLLAMA_HOST": server.url}).result
    assert (result["status"], "timeout" in result["reason"]) == ("FAIL", True), result["reason"]


def test_a_model_is_pulled_only_when_asked(bench):
    with serving(FakeOllama(pulled=False)) as server:
        env = {"OLLAMA_HOST": server.url, "VERIBENCH_DOWNLOADS": "all"}
        assert "run `ollama pull tiny:1b`" in bench(*TINY, env=env).result["reason"]
        assert not server.pulled
        assert bench(*TINY, "--pull", env=env).passed()


@pytest.mark.parametrize(
    ("setting", "url"),
    [
        ("", "http://127.0.0.1:11434"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":9", "http://127.0.0.1:9"),
        ("[::1]:9", "http://[::1]:9"),
        ("::1", "http://[::1]:11434"),
        ("::", "http://[::1]:11434"),
        ("http://fd00::2/base", "http://[fd00::2]:80/base"),
        ("me:p%40ss@[::1]:9", "http://[::1]:9"),
        ("https://ollama.example/base/", "https://ollama.example:443/base"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(monkeypatch, setting, url):
    monkeypatch.setenv("OLLAMA_HOST", setting)
    assert connect().url == url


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
def test_llama_cpp_device_is_what_was_really_offloaded(log, devices):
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
def test_offload_is_judged_by_the_files_own_bytes(cpu_mib, gpu_mib, devices):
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
    told = explain(raised.value)[1]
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
def test_a_crash_that_loses_its_cause_is_repeated_to_learn_it(tmp_path, logs, starts, reason):
    with pytest.raises(Failure) as raised:
        start_server([sys.executable, "-S", "-c", CRASHING_SERVER, logs], 60)
    assert re.fullmatch(reason, explain(raised.value)[1])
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


@pytest.fixture
def ollama(monkeypatch):
    """Starts a fake, and gives it with a way of measuring it from this process."""
    with contextlib.ExitStack() as stack:

        def start(**options):
            server = stack.enter_context(serving(FakeOllama(**options)))
            monkeypatch.setenv("OLLAMA_HOST", server.url)

            def measure(source="tiny:1b", params=(), **spec):
                params = {"prompt_tokens": 40, "max_tokens": 9, **dict(params)}
                return measure_served(OllamaGeneration, source=source, params=params, **spec)

            return server, measure

        yield start


def test_no_prompt_repeats_in_any_round_or_run(ollama):
    server, measure = ollama()
    results = [measure(rounds=2, iterations=30) for _ in range(2)]
    assert len({tuple(words[:8]) for words in server.prompts}) == len(server.prompts) > 2 * 52
    assert [(each.status, each.metrics["ttft_ms"]) for each in results] == [("PASS", pytest.approx(80, rel=0.05))] * 2


def test_a_prompt_too_short_to_be_new_each_time_is_warned_of(ollama):
    measure = ollama()[1]
    short, enough = (measure(params={"prompt_tokens": tokens}) for tokens in (7, 8))
    assert "--prompt_tokens 8 or more" in short.warning_of(WarningKind.PROMPTS_REUSED)
    assert (enough.status, enough.warning_of(WarningKind.PROMPTS_REUSED)) == ("PASS", None)


def test_a_prefill_that_falls_from_round_to_round_fails(ollama):
    result = ollama(fault="reuses_all")[1](rounds=3)
    assert result.reason.startswith("check failed: steady_prefill (the first token took 80 ms, and at the least 2 ms")


def test_a_machine_that_slows_down_is_not_taken_for_a_cache():
    def report(slowness):
        series = {"ttft": Series(samples_ms=[80 * slowness]), "decode_step": Series(samples_ms=[10 * slowness])}
        return Report(use_case="text_generation", ran=Ran(server="s"), round=Round(series=series))

    assert [check.passed for check in prefill_checks([report(9), report(1)])] == [True]


def test_drafting_is_off_unless_it_is_asked_for(ollama):
    measure = ollama(has_a_draft=True)[1]
    plain, asked = measure(), measure(params={"draft_tokens": 3})
    assert [(each.ran.draft_tokens, each.headline_value) for each in (plain, asked)] == [(0, 100), (3, 400)]
    assert "turned off" in plain.warning_of(WarningKind.SPECULATIVE) and plain.workload != asked.workload
    measure = ollama()[1]
    assert measure().ran.draft_tokens is None
    with pytest.raises(Skip, match="has no draft model"):
        measure(params={"draft_tokens": 3})


@pytest.mark.parametrize("name", ["library/tiny:1b", "registry.ollama.ai/library/Tiny:1b"])
def test_a_models_long_name_is_the_same_model(ollama, name):
    server, measure = ollama(pulled=False)
    assert measure(name, pull=True).ran.device == "gpu"
    assert not plan(["--model", name]).cells[0].skip and not server.loaded
    with pytest.raises(Skip, match="was pulled, but the server does not list it"):
        measure("other:1b", pull=True)


def test_a_prompt_past_the_context_is_a_skip(ollama):
    with pytest.raises(Skip, match="context holds 2048 tokens; lower --prompt_tokens"):
        ollama()[1](params={"prompt_tokens": 2040})


def test_a_login_in_ollama_host_is_sent_and_never_kept(bench):
    with serving(FakeOllama("error")) as server:
        outcome = bench(
            *TINY, env={"OLLAMA_HOST": server.url.replace("//", "//me:hunter22@"), "VERIBENCH_API_KEY": "key!"}
        )
    assert server.logins == {"Basic bWU6aHVudGVyMjI="}
    kept = [path.read_text(errors="replace") for path in bench.folder.rglob("*") if path.is_file()]
    assert "hunter22" not in "".join([outcome.out, outcome.err, *kept])


@pytest.mark.parametrize(
    ("version", "cards", "device", "skip"),
    [
        ("0.33.0", 2, "cuda:1", None),
        ("0.24.0", 2, "cuda:1", "cannot be told which GPU"),
        ("0.24.0", 1, "cuda:0", None),
        ("0.33.0", 1, "cuda:1", "there is no cuda:1"),
    ],
)
def test_a_card_is_planned_only_where_ollama_can_be_told_of_it(ollama, version, cards, device, skip):
    ollama(version=version)
    (cell,) = plan(f"--model tiny:1b --device {device}", made_up_system(*map(card, range(cards)))).cells
    assert skip in cell.skip if skip else not cell.skip


def test_another_cards_power_is_not_the_models(ollama, monkeypatch):
    class Card(Sensor):
        used = 3.2e9

        def memory_used(self):
            return self.used

        def state(self):
            return {"gpu_clock_mhz": 1}

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("veribench.core.worker.round.sensor_for", lambda *_, **__: Card())
    server, measure = ollama()
    result = measure(device="cuda:1", gpu_locator="x")
    assert (result.status, result.rounds[0].device_state["gpu_clock_mhz"]) == ("PASS", 1)
    assert {body["options"]["main_gpu"] for _, body in server.requests if body and "options" in body} == {1}
    Card.used = 0.4e9
    with pytest.raises(Skip, match="only 400 MB is in use on cuda:1, so it is on another GPU"):
        measure(device="cuda:1", gpu_locator="x")
    result = measure(gpu_locator="x")
    assert result.warning_of(WarningKind.OTHER_DEVICE) and not result.rounds[0].device_state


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
