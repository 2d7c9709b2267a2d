"""Text generation and serving of SmolLM2 through the real transformers, llama.cpp and Ollama."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

from veribench.benchmarks.serving.client import Client
from veribench.benchmarks.serving.server_process import ServerProcess, free_port

import psutil
import pytest

import labelled_data
from helpers import BRIEF, SCRIPTS, check, hub_model, is_gone, lacking, linux_only, wait_until

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT = ["--script-args", "--prompt_tokens 24 --max_tokens 6", *BRIEF]
pytestmark = [pytest.mark.model, pytest.mark.xdist_group("language")]


@pytest.fixture(scope="module")
def shuffled(tmp_path_factory):
    """SmolLM2's first layers, with the rows of every weight shuffled. It writes nonsense, but always in ASCII."""
    import torch
    from safetensors.torch import load_file, save_file
    from tokenizers import Tokenizer

    folder = shutil.copytree(hub_model(SMOL), tmp_path_factory.mktemp("weights") / "shuffled")
    layers, config = 2, json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    rng = torch.manual_seed(0)
    weights = {
        name: w[torch.randperm(len(w), generator=rng)]
        for name, w in load_file(folder / "model.safetensors").items()
        if ".layers." not in name or int(name.split(".")[2]) < layers
    }
    # llama-server fails a request whose reply is not UTF-8, and prompts are random. So each token that is not
    # ASCII text gets the mean of the other rows, whose logit is never the highest.
    table = weights["model.embed_tokens.weight"]  # which is also the output layer
    texts = Tokenizer.from_file(str(folder / "tokenizer.json")).decode_batch([[token] for token in range(len(table))])
    is_text = torch.tensor([text.isascii() and text.isprintable() and bool(text.strip()) for text in texts])
    table[~is_text] = table[is_text].float().mean(0).to(table.dtype)
    save_file(weights, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def served(tmp_path_factory, shuffled):
    """A private Ollama server with both models, and GGUF files made from its blobs."""
    if missing := [name for name in ("ollama", "llama-server", "llama-quantize") if not shutil.which(name)]:
        lacking(f"not on PATH: {', '.join(missing)} (docs/development.md says how to install them)")
    home = tmp_path_factory.mktemp("ollama")
    original = home / "smol-F16.gguf"
    host = {"OLLAMA_HOST": f"127.0.0.1:{free_port()}"}
    env = os.environ | host | {"OLLAMA_MODELS": str(home / "models"), "HOME": str(home), "OLLAMA_NO_CLOUD": "1"}
    server, client = ServerProcess(["ollama", "serve"], env=env), Client("Ollama", f"http://{host['OLLAMA_HOST']}", 60)
    try:
        server.wait_until_ready(client, "/api/version", 60)
        for name, folder in {"smol": shutil.copytree(hub_model(SMOL), home / "smol"), "shuffled": shuffled}.items():
            (home / "Modelfile").write_text(f"FROM {folder}\nPARAMETER num_thread 1")  # more would only spin
            subprocess.run(
                ["ollama", "create", name, "-f", home / "Modelfile"], env=env, check=True, capture_output=True
            )
            blob = re.search(r"^FROM (.*)", client.json("/api/show", {"model": name})["modelfile"], re.MULTILINE)[1]
            # The file's name says another type on purpose.
            words = ["--override-kv", "tokenizer.ggml.pre=str:smollm", blob, home / f"{name}-Q4_K_M.gguf", "Q8_0"]
            subprocess.run(["llama-quantize", *words], check=True, capture_output=True)
            if name == "smol":
                subprocess.run(["llama-quantize", *words[:3], original, "F16"], check=True, capture_output=True)
        yield SimpleNamespace(
            env=host, client=client, original=original, gguf=lambda name: home / f"{name}-Q4_K_M.gguf"
        )
    finally:
        server.stop()


def assert_sound(result):
    metrics, batch = result["metrics"], result["batch_size"]
    assert (metrics["prompt_tokens"], metrics["generated_tokens"], result["check_level"]) == (24, 6, "known_answer")
    assert metrics["prefill_tokens_per_sec"] == pytest.approx(batch * 24 / metrics["ttft_ms"] * 1000)
    assert metrics["parameters"] == 134_515_008
    assert len(result["rounds"][0]["series"]["token_gap"]["samples_ms"]) == 2 * 5
    layers = 134_515_008 - 49152 * 576
    assert metrics["gflop_per_sample"] == pytest.approx(2 * (29 * layers + 6 * 49152 * 576) / 1e9, rel=0.015)
    size = {"fp32": 4, "bf16": 2, "q8_0": 34 / 32}[result["ran"]["precision"]]
    assert result["work"][1]["gb"] == pytest.approx(size * 0.134515, rel=0.015)
    assert {"peak_compute_percent", "peak_bandwidth_percent"} <= metrics.keys()
    # The two parts lie within the request as the client timed it.
    assert metrics["ttft_ms"] + batch * 5 / metrics["decode_tokens_per_sec"] * 1000 <= metrics["latency_mean_ms"]


def test_transformers_passes_the_real_model_and_fails_a_shuffled_one(bench, shuffled):
    good, bad = bench("--model", SMOL, shuffled, "--device", "cpu", "--batch_size", 2, *SHORT).results
    assert good["status"] == "PASS", good["reason"]
    assert_sound(good)
    assert (good["ran"]["precision"], good["metrics"]["perplexity"] < 30) == ("fp32", True)
    assert bad["reason"].startswith("check failed: perplexity")


def test_missing_fast_kernels_are_named(monkeypatch):
    from veribench.benchmarks.pytorch import text_generation

    import transformers

    hybrid, plain = transformers.Qwen3NextConfig(), transformers.LlamaConfig()
    monkeypatch.setattr(text_generation.importlib.util, "find_spec", lambda name: None)
    assert text_generation.missing_fast_kernels(hybrid) == ["flash-linear-attention", "causal-conv1d"]
    assert text_generation.missing_fast_kernels(plain) == []


@pytest.mark.server
def test_llama_cpp_passes_the_real_model_and_fails_a_shuffled_one(bench, served):
    one, two, bad, _ = bench(
        "--model", served.gguf("smol"), served.gguf("shuffled"), "--batch_size", 1, 2, *SHORT
    ).results
    for result in (one, two):
        assert result["status"] == "PASS", result["reason"]
        assert_sound(result)
        assert (result["ran"]["precision"], result["ran"]["device"], result["ran"]["threads"]) == ("q8_0", "cpu", 1)
        assert check(result, "no_prompt_cache")["passed"]
        assert result["metrics"]["server_memory_gb"] > result["metrics"]["disk_gb"]
    assert bad["reason"].startswith("check failed: known_answer (0 of 3")


@pytest.mark.server
def test_quantizations_are_ranked_by_perplexity_against_the_original(bench, served):
    import torch
    import transformers

    text = save_reviews(bench, 40)
    model, tokenizer = (
        kind.from_pretrained(hub_model(SMOL))
        for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    tokens = tokenizer(text, return_tensors="pt")["input_ids"][0]
    windows = tokens[: len(tokens) // 128 * 128].view(-1, 128)
    with torch.no_grad():
        wanted = model.float()(windows, labels=windows.where(torch.arange(128) > 64, -100)).loss.exp().item()
    words = [
        "--model",
        served.gguf("smol"),
        served.gguf("shuffled"),
        "smol:latest",
        "--reference",
        SMOL,
        "--data",
        "text.txt",
    ]
    outcome = bench(*words, "--device", "cpu", "--max-quality-loss", 20, "--export", "ship", *SHORT, env=served.env)
    original, quantized, shuffled, on_ollama = outcome.results
    assert original["metrics"]["perplexity"] == pytest.approx(wanted, rel=1e-4)
    assert quantized["metrics"]["perplexity"] == pytest.approx(wanted, rel=0.03)
    assert [each["quality"]["verdict"] for each in outcome.results] == ["reference", "kept", "lost", "undecided"]
    assert (shuffled["status"], "no likelihoods" in on_ollama["quality"]["why_undecided"]) == ("FAIL", True)
    assert "Checked in a fresh process" in (bench.cwd / "ship" / "README.md").read_text()


def save_reviews(bench, count):
    text = "\n".join(sentence.strip() for sentence, _ in labelled_data.reviews()[:count])
    (bench.cwd / "text.txt").write_text(text)
    return text


@pytest.mark.server
def test_a_file_is_quantized_scored_with_its_own_cache_type_and_exported(bench, served):
    save_reviews(bench, 24)
    words = ["--model", served.original, "--precision", "Q4_0", "--kv_cache", "q8_0", "--flash_attention", "on", "off"]
    words += ["--micro_batch", 64, "--prompt_tokens", 160, "--max_tokens", 4, "--data", "text.txt"]
    outcome = bench(*words, "--max-quality-loss", 90, "--export", "ship", *BRIEF)
    skipped, result = sorted(outcome.results, key=lambda each: each["status"], reverse=True)
    assert skipped["reason"] == "llama.cpp cannot have a q8_0 cache without flash attention"
    assert (outcome.code, result["status"], result["quality"]["window_tokens"]) == (0, "PASS", 160), outcome.out
    ran = [result["ran"][name] for name in ("precision", "kv_cache", "flash_attention", "micro_batch")]
    assert ran == ["q4_0", "q8_0", "on", 64]

    def by_hand(*command):
        done = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, cwd=bench.cwd)
        return done.stdout + done.stderr

    by_hand("llama-quantize", served.original, "mine.gguf", "Q4_0")
    assert (bench.cwd / "ship" / "smol-Q4_0.gguf").read_bytes() == (bench.cwd / "mine.gguf").read_bytes()
    card = (bench.cwd / "ship" / "README.md").read_text()
    assert "--cache-type-k q8_0 --cache-type-v q8_0 --flash-attn on --ubatch-size 64" in card
    scoring = ["llama-perplexity", "-f", "text.txt", "-c", 160, "-b", 512, "-t", 1, "--kl-divergence-base", "logits"]
    by_hand(*scoring, "-m", served.original)
    output = by_hand(*scoring, "-m", "mine.gguf", "-ctk", "q8_0", "-ctv", "q8_0", "-ub", 64, "--kl-divergence")
    wanted = [float(re.search(rf"{name}: +([\d.]+)", output)[1]) for name in ("Mean +KLD", "Same top p")]
    assert [result["metrics"][name] for name in ("kl_divergence", "agreement_percent")] == wanted
    assert 0.01 < wanted[0] < 1


@pytest.mark.server
def test_tuning_a_file_judges_its_quantization_on_other_text_than_the_search_saw(bench, served):
    save_reviews(bench, 190)
    words = ["--model", served.original, "--precision", "q8_0", "--kv_cache", "f16", "--flash_attention", "on"]
    words += ["--batch_size", 1, "--prompt_tokens", 16, "--max_tokens", 4, "--data", "text.txt", "--max-samples", 120]
    outcome = bench(*words, "--max-quality-loss", 20, "--tune", 2000, *BRIEF)
    baseline, winner = outcome.passed()
    assert [each["ran"]["precision"] for each in (baseline, winner)] == ["fp16", "q8_0"]
    assert (winner["quality"]["verdict"], winner["quality"]["measure"]) == ("kept", "perplexity")
    assert {data["after"] for data in outcome.run["tuning"]["search_data"]} == {winner["spec"]["data"]["samples"]}


@pytest.mark.server
def test_a_quantized_file_is_not_quantized_again_and_an_impossible_cache_is_skipped(bench, served):
    result = bench("--model", served.gguf("smol"), "--precision", "q4_0", *SHORT).result
    assert (result["status"], "is already quantized, to q8_0" in result["reason"]) == ("SKIP", True)
    words = ["--flash_attention", "off", "--server-args", "-ctv q8_0"]
    result = bench("--model", served.gguf("smol"), *words, *SHORT).result
    assert (result["status"], "V cache quantization requires" in result["reason"]) == ("SKIP", True), result["reason"]


@pytest.mark.server
def test_drafting_gets_new_prompts_and_reports_its_acceptance(bench, served):
    """A model agrees with its own drafts. n-grams would be right every time if a prompt came twice."""
    model = served.gguf("smol")
    own_drafts = f"--spec-type draft-simple --model-draft {model} --spec-draft-p-min 0 --spec-draft-n-max 3"
    ngrams = "--spec-type ngram-mod --spec-ngram-mod-n-match 8 --spec-ngram-mod-n-min 2"
    words = ["--server-args", own_drafts, "--server-args", ngrams, "--prompt_tokens", 40, "--max_tokens", 32]
    by_model, by_ngrams = bench("--model", model, *words, *BRIEF).passed()
    assert f"--model-draft {model.name} " in by_model["id"]
    assert by_model["metrics"]["draft_acceptance_percent"] > 80
    assert by_ngrams["metrics"].get("draft_acceptance_percent", 0) < 80
    words = ["--server-args", own_drafts, "--kv_cache", "q8_0", "--concurrency", 1]
    (load,) = bench("--model", model, *words, *LOAD).passed()
    assert (load["ran"]["kv_cache"], load["metrics"]["draft_acceptance_percent"] > 50) == ("q8_0", True)


def test_torchao_precisions_say_what_was_converted_and_what_it_cost(bench):
    import torch
    import transformers
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_model(SMOL))
    tokens = tokenizer(save_reviews(bench, 24), return_tensors="pt")["input_ids"][0]
    windows = tokens[: len(tokens) // 160 * 160].view(-1, 160)
    model = transformers.AutoModelForCausalLM.from_pretrained(hub_model(SMOL), dtype=torch.float32)
    with torch.no_grad():
        before = model(windows).logits[:, 80:-1].log_softmax(-1)
        quantize_(model.model, Int8WeightOnlyConfig())
        after = model(windows).logits[:, 80:-1].log_softmax(-1)
    words = ["--model", SMOL, "--device", "cpu", "--precision", "int8_weights", "--data", "text.txt"]
    words += ["--prompt_tokens", 160, "--max_tokens", 2, "--max-quality-loss", 50, "--export", "ship"]
    (result,) = (outcome := bench(*words, *BRIEF)).passed()
    metrics = result["metrics"]
    assert metrics["kl_divergence"] == pytest.approx((before.exp() * (before - after)).sum(-1).mean().item(), rel=0.01)
    assert metrics["agreement_percent"] == pytest.approx(100 * (before.argmax(-1) == after.argmax(-1)).float().mean())
    embeddings, others = 49152 * 576, 134_515_008 - 49152 * 576
    assert metrics["weights_gb"] == pytest.approx((4 * embeddings + others) / 1e9, rel=0.01)
    assert "int8_weights (79% of weights, computes in fp32)" in outcome.out
    assert "TorchAoConfig(Int8WeightOnlyConfig())" in (bench.cwd / "ship" / "README.md").read_text()


@pytest.mark.server
@pytest.mark.parametrize("victim", ["server", "parent"])
def test_llama_server_never_outlives_the_run(bench, served, victim):
    process = bench.start("--model", served.gguf("smol"), "--rounds", 1, "--min-time", 300)

    def servers():
        if not any(path.stat().st_size for path in bench.folder.glob("logs/*/llamacpp*.log")):
            return []  # the trial start is not over yet
        family = psutil.Process(process.pid).children(recursive=True)
        return [p for p in family if not is_gone(p.pid) and p.name() == "llama-server" and p.memory_info().rss > 10**8]

    wait_until(servers)
    (server,) = servers()
    (server if victim == "server" else process).kill()
    outcome = bench.wait(process)
    wait_until(lambda: is_gone(server.pid), 20)
    assert outcome.statuses == {"server": ["FAIL"], "parent": []}[victim]


@pytest.mark.server
def test_ollama_passes_the_real_model_and_fails_a_shuffled_one(bench, served):
    good, bad, absent = bench(
        "--framework", "ollama", "--model", "smol", "shuffled", "absent:1b", *SHORT, env=served.env
    ).results
    assert good["status"] == "PASS", good["reason"]
    assert_sound(good)
    assert (good["ran"]["precision"], good["ran"]["device"]) == ("bf16", "cpu")  # its own summary says F16
    assert good["metrics"]["server_memory_gb"] > 0.25
    assert (bad["status"], absent["status"]) == ("FAIL", "SKIP")
    assert "known_answer (0 of 3" in bad["reason"]
    wait_until(lambda: not served.client.json("/api/ps")["models"], 20)


@pytest.mark.server
def test_a_prompt_longer_than_the_context_is_skipped_on_every_backend(bench, served):
    outcome = bench(
        "--model", SMOL, served.gguf("smol"), "library/smol:latest", "--prompt_tokens", 9000, env=served.env
    )
    reason = "the model's context holds 8192 tokens; lower --prompt_tokens or --max_tokens"
    assert [(each["status"], each["reason"]) for each in outcome.results] == [("SKIP", reason)] * 3
    load = ["--concurrency", 1, "--prompt_tokens", 8180, "--max_tokens", 32]
    outcome = bench("--model", served.gguf("smol"), "smol:latest", *load, env=served.env)
    assert [each["reason"] for each in outcome.results] == [reason] * 2


@linux_only
@pytest.mark.server
def test_llama_server_says_why_it_does_not_start(bench, served):
    (bench.cwd / "odd.gguf").write_bytes(served.gguf("smol").read_bytes().replace(b"smollm", b"nosuch"))
    assert "unknown pre-tokenizer type: 'nosuch'" in bench("--model", "odd.gguf", *SHORT).result["reason"]

    if not shutil.which("gcc"):
        lacking("needs gcc")
    # It logs from a thread of its own, so on a busy machine a crash can lose the lines that say why.
    delay = bench.cwd / "delayed_crash.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", delay, SCRIPTS / "delayed_crash.c"], check=True)

    def reason_with_8_gb(flags):
        script = f'#!/bin/sh\nulimit -v 8000000\nLD_PRELOAD={delay} exec llama-server "$@" {flags}\n'
        (small := bench.cwd / "small").write_text(script)
        small.chmod(0o755)
        return bench("--model", served.gguf("smol"), "--llama-server", small, *SHORT).result["reason"]

    os.truncate(shutil.copy(served.gguf("smol"), padded := bench.cwd / "padded.gguf"), 16 * 2**30)  # sparse
    assert re.match("OOM: llama-server .* mmap failed: Cannot allocate memory", reason_with_8_gb(f"--model {padded}"))
    reason = reason_with_8_gb("--parallel 64 --ctx-size 524288")  # with no room for its KV cache, it crashes
    assert reason.startswith("OOM: llama-server") and "failed to allocate buffer for kv cache" in reason, reason


@linux_only
@pytest.mark.server
def test_llama_server_ignores_settings_in_the_environment_and_skips_a_missing_gpu(bench, served):
    (wrapper := bench.cwd / "wrapper").write_text('#!/bin/sh\nenv > seen\nexec llama-server "$@"\n')
    wrapper.chmod(0o755)
    words = ["--model", served.gguf("smol"), "--llama-server", wrapper, *SHORT]
    outcome = bench(*words, env={"LLAMA_ARG_CACHE_TYPE_K": "q4_0", "GGML_SCHED_DEBUG": "0"})
    seen = (bench.cwd / "seen").read_text()
    assert ("LLAMA_ARG_" in seen, "GGML_SCHED_DEBUG=0" in seen) == (False, True)
    assert "ignored settings" in outcome.passed()[0]["warning_kinds"].values()
    assert outcome.run["system"]["environment"]["GGML_SCHED_DEBUG"] == "0"
    result = bench(*words, "--device", "cuda:99", "--batch_size", 1).result
    assert (result["status"], "cuda:99" in result["reason"]) == ("SKIP", True), result["reason"]


def test_a_folder_with_only_fp16_weights_runs_with_a_warning(bench):
    folder = shutil.copytree(hub_model(SMOL), bench.cwd / "half")
    (folder / "model.safetensors").rename(folder / "model.fp16.safetensors")
    assert_sound(result := bench("--model", folder, "--device", "cpu", "--export", "ship", *SHORT).passed()[0])
    assert "rounded weights" in result["warning_kinds"].values()
    assert "variant='fp16'" in (bench.cwd / "ship" / "README.md").read_text()


LOAD = ["--prompt_tokens", 64, "--max_tokens", 8, "--rounds", 1, "--iterations", 6]


def assert_served(result, server):
    metrics = result["metrics"]
    assert (result["use_case"], result["check_level"], metrics["error_percent"]) == ("serving", "known_answer", 0)
    assert (metrics["prompt_tokens"], metrics["generated_tokens"]) == (
        pytest.approx(64, abs=1),
        pytest.approx(8, abs=1),
    )
    assert result["ran"].get("server", "unknown").startswith(server)
    assert 0 < metrics["ttft_p50_ms"] < metrics["latency_p50_ms"]


@pytest.mark.server
def test_load_test_of_a_gguf_file(bench, served):
    good, shuffled = bench("--model", served.gguf("smol"), served.gguf("shuffled"), "--concurrency", 2, *LOAD).results
    assert_served(good, "llama.cpp")
    assert (good["status"], good["ran"]["precision"], good["ran"]["device"]) == ("PASS", "q8_0", "cpu")
    assert shuffled["status"] == "FAIL"
    assert shuffled["reason"].startswith("check failed: known_answer"), shuffled["reason"]


@pytest.mark.server
def test_load_test_of_a_running_llama_server(bench, served):
    url = f"http://127.0.0.1:{(port := free_port())}"
    flags = ["--host", "127.0.0.1", "--port", str(port), "--offline", "--threads", "1", "--parallel", "2", "-c", "1024"]
    server = ServerProcess(["llama-server", "--model", str(served.gguf("smol")), *flags])
    try:
        server.wait_until_ready(Client("llama-server", url, 60), "/health", 60)
        assert_served(bench("--server", url, "--concurrency", 2, *LOAD).passed()[0], "llama.cpp")
        words = ["--server", f"{url}/v1", "--route", "completions", *LOAD]
        (result,) = bench(*words, "--shared_prefix_tokens", 32).passed()
        assert result["metrics"]["cached_prompt_percent"] == pytest.approx(50, abs=5)
        assert "refuses a request of this size" in bench(*words, "--prompt_tokens", 900).result["reason"]
        assert "not other" in bench(*words, "--model", "other").result["reason"]
    finally:
        server.stop()


@pytest.mark.server
def test_load_test_of_ollama(bench, served):
    for words in (["--model", "smol:latest"], ["--server", served.client.url, "--model", "smol"]):
        (result,) = bench(*words, "--concurrency", 2, *LOAD, env=served.env).passed()
        assert_served(result, "Ollama")
        assert (result["ran"]["precision"], result["ran"]["device"]) == ("bf16", "cpu")
    served.client.request("/api/generate", {"model": "smol", "keep_alive": 0})


@pytest.mark.server
def test_load_test_of_transformers_serve(bench):
    if not all(map(importlib.util.find_spec, ("fastapi", "openai", "uvicorn"))):
        lacking("needs fastapi, openai and uvicorn")
    url, folder = f"http://127.0.0.1:{(port := free_port())}", hub_model(SMOL)
    flags = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(folder), *flags]
    server = ServerProcess(command, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    try:
        server.wait_until_ready(Client("transformers", url, 60), "/health", 180)
        assert_served(bench("--server", url, "--model", folder, *LOAD).passed()[0], "unknown")
    finally:
        server.stop()
