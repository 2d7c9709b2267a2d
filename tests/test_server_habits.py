"""Servers that would give a wrong figure or a false pass, healthy ones with odd habits, and those that echo secrets."""

import base64
import html
import json
import os
import shutil
import ssl
import subprocess
from pathlib import Path
from urllib.parse import quote

from veribench.benchmarks.openai.api import SERVER_IDENTIFIERS
from veribench.benchmarks.serving.answers import looks_like_garbage
from veribench.benchmarks.serving.stream import Reply, _EventReader
from veribench.core.analysis.metrics.load import Window, rates
from veribench.core.common.errors import Failure, Skip
from veribench.core.process.credentials import hidden, quote_the_server
from veribench.core.schema import Spec
from veribench.core.schema.serving import Request

import pytest

from helpers import check, lacking, plan
from load_helpers import QUICK, SMALL, loaded, steady
from openai_mock import running

KEY = "sk-TOPSECRET/ab+cd=&0123456789"


@pytest.mark.parametrize(
    "echo",
    [
        json.dumps(KEY).replace("/", "\\/"),
        json.dumps(json.dumps(KEY).replace("/", "\\/")),
        "".join(f"\\u{ord(each):04x}" for each in KEY),
        quote(quote(KEY, safe="")),
        html.escape(KEY).replace("/", "&#x2F;"),
        KEY.lower(),
        KEY.encode().hex(),
        *(base64.b64encode(f"{start}{KEY}".encode()).decode() for start in ("", "B", "Be")),
        f"{KEY[:7]}...{KEY[-4:]}",
        f"{KEY[:12]}\n{KEY[12:]}",
    ],
)
def test_a_key_is_hidden_however_it_is_echoed(monkeypatch, capsys, echo):
    monkeypatch.setenv("VERIBENCH_API_KEY", KEY)
    quote_the_server(f"bad key: {echo}, try again")
    left = capsys.readouterr().err.removeprefix("The server said: bad key: ").removesuffix(", try again\n")
    assert "***" in left and sum(map(str.isalnum, left)) <= 6, left
    assert hidden(r"C:\new 100%25 &amp; more") == r"C:\new 100%25 &amp; more"


@pytest.mark.server
def test_what_a_server_echoes_reaches_only_the_terminal_and_the_log(bench):
    Path("prompts.txt").write_text("a long and harmless prompt with many words\npatient ZQX7 has diabetes\n")

    def echo(prompt, key):
        return "ZQX7" in prompt and json.dumps({"error": "content_filter", "input": prompt, "key": key}).replace(
            "/", "\\/"
        )

    with running(echoes=echo, **QUICK) as mock:
        env = {"VERIBENCH_API_KEY": KEY, "HOME": Path.cwd().parent}
        outcome = bench("--server", mock.url, "--data", "prompts.txt", *SMALL, "--warmup", 0, env=env)
    files = {file.suffix: file.read_text() for file in bench.folder.glob("*.*")}
    logs = "".join(file.read_text() for file in bench.folder.rglob("*.log"))
    assert files.keys() == {".json", ".jsonl", ".csv", ".md", ".html"}
    assert "HTTP 400, refused by a content filter" in outcome.result["reason"]
    assert [suffix for suffix, text in files.items() if "ZQX7" in text] == []
    assert "ZQX7" in logs and "ZQX7" in outcome.err
    assert "TOPSECRET" not in "".join([*files.values(), logs, outcome.out, outcome.err])
    assert (str(Path.cwd().parent) in files[".jsonl"], outcome.history[0]["id"]) == (False, outcome.result["id"])


@pytest.mark.parametrize(
    "server", [{"answers_as": "echo"}, {"answers_as": "mock"}, {"answers_as": "mock", "lists": False}, {}]
)
def test_a_server_that_answers_to_any_name_is_not_measured_under_another(server):
    with running(**QUICK | server) as mock, pytest.raises(Skip, match="answers to any name, and has mock, not big"):
        loaded(mock, source="big")


def test_a_gateways_alias_is_measured_and_the_result_names_what_served():
    with running(aliases={"big": "llama-70b"}, **QUICK) as mock:
        result = loaded(mock, source="big")
    assert (result.status, result.ran.model) == ("PASS", "llama-70b")


def test_a_key_that_may_not_list_models_needs_only_their_name():
    with running(lists=False) as mock:
        assert not plan(["--server", mock.url, "--model", "mock"]).cells[0].skip


def test_sglangs_type_of_activations_is_not_the_precision(monkeypatch):
    def precision(**told):
        monkeypatch.setattr("veribench.benchmarks.openai.api._get_json", lambda *_: told)
        return SERVER_IDENTIFIERS["sglang"](None, "model").precision

    assert (precision(dtype="float16", quantization=None), precision(dtype="half", quantization="awq")) == (None, "awq")


def tpot_of(chunks, tokens, **usage):
    """Each chunk is its text, and the number of the token with which it arrives. A token takes 10 ms."""
    events, reply = _EventReader(), Reply(Request())
    for text, token in chunks:
        events._add_event({"choices": [{"delta": {"content": text}}]}, 0.01 * token)
    counts = {"prompt_tokens": 9, "completion_tokens": tokens} | usage
    events._add_event({"choices": [{"finish_reason": "length"}], "usage": counts}, 0.01 * token)
    events.complete(reply)
    reply.record.ttft_ms, reply.record.latency_ms = 1000 * events.times[0], 1000 * events.last_at
    return reply.record.tpot_ms


def singly(first, last):
    return [(" word", token) for token in range(first, last + 1)]


REASONING = {"completion_tokens_details": {"reasoning_tokens": 48}}


@pytest.mark.parametrize(
    ("chunks", "tokens", "usage", "tpot_ms"),
    [
        (singly(1, 64), 64, {}, 10),
        (singly(49, 64), 64, REASONING, 10),
        (singly(49, 64), 16, REASONING | {"total_tokens": 9 + 16 + 48}, 10),  # counted beside the completion
        ([(" word" * 20, 20), *singly(21, 256)], 256, {}, 10),
        ([(" word", 20)] * 20 + singly(21, 40), 40, {}, 10),  # twenty events in one packet
        ([(" word", 1), *((" word" * 3, token) for token in range(4, 65, 3))], 64, {}, 10),
        ([*singly(1, 8), *(("", token) for token in range(9, 65))], 64, {}, 10),  # special tokens have no text
        ([(" word" * 20, 20), (" word" * 20, 40)], 40, {}, None),
    ],
)
def test_the_time_for_each_token_is_true_or_missing(chunks, tokens, usage, tpot_ms):
    assert tpot_of(chunks, tokens, **usage) == pytest.approx(tpot_ms)


@pytest.mark.parametrize(
    ("server", "later_tokens"),
    [
        ({"hidden": 12}, 11),
        ({"hidden": 12, "admits_hiding": False}, 0),
        ({"first_chunk": 5}, 19),
        ({"first_chunk": 12}, 0),
    ],
)
def test_a_budget_is_never_met_by_tokens_that_were_not_streamed(server, later_tokens):
    with running(ttft_s=0.002, gap_s=0.004, **server) as mock:
        result = loaded(mock, {"max_tokens": 24}, iterations=4, concurrency=1, budget={"tpot_p50_ms": 0.01})
    assert max(each.later_tokens for each in steady(result)) == later_tokens
    assert result.fault == ("over budget" if later_tokens else "budget unproven")


def test_a_request_without_a_time_for_its_tokens_is_no_goodput():
    requests = [Request(ttft_ms=1, latency_ms=1000, output_tokens=9, later_tokens=later) for later in (8, 0)]
    found = rates(requests, Window(0, 1000), Spec(concurrency=2, budget={"tpot_p95_ms": 500}))
    assert (found.requests, found.good_requests) == (2, 1)


@pytest.mark.parametrize("server", [{"fewest_tokens": 16}, {"opened_thoughts": 30}, {"hidden": 30}])
def test_healthy_servers_that_need_more_tokens_pass(server):
    with running(ttft_s=0.002, gap_s=0, **server) as mock:
        result = loaded(mock, {"max_tokens": 40})
    assert (result.status, result.check_level) == ("PASS", "known_answer"), result.reason
    assert "failed trials" not in result.warning_kinds.values()


def test_hidden_reasoning_that_outlasts_the_load_says_what_to_raise():
    with running(hidden=30, **QUICK) as mock, pytest.raises(Skip, match=r"used all 8 tokens\. Raise --max_tokens"):
        loaded(mock)


def is_long(prompt):
    return len(prompt.split()) > 100


def test_long_prompts_that_are_garbled_fail_although_short_questions_are_right():
    with running(varies=True, garbles=lambda prompt, busy: is_long(prompt) and busy > 1) as mock:
        failed = {each.name for each in loaded(mock, concurrency=8).checks if not each.passed}
        assert failed == {"known_answer_under_load", "no_garbage_under_load"}
        assert "no_garbage_under_load" in loaded(mock, no_known_answers=True).reason
        mock.garbles = lambda prompt, busy: is_long(prompt)
        assert "known_answer_in_long_prompts (0 of 3 right with no load" in loaded(mock).reason
        mock.garbles = None
        assert check(loaded(mock).to_dict(), "no_garbage_under_load")["passed"]


def test_a_server_that_the_load_breaks_for_good_is_not_excused_by_its_garbage_afterwards():
    with running(varies=True) as mock:
        mock.garbles = lambda prompt, busy: mock.most_in_flight > 1
        assert "no_garbage_under_load" in loaded(mock, no_known_answers=True).reason


def test_a_model_that_repeats_itself_on_some_prompts_when_idle_too_is_not_at_fault():
    stories = []

    def every_other_story(prompt, busy):
        stories.extend([prompt] if "story" in prompt and is_long(prompt) and prompt not in stories else [])
        return prompt in stories[3::2]  # the first three go to the idle server

    with running(varies=True, garbles=every_other_story, **QUICK) as mock:
        assert loaded(mock).status == "PASS"
    assert len(stories) > 20


def test_what_looks_like_garbage():
    garbage = ["!!!!!!!!", " the the the the the the", "Once \ufffd\ufffd\ufffd\ufffd\ufffd", "的了在是我有他这 ok"]
    assert [looks_like_garbage(text, "Write.") for text in garbage] == [True] * 4
    assert not looks_like_garbage("There was a town. ------ It lay by the sea.", "Write.")
    assert not looks_like_garbage("从前有一个海边的小镇", "写一个故事")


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


def test_a_netrc_entry_takes_no_keys_place_and_a_proxy_is_still_used(monkeypatch):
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


def test_long_questions_are_shortened_to_fit_a_context_that_the_load_fills():
    with running(most_tokens=136, varies=True, **QUICK) as mock:
        assert loaded(mock).status == "PASS"
        mock.garbles = lambda prompt, busy: len(prompt.split()) > 64
        assert "known_answer_in_long_prompts (0 of 3 right" in loaded(mock).reason
        mock.garbles, mock.reasons = None, True
        assert loaded(mock).status == "PASS"


def test_prompts_that_the_load_has_spoilt_in_a_cache_do_not_excuse_their_garbage():
    spoilt = set()
    with running(varies=True) as mock:
        mock.garbles = lambda prompt, busy: (busy > 1 and spoilt.add(prompt)) or prompt in spoilt
        assert "no_garbage_under_load" in loaded(mock, no_known_answers=True).reason


def test_tokens_that_are_hidden_only_under_load_give_no_tpot():
    with running(admits_hiding=False, varies=True, ttft_s=0.002, gap_s=0.002) as mock:
        mock.garbles = lambda prompt, busy: setattr(
            mock, "hidden", 12 if mock.most_in_flight > 1 and is_long(prompt) else 0
        )
        result = loaded(mock, {"max_tokens": 24}, no_known_answers=True, budget={"tpot_p50_ms": 1000})
    assert (result.fault, "tpot_p50_ms" in result.metrics) == ("budget unproven", False)
