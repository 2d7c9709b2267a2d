"""Text generation on Ollama, against a fake server with known timings and faults."""

import contextlib

from veribench import api
from veribench.benchmarks.ollama.api import connect
from veribench.benchmarks.ollama.text_generation import OllamaGeneration
from veribench.core.common.errors import Skip
from veribench.core.common.notices import WarningKind
from veribench.core.worker.sensors import Sensor

import pytest

from fake_servers import FakeOllama, serving
from helpers import BRIEF, card, ending_of, made_up_system, measure_served, plan

TINY = ["--model", "tiny:1b", "--script-args", "--prompt_tokens 40 --max_tokens 9", *BRIEF]


@pytest.mark.parametrize("was_loaded", [False, True])
def test_metrics_are_right_prompts_are_unique_and_the_model_is_left_as_found(bench, was_loaded):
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


def test_a_short_reply_is_measured_by_its_real_token_count(bench):
    with serving(FakeOllama("short")) as server:
        (result,) = bench(*TINY, env={"OLLAMA_HOST": server.url}).passed()
    assert (result["metrics"]["generated_tokens"], result["metrics"]["decode_tokens_per_sec"]) == (5, 100)
    assert "stopped early: 5 of 9 tokens; figures use the real count" in result["warnings"]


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
def test_a_server_that_misbehaves_fails_the_cell(ollama, fault, reason):
    status, told = ending_of(ollama(fault=fault)[1])
    assert (status, reason in told) == ("FAIL", True), told


def test_a_server_that_stalls_times_out(bench):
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


def test_no_prompt_repeats_in_any_round_or_run(ollama):
    server, measure = ollama()
    results = [measure(rounds=2, iterations=30) for _ in range(2)]
    assert len({tuple(words[:8]) for words in server.prompts}) == len(server.prompts) > 2 * 52
    assert [(each.status, each.metrics["ttft_ms"]) for each in results] == [("PASS", pytest.approx(80, rel=0.05))] * 2


def test_a_prompt_too_short_to_be_unique_gives_a_warning(ollama):
    measure = ollama()[1]
    short, enough = (measure(params={"prompt_tokens": tokens}) for tokens in (7, 8))
    assert "--prompt_tokens 8 or more" in short.warning_text(WarningKind.PROMPTS_REUSED)
    assert (enough.status, enough.warning_text(WarningKind.PROMPTS_REUSED)) == ("PASS", None)


def test_a_prefill_time_that_falls_from_round_to_round_fails(ollama):
    result = ollama(fault="reuses_all")[1](rounds=3)
    assert result.reason.startswith("check failed: steady_prefill (the first token took 80 ms, and at the least 2 ms")


def test_speculative_decoding_is_off_unless_it_is_asked_for(ollama):
    measure = ollama(has_a_draft=True)[1]
    plain, asked = measure(), measure(params={"draft_tokens": 3})
    assert [(each.ran.draft_tokens, each.metrics[each.headline.name]) for each in (plain, asked)] == [
        (0, 100),
        (3, 400),
    ]
    assert "turned off" in plain.warning_text(WarningKind.SPECULATIVE) and plain.workload != asked.workload
    measure = ollama()[1]
    assert measure().ran.draft_tokens is None
    with pytest.raises(Skip, match="has no draft model"):
        measure(params={"draft_tokens": 3})


@pytest.mark.parametrize("name", ["library/tiny:1b", "registry.ollama.ai/library/Tiny:1b"])
def test_a_fully_qualified_name_is_the_same_model(ollama, name):
    server, measure = ollama(pulled=False)
    assert measure(name, pull=True).ran.device == "gpu"
    assert not plan(["--model", name]).cells[0].skip and not server.loaded
    with pytest.raises(Skip, match="was pulled, but the server does not list it"):
        measure("other:1b", pull=True)


def test_a_prompt_longer_than_the_context_is_skipped(ollama):
    with pytest.raises(Skip, match="context holds 2048 tokens; lower --prompt_tokens"):
        ollama()[1](params={"prompt_tokens": 2040})


def test_a_login_in_ollama_host_is_sent_and_never_stored(bench):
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
def test_a_gpu_is_planned_only_if_this_ollama_version_can_select_it(ollama, version, cards, device, skip):
    ollama(version=version)
    (cell,) = plan(f"--model tiny:1b --device {device}", made_up_system(*map(card, range(cards)))).cells
    assert skip in cell.skip if skip else not cell.skip


def test_sensor_readings_count_only_for_the_gpu_that_holds_the_model(ollama, monkeypatch):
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
    assert result.warning_text(WarningKind.DEVICE_MISMATCH) and not result.rounds[0].device_state


def test_only_batch_size_1_is_accepted():
    assert [cell.spec.batch_size for cell in plan("--framework ollama --model tiny:1b --batch_size 1").cells] == [1]
    with pytest.raises(api.UsageError, match="--batch_size applies to no cell"):
        plan("--framework ollama --model tiny:1b --batch_size 2")
