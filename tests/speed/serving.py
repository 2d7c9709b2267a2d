"""The load client beside AIPerf: on a mock whose timings are known, and on a real llama-server.

python tests/speed/serving.py AIPERF MODEL.gguf [TURNS]
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from veribench import api
from veribench.benchmarks.serving.client import Client
from veribench.benchmarks.serving.server_process import free_port
from veribench.utils.models import hub

import psutil

ROOT = Path(__file__).parents[2]
TTFT_S, GAP_S = 0.2, 0.05


def busy_s(server):
    """Of every process but the server and this one."""
    times = psutil.cpu_times()
    return (
        times.user + times.nice + times.system - sum(sum(each.cpu_times()[:2]) for each in (server, psutil.Process()))
    )


def cost_of(command, server, folder):
    """CPU seconds, and the most MB that its processes held together, counting shared pages once."""
    before, peak = busy_s(server), 0
    env = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    process = psutil.Popen(
        list(map(str, command)), cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)]))
        time.sleep(1)
    return busy_s(server) - before, peak / 1e6


def ours(url, server, users, requests, tokens):
    with tempfile.TemporaryDirectory() as folder:
        words = [
            "--server",
            url,
            "--concurrency",
            users,
            "--iterations",
            requests,
            "--max_tokens",
            tokens,
            "--rounds",
            1,
        ]
        cpu_s, mb = cost_of([sys.executable, ROOT / "benchmark.py", *words, "--output-dir", folder], server, folder)
        (result,) = api.load(output_dir=folder).results
    assert result.status == "PASS", result.reason
    received = sum(each.output_tokens for each in result.rounds[0].requests)
    figures = [
        result.metrics[name] for name in ("output_tokens_per_sec", "ttft_p50_ms", "tpot_p50_ms", "latency_p50_ms")
    ]
    return [*figures, 1e6 * cpu_s / received, mb]


def theirs(url, server, users, requests, tokens):
    """With as many requests in all, and its users starting apart as ours do."""
    model = Client("the server", url, 10).json("/v1/models")["data"][0]["id"]
    tokenizer = hub.fetch("HuggingFaceTB/SmolLM2-135M-Instruct", "hub")
    words = ["--url", url, "--model", model, "--tokenizer", tokenizer, "--endpoint-type", "chat", "--streaming"]
    words += ["--concurrency", users, "--request-count", (total := requests + 3 * users), "--isl", 98, "--osl", tokens]
    words += ["--num-dataset-entries", total, "--concurrency-ramp-duration", 1, "--use-server-token-count"]
    words += ["--extra-inputs", "ignore_eos:true", "--extra-inputs", "temperature:0", "--use-legacy-max-tokens"]
    words += ["--connection-reuse-strategy", "never", "--ui-type", "none", "--no-gpu-telemetry", "--no-server-metrics"]
    with tempfile.TemporaryDirectory() as folder:
        cpu_s, mb = cost_of([sys.argv[1], "profile", *words, "--artifact-dir", folder], server, folder)
        found = json.loads(Path(folder, "profile_export_aiperf.json").read_bytes())
    times = [found[name]["p50"] for name in ("time_to_first_token", "inter_token_latency", "request_latency")]
    return [found["output_token_throughput"]["avg"], *times, 1e6 * cpu_s / (total * tokens), mb]


def beside_each_other(name, command, ready, load):
    url = f"http://127.0.0.1:{(port := free_port())}"
    server = psutil.Popen(
        [str(word).format(port=port) for word in command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        while True:
            with contextlib.suppress(Exception):
                Client(name, url, 5).request(ready)
                break
            time.sleep(0.2)
        turns = [
            [client(url, server, *load) for client in (ours, theirs)] for _ in range(int((sys.argv[3:] or [2])[0]))
        ]
    finally:
        server.kill()
    print(f"{name}, {load[0]} users: tokens/s, TTFT p50, TPOT p50, latency p50, CPU µs a token, MB")
    for client, rows in zip(("Veribench", "AIPerf"), zip(*turns, strict=True), strict=True):
        print(
            client,
            *(f"{median(each):.1f} ({min(each):.1f} to {max(each):.1f})" for each in zip(*rows, strict=True)),
            sep=" | ",
        )


if __name__ == "__main__":
    print(f"The mock's truth: {64 / (TTFT_S + 63 * GAP_S):.3f} tokens/s for each user, TTFT {1000 * TTFT_S:g} ms")
    mock = [sys.executable, ROOT / "tests" / "openai_mock.py", "{port}", f"ttft_s={TTFT_S}", f"gap_s={GAP_S}"]
    for load in [(256, 1536, 64), (16, 48, 64)]:
        beside_each_other("the mock", mock, "/v1/models", load)
    flags = [
        "--host",
        "127.0.0.1",
        "--port",
        "{port}",
        "--offline",
        "--threads",
        1,
        "--parallel",
        2,
        "--ctx-size",
        2048,
    ]
    for load in [(1, 8, 16), (2, 12, 16)]:
        beside_each_other("llama-server", ["llama-server", "--model", sys.argv[2], *flags], "/health", load)
