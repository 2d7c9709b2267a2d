"""Text generation without a real model: the definitions, and servers that misbehave."""

from veribench.benchmarks.llamacpp.inspection import placement
from veribench.benchmarks.ollama.api import server_url
from veribench.core.errors import UsageError
from veribench.core.harness import Generation, GenerationHarness
from veribench.core.measure.clock import Clock

import pytest

from fakes import FakeOllama, serving
from helpers import BRIEF, card, made_up_system, measure_here, plan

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
        ("stall", "timeout"),
        ("rubbish", "no JSON object"),
        ("cut", "before it was done"),
        ("error", "HTTP 500: runner crashed"),
        ("one_token", "stopped after 1 token"),
    ],
)
def test_a_server_that_misbehaves_is_a_fail(bench, fault, reason):
    with serving(FakeOllama(fault)) as server:
        result = bench(*TINY, "--timeout", 5, env={"OLLAMA_HOST": server.url}).result
    assert (result["status"], reason in result["reason"]) == ("FAIL", True), result["reason"]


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
        ("https://ollama.example/base/", "https://ollama.example:443/base"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(monkeypatch, setting, url):
    monkeypatch.setenv("OLLAMA_HOST", setting)
    assert server_url() == url


@pytest.mark.parametrize(
    ("log", "devices"),
    [
        ("offloaded 31/31 layers to GPU\n CPU_Mapped model buffer size = 136.40 MiB", {"cpu": 1}),
        (
            "offloaded 8/32 layers to GPU\n CPU model buffer size = 9.0 MiB\n CUDA1 model buffer size = 1.0 MiB",
            {"cpu": 0.75, "cuda:1": 0.25},
        ),
        (
            "offloaded 32/32 layers to GPU\n CUDA_Host model buffer size = 9.0 MiB\n"
            " MTL0_Mapped model buffer size = 1.0 MiB",
            {"mps": 1},
        ),
        ("CUDA0 model buffer size = 0.00 MiB", None),
    ],
)
def test_llama_cpp_device_is_what_was_really_offloaded(log, devices):
    assert placement(log)[0] == devices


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
