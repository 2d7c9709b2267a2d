"""Helpers that run a short load test on the mock server, from this process."""

from veribench.benchmarks.openai.serving import OpenAiServing

from helpers import measure_here

QUICK = {"ttft_s": 0.002, "gap_s": 0.0005}
SMALL = ["--max_tokens", 8, "--rounds", 1]


def loaded(mock, params=None, **spec):
    fields = {"use_case": "serving", "precision": "native", "device": "auto", "warmup": None, "iterations": 20}
    fields |= {"server": mock.url, "source": "mock", "params": {"max_tokens": 8} | (params or {})}
    return measure_here(OpenAiServing, **fields | ({} if "rate" in spec else {"concurrency": 4}) | spec)


def steady(result):
    return [each for each in result.rounds[0].requests if each.phase == "steady"]


def is_long(prompt):
    return len(prompt.split()) > 100
