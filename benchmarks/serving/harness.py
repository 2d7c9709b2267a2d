"""A load of requests on any server that speaks OpenAI's protocol. A subclass says where that is, and what it runs."""

import asyncio
import contextlib
import gc
import itertools
import random
import sys
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any, cast

from veribench.benchmarks.base.built_in import BuiltIn
from veribench.benchmarks.samples.drawn import samples_of
from veribench.benchmarks.serving import load_warnings, prompts
from veribench.benchmarks.serving.answers import GarbageCheck, KnownAnswers
from veribench.benchmarks.serving.prompts import MadeUpPrompts, OwnPrompts, Prompt
from veribench.benchmarks.serving.requester import HiddenTokens, Requester
from veribench.benchmarks.serving.stream import Address, Reply
from veribench.benchmarks.serving.traffic import Traffic
from veribench.core.analysis.metrics.definitions import (
    EACH_REQUEST,
    EACH_TOKEN,
    FIRST_TOKEN,
    METRICS,
    OUTPUT_TOKEN,
    Timed,
    figure_for,
)
from veribench.core.analysis.metrics.load import (
    Rates,
    answers_under_load,
    load_size,
    mean_sizes,
    rates,
    steady_replies,
    tally,
    token_times_ms,
)
from veribench.core.common.errors import Skip
from veribench.core.common.notices import Caution
from veribench.core.harness import Validator
from veribench.core.schema import SERVING, Figure, Origin, Report, TimedInput
from veribench.core.schema.serving import Request
from veribench.core.worker.loop import Sample
from veribench.core.worker.round import RoundInProgress

# MERGED: A round whose timed part is a load of requests, not a loop of steps.


class LoadRound(RoundInProgress):
    def warm_up(self) -> None:
        """The load has a ramp-up of its own."""

    def time(self) -> None:
        harness, recording = cast("ServingHarness", self._harness), self._recording
        with self._monitor.watching():
            traffic = harness.load_the_server()
        requests = self._round.requests = sorted(traffic.requests, key=lambda each: each.due_ms)
        found = rates(requests, traffic.window, harness.spec)
        steady = steady_replies(requests)
        self._round.tally = tally(requests, found, harness.spec)
        self._round.energy = self._monitor.energy({"token": sum(each.output_tokens or 0 for each in requests)})
        recording.samples_ms = [each.latency_ms for each in steady]
        recording.series[FIRST_TOKEN] = [each.ttft_ms or 0 for each in steady]
        recording.series[OUTPUT_TOKEN] = token_times_ms(steady)
        if found.tokens:
            recording.series[EACH_TOKEN], recording.series[EACH_REQUEST] = (
                [1000 / found.tokens],
                [1000 / found.requests],
            )
        recording.last_output = traffic, steady, found

    def finish(self, profile: bool = False) -> Report:
        report = super().finish(profile)
        report.round.outliers = report.round.first_call_ms = None
        return report


REQUEST_TIMEOUT_S = 300


class ServingHarness(BuiltIn):
    """`load_model` returns an Address."""

    use_case = SERVING
    served = True
    round_class = LoadRound
    _runner: asyncio.Runner | None = None

    @cached_property
    def own_prompts(self) -> list[str]:
        return [row.text or "" for row in samples_of(self.spec.data).rows] if self.spec.data else []

    def prepare_inputs(self) -> None:
        """Finds how to talk to the server, and how long a prompt of ours is to it."""
        _allow_many_connections()
        self._runner, self._cut_at = asyncio.Runner(), 0
        self._runner.run(self._probe_the_server())

    def connect(self) -> Address:
        raise NotImplementedError

    def load_model(self) -> Address:
        self.address = self.connect()
        return self.address

    @property
    def route(self) -> str | None:
        return self.params.get("route")

    async def check_the_model(self, requester: Requester) -> None:
        """Raise Skip if the server would answer with another model than the one that was asked for."""

    async def _probe_the_server(self) -> None:
        spec, shared = self.spec, self.params.get("shared_prefix_tokens", 0)
        timeout_s = spec.request_timeout_s or min(REQUEST_TIMEOUT_S, spec.timeout_s / 4)
        self._requester = requester = Requester(self.address, timeout_s)
        await requester.probe(self.route)
        await self.check_the_model(requester)
        self._prompts: MadeUpPrompts | OwnPrompts
        if self.own_prompts:
            first = self.round_number * load_size(spec).most
            self._prompts = own = OwnPrompts(self.own_prompts, requester.rate, shared, first)
            longest = await self._find_the_cut(own.of(own.longest).text)
            filler_words = round((longest - requester.rate.overhead - shared) / requester.rate.per_word)
        else:
            self._prompts = MadeUpPrompts(requester.rate, self.params["prompt_tokens"], shared)
            await self._find_the_cut(next(self._prompts).text)
            filler_words = self._prompts.own_words
        self._known_answers = KnownAnswers(requester, self._prompts.shared, filler_words, self.params["max_tokens"])

    async def _find_the_cut(self, longest: str) -> int:
        """A server that cuts prompts counts no more in a longer one. Return about the tokens in `longest`, or 0."""
        both = (f"{prompts.words(count)} {longest}" for count in (5, 25))
        counts = [(await self._requester.trial(text)).record.prompt_tokens for text in both]
        if counts[0] and counts[1] and counts[1] < counts[0] + 10:
            self._cut_at = counts[1]
        return counts[0] or 0

    async def _send(self, prompt: Prompt, due: float) -> Reply:
        reply = await self._requester.send(prompt.text, self.params["max_tokens"], True, due)
        record, counted = reply.record, reply.record.prompt_tokens
        if counted is not None and (counted < prompt.fewest_tokens or 0 < self._cut_at == counted):
            record.error, record.detail = "cut prompt", f"the server read only {counted} tokens of a prompt"
        elif reply.is_all_hidden and self._requester.reasons:
            record.detail = f"hidden reasoning used all {self.params['max_tokens']} tokens. Raise --max_tokens"
        self._requester.quote(reply.error_words)
        return reply

    def sample(self, model: Address, inputs: None) -> Sample:
        """Send one request to the idle server, which shows how long one takes and what the server writes."""
        assert self._runner
        prompt, requester = next(self._prompts), self._requester
        reply = self._runner.run(self._send(prompt, time.perf_counter()))
        record = reply.record
        if reply.refusal == "body":
            raise Skip(
                f"the server refuses a request of this size ({record.detail}). Change --prompt_tokens or --max_tokens"
            )
        if reply.is_all_hidden and requester.reasons:
            raise Skip(f"no token can be timed, since {record.detail}")
        requester.failed_trials += [record.error] if record.error else []
        self._idle_latency_s = 0 if record.error else record.latency_ms / 1000
        self._garbage = GarbageCheck(requester, self.params["max_tokens"], prompt.text, reply)
        return record.latency_ms, None, None

    def load_the_server(self) -> Traffic:
        assert self._runner
        spec, questions = self.spec, itertools.cycle(self._known_answers.right_when_idle)
        hidden_tokens = HiddenTokens(self._requester)

        async def ask(due: float, is_a_question: bool) -> Request:
            if is_a_question and (question := next(questions, None)):
                return (await self._known_answers.ask(question, due)).record
            reply = await self._send(prompt := next(self._prompts), due)
            if not reply.record.error:
                self._garbage.add(prompt.text, reply)
                hidden_tokens.add(reply)
            return reply.record

        gc.freeze()  # or a full collection would stall every stream
        traffic = Traffic(ask, load_size(spec), patience_s=spec.timeout_s / 2)
        if spec.rate:
            self._runner.run(traffic.at_a_rate(spec.rate, random.Random(self.round_number), spec.warmup is None))
        else:
            self._runner.run(traffic.of_users(spec.concurrency or 1, self._idle_latency_s, spec.warmup is None))
        self._runner.run(hidden_tokens.drop_false_times())
        return traffic

    def check(self, model: Address, inputs: None, output: Any, v: Validator, final: bool) -> None:
        assert self._runner
        if final:
            self._check_the_load(v, *output)
            v.checks += (checks := self._runner.run(self._garbage.after_the_load()))
            if not checks and output[1]:
                detail = "the server repeats itself also when idle, so its replies were not checked for garbage"
                self.warnings.append(Caution.NOT_COMPARED.saying(detail))
        elif not self.spec.no_known_answers:
            v.checks += self._runner.run(self._known_answers.check_when_idle())

    def _check_the_load(self, v: Validator, traffic: Traffic, steady: Sequence[Request], found: Rates) -> None:
        sent = sum(each.phase == "steady" and each.is_right is None for each in traffic.requests)
        v.expect("whole_replies", steady, f"{len(steady)} of {sent} steady requests were answered in full", "finite")
        if steady and not found.tokens:
            v.expect("steady_window", False, "no token came within it. Raise --iterations or --warmup", "finite")
        v.checks += answers_under_load(traffic.requests)
        for name, value in mean_sizes(steady).items():
            v.record(name, value)
        self._warn(traffic, steady, found)

    def _warn(self, traffic: Traffic, steady: Sequence[Request], found: Rates) -> None:
        reusable = self._requester.rate.overhead + self.params.get("shared_prefix_tokens", 0)
        self.warnings += load_warnings.of_the_client(traffic.lags_ms, steady)
        self.warnings += load_warnings.of_the_replies(steady, self.params["max_tokens"], reusable)
        if self.spec.rate:
            self.warnings += load_warnings.of_the_queue(steady, self.spec.rate, found.requests)
        if not traffic.is_steady:
            detail = "the round ended, or its window opened, before the server settled. Raise --timeout or --iterations"
            self.warnings.append(Caution.NOT_STEADY.saying(detail))
        if failed := self._requester.failed_trials:
            detail = f"{len(failed)} before the load ({', '.join(dict.fromkeys(failed))})"
            self.warnings.append(Caution.FAILED_TRIALS.saying(detail))

    def figures(self) -> dict[str, Figure]:
        own = (name for name, each in METRICS.items() if isinstance(each, Timed) and SERVING in each.use_cases)
        return {name: figure_for(name) for name in own}

    def workload(self, inputs: None) -> Any:
        sizes = [self.params.get(name) for name in ("max_tokens", "shared_prefix_tokens")]
        prompt = self.spec.data.digest if self.spec.data else self.params["prompt_tokens"]
        # A search's answer depends on what it must hold.
        return [self._requester.dialect.route, prompt, *sizes, *([self.spec.budget] if self.spec.find_capacity else [])]

    def timed_inputs(self, inputs: None) -> list[TimedInput]:
        origin: Origin = "user" if self.spec.data or "prompt_tokens" in self.spec.params else "guess"
        length = round(self.metrics.get("prompt_tokens", self.params["prompt_tokens"]))
        values: Any = "data" if self.spec.data else "noise"
        return [
            TimedInput(
                name=f"{self._requester.dialect.route} prompt", shape=[length], shape_from=origin, values_from=values
            )
        ]

    def memory(self, host_growth_gb: float) -> dict[str, float]:
        """The client's is no figure of the server."""
        return {}

    def close(self) -> None:
        if self._runner:
            with contextlib.suppress(AttributeError):  # it never got as far as a session
                self._runner.run(self._requester.session.close())
            self._runner.close()
            self._runner = None


def _allow_many_connections() -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536) if hard > 0 else 10_240), hard))
