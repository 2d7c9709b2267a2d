"""Connecting to an OpenAI-compatible server: its dialect, model names, keys, TLS and proxies."""

import os
import shutil
import ssl
import subprocess
from pathlib import Path

from veribench.benchmarks.openai.api import SERVER_IDENTIFIERS
from veribench.core.common.errors import Failure, Skip, UsageError

import pytest

from helpers import lacking, plan
from load_helpers import QUICK, loaded
from openai_mock import running


@pytest.mark.parametrize(
    ("dialect", "tokens"),
    [
        ({"tokens_a_chunk": 3}, 8),  # vLLM
        ({"refuses": ["ignore_eos"], "says_done": False}, 8),  # transformers serve
        ({"stops_after": 5}, 5),  # Ollama, which ignores ignore_eos
        ({"refuses": ["max_tokens", "ignore_eos", "temperature"], "reads": "max_completion_tokens"}, 8),
        ({"reads": "max_completion_tokens"}, 8),
        ({"routes": ["completions"]}, 8),
        ({"reasons": True}, 8),
        ({"ending": "eos_token"}, 8),  # TGI
        ({"refuses": ["stream_options"], "always_counts": True}, 8),
        ({"lists": False}, 8),
    ],
)
def test_each_server_dialect_is_measured(dialect, tokens):
    with running(**QUICK | dialect) as mock:
        result = loaded(mock)
    assert (result.status, result.metrics["generated_tokens"]) == ("PASS", tokens), result.reason
    assert ("stopped early" in result.warning_kinds.values()) == (tokens < 8)


def test_a_server_that_rejects_every_request_fails_and_a_missing_key_skips():
    with running(refuses=["stream"]) as mock, pytest.raises(Failure, match="accepts no request format: HTTP 422"):
        loaded(mock)
    with running(key="Bearer right") as mock, pytest.raises(Skip, match="Put its key in VERIBENCH_API_KEY"):
        loaded(mock)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--model resnet18 --concurrency 2", "needs --server, a GGUF file or an Ollama model"),
        ("--framework openai", "needs --server URL"),
        ("--server ftp://me:secret@host", "should be an http or https URL"),
        ("--server {url}", "has a, b. Name one with --model"),
        ("--server {url} --model a --batch_size 2", "--batch_size applies to no cell"),
        ("--server {url} --model a --device cpu", "chooses its own"),
        ("--server {url} --model a --route v2", "chat or completions"),
        ("--server {url} --model a --find-capacity --budget output_tokens_per_sec=9", "that more users would break"),
        ("--server {url} --model a --find-capacity --rate 2 --budget ttft_p95_ms=9", "takes no --rate"),
        ("--server {url} --model a --budget peak_host_memory_gb=1", "applies to no cell"),
    ],
)
def test_bad_server_options_are_refused(words, message):
    with running(models=("a", "b")) as mock, pytest.raises(UsageError, match=message) as raised:
        plan(words.format(url=mock.url))
    assert "secret" not in str(raised.value)


def test_each_server_counts_as_its_own_machine_without_the_clients_hardware():
    with running() as one, running() as other:
        spellings = [one.url, f"{one.url}/v1/", f"{one.url.removeprefix('http://')}/v1/chat/completions", other.url]
        plans = [plan(["--server", url, "--concurrency", 4, 1, "--rate", 0.5]) for url in spellings]
    assert [each.system.machine == plans[0].system.machine for each in plans] == [True, True, True, False]
    assert "Test CPU" not in plans[0].system.to_json()
    assert [cell.id.rpartition("/")[2] for cell in plans[0].cells] == ["concurrency=1", "concurrency=4", "rate=0.5"]
    assert "no server answers" in plan(["--server", one.url, "--model", "mock"]).cells[0].skip


@pytest.mark.parametrize(
    "server", [{"answers_as": "echo"}, {"answers_as": "mock"}, {"answers_as": "mock", "lists": False}, {}]
)
def test_a_server_that_answers_to_any_name_is_not_measured_under_another(server):
    with running(**QUICK | server) as mock, pytest.raises(Skip, match="answers to any name, and has mock, not big"):
        loaded(mock, source="big")


def test_a_gateways_alias_is_measured_and_the_result_names_the_real_model():
    with running(aliases={"big": "llama-70b"}, **QUICK) as mock:
        result = loaded(mock, source="big")
    assert (result.status, result.ran.model) == ("PASS", "llama-70b")


def test_a_key_that_may_not_list_models_works_when_the_model_is_named():
    with running(lists=False) as mock:
        assert not plan(["--server", mock.url, "--model", "mock"]).cells[0].skip


def test_sglangs_activation_dtype_is_not_taken_for_the_precision(monkeypatch):
    def precision(**told):
        monkeypatch.setattr("veribench.benchmarks.openai.api._get_json", lambda *_: told)
        return SERVER_IDENTIFIERS["sglang"](None, "model").precision

    assert (precision(dtype="float16", quantization=None), precision(dtype="half", quantization="awq")) == (None, "awq")


@pytest.mark.parametrize("server", [{"fewest_tokens": 16}, {"opened_thoughts": 30}, {"hidden": 30}])
def test_healthy_servers_that_need_more_tokens_pass(server):
    with running(ttft_s=0.002, gap_s=0, **server) as mock:
        result = loaded(mock, {"max_tokens": 40})
    assert (result.status, result.check_level) == ("PASS", "known_answer"), result.reason
    assert "failed trials" not in result.warning_kinds.values()


def test_hidden_reasoning_that_uses_every_token_suggests_raising_max_tokens():
    with running(hidden=30, **QUICK) as mock, pytest.raises(Skip, match=r"used all 8 tokens\. Raise --max_tokens"):
        loaded(mock)


@pytest.fixture
def tls(monkeypatch):
    """A private authority's certificate for 127.0.0.1, which only SSL_CERT_FILE names."""
    if not shutil.which("openssl"):
        lacking("openssl is not on PATH")
    words = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*words.split(), "-out", "ca.pem", "-keyout", "ca.key"], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("ca.pem", "ca.key")
    monkeypatch.setenv("SSL_CERT_FILE", os.path.abspath("ca.pem"))
    return context


def test_over_tls_each_user_keeps_one_connection(tls, monkeypatch):
    with running(tls, **QUICK) as mock:
        assert not plan(["--server", mock.url]).cells[0].skip
        mock.connections.clear()
        assert loaded(mock).status == "PASS"
        assert len(mock.connections) <= 4 + 2 < len(mock.bodies) / 5  # two more ask what the server is
        mock.keeps_connections = False
        assert loaded(mock).metrics["error_percent"] == 0
        monkeypatch.delenv("SSL_CERT_FILE")
        with pytest.raises(Failure, match="Name a private authority in SSL_CERT_FILE"):
            loaded(mock)
        assert "SSL_CERT_FILE" in plan(["--server", mock.url, "--model", "mock"]).cells[0].skip


def test_a_netrc_entry_does_not_replace_the_key_and_a_proxy_is_still_used(monkeypatch):
    """The mock is the proxy, so the server's name is never looked up."""
    Path("netrc").write_text("machine llm.invalid login me password other\n")
    with running(key="Bearer right-key", **QUICK) as mock:
        for name, value in {
            "NETRC": "netrc",
            "http_proxy": mock.url,
            "no_proxy": "",
            "VERIBENCH_API_KEY": "right-key",
        }.items():
            monkeypatch.setenv(name, value)
        assert plan(["--server", "http://llm.invalid"]).cells[0].spec.source == "mock"
        assert loaded(mock, server="http://llm.invalid").status == "PASS"
