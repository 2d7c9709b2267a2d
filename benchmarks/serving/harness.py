"""Puts a load of requests on any server that speaks OpenAI's protocol, and checks its replies."""

import asyncio
import contextlib
import gc
import itertools
import random
import sys
import time
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, cast

from veribench.benchmarks.base.built_in import BuiltInHarness
from veribench.benchmarks.samples.loading import load_samples
from veribench.benchmarks.serving import load_warnings, prompts
from veribench.benchmarks.serving.answer_checks import GarbageCheck, KnownAnswers
from veribench.benchmarks.serving.prompts import Prompt, SyntheticPrompts, UserPrompts
from veribench.benchmarks.serving.requester import HiddenTokenDetector, Requester
from veribench.benchmarks.serving.stream import Endpoint, Reply
from veribench.benchmarks.serving.traffic import Traffic
from veribench.core.analysis.metrics.definitions import (
    EACH_REQUEST,
    EACH_TOKEN,
    FIRST_TOKEN,
    METRICS,
    OUTPUT_TOKEN,
    TimedMetric,
    figure_for,
)
from veribench.core.analysis.metrics.load import (
    Rates,
    known_answer_check_under_load,
    load_size,
    mean_sizes,
    steady_replies,
    steady_state_rates,
    tally_requests,
    times_per_output_token_ms,
)
from veribench.core.common.errors import Skip
from veribench.core.common.notices import WarningKind
from veribench.core.harness import Validator
from veribench.core.schema import SERVING, Figure, Report, ShapeOrigin, TimedInput
from veribench.core.schema.serving import Request
from veribench.core.worker.loop import Sample
from veribench.core.worker.round import RoundInProgress

REQUEST_TIMEOUT_S = 300


class LoadRound(RoundInProgress):
    """A round whose timed part is a load of concurrent requests instead of a loop of calls."""

    def warm_up(self) -> None:
        """Do nothing, since the load has its own ramp-up."""

    def time(self) -> None:
        harness, recording = cast("ServingHarness", self._harness), self._recording
        with self._monitor.watching():
            traffic = harness.send_load()
        harness.discard_false_token_times()  # Its extra request must not count in the energy.
        requests = self._round.requests = sorted(traffic.requests, key=lambda request: request.due_ms)
        throughput = steady_state_rates(requests, traffic.window, harness.spec)
        steady = steady_replies(requests)
        self._round.tally = tally_requests(requests, throughput, harness.spec)
        self._round.energy = self._monitor.energy({"token": sum(request.output_tokens or 0 for request in requests)})
        recording.samples_ms = [request.latency_ms for request in steady]
        recording.series[FIRST_TOKEN] = [request.ttft_ms or 0 for request in steady]
        recording.series[OUTPUT_TOKEN] = times_per_output_token_ms(steady)
        if throughput.tokens:
            recording.series[EACH_TOKEN] = [1000 / throughput.tokens]
            recording.series[EACH_REQUEST] = [1000 / throughput.requests]
        recording.last_output = traffic, steady, throughput

    def finish(self, profile: bool = False) -> Report:
        report = super().finish(profile)
        report.round.outliers = report.round.first_call_ms = None
        return report


class ServingHarness(BuiltInHarness):
    """Measures a server under load. A subclass says where the server is; the harness's "model" is that endpoint."""

    use_case = SERVING
    served = True
    round_class = LoadRound
    _runner: asyncio.Runner | None = None

    @cached_property
    def user_prompts(self) -> list[str]:
        """Return the prompts of the user's --data, or none if synthetic prompts are to be sent."""
        return [row.text or "" for row in load_samples(self.spec.data).rows] if self.spec.data else []

    def prepare_inputs(self) -> None:
        """Find the request format that the server accepts, and how many tokens it counts in a prompt."""
        _allow_many_connections()
        self._runner, self._truncated_at = asyncio.Runner(), 0
        self._runner.run(self._probe_the_server())

    @abstractmethod
    def connect(self) -> Endpoint:
        """Start or find the server, and return its endpoint."""

    def load_model(self) -> Endpoint:
        self.endpoint = self.connect()
        return self.endpoint

    @property
    def route(self) -> str | None:
        """Return `chat` or `completions` if the user chose one, or None to try both."""
        return self.params.get("route")

    async def check_model_name(self, requester: Requester) -> None:
        """Raise Skip if the server would answer with another model than the one that was asked for."""

    async def _probe_the_server(self) -> None:
        spec, shared = self.spec, self.params.get("shared_prefix_tokens", 0)
        timeout_s = spec.request_timeout_s or min(REQUEST_TIMEOUT_S, spec.timeout_s / 4)
        self._requester = requester = Requester(self.endpoint, timeout_s)
        await requester.probe(self.route)
        await self.check_model_name(requester)
        self._prompts: SyntheticPrompts | UserPrompts
        if self.user_prompts:
            first = self.round_number * load_size(spec).max_requests
            self._prompts = user_prompts = UserPrompts(self.user_prompts, requester.token_estimate, shared, first)
            longest = await self._detect_truncation(user_prompts.prompt_for(user_prompts.longest).text)
            filler_words = round(
                (longest - requester.token_estimate.overhead - shared) / requester.token_estimate.per_word
            )
        else:
            self._prompts = SyntheticPrompts(requester.token_estimate, self.params["prompt_tokens"], shared)
            await self._detect_truncation(next(self._prompts).text)
            filler_words = self._prompts.random_word_count
        self._known_answers = KnownAnswers(requester, self._prompts.shared, filler_words, self.params["max_tokens"])

    async def _detect_truncation(self, longest: str) -> int:
        """Note the length at which the server truncates prompts, and return roughly the tokens in `longest`, or 0.

        A server that truncates counts no more tokens in a prompt that is twenty words longer.
        """
        both = (f"{prompts.random_words(count)} {longest}" for count in (5, 25))
        counts = [(await self._requester.send_probe(text)).record.prompt_tokens for text in both]
        if counts[0] and counts[1] and counts[1] < counts[0] + 10:
            self._truncated_at = counts[1]
        return counts[0] or 0

    async def _send(self, prompt: Prompt, due: float) -> Reply:
        """Send one prompt of the load, and mark the reply as an error if the server truncated the prompt."""
        reply = await self._requester.send(prompt.text, self.params["max_tokens"], True, due)
        record, counted = reply.record, reply.record.prompt_tokens
        if counted is not None and (counted < prompt.min_tokens or 0 < self._truncated_at == counted):
            record.error, record.detail = "cut prompt", f"the server read only {counted} tokens of a prompt"
        elif reply.is_only_hidden_reasoning and self._requester.uses_reasoning:
            record.detail = f"hidden reasoning used all {self.params['max_tokens']} tokens. Raise --max_tokens"
        self._requester.log_server_message(reply.error_message)
        return reply

    def sample(self, model: Endpoint, inputs: None) -> Sample:
        """Send one request to the idle server, which shows how long one takes and what the server writes."""
        assert self._runner
        prompt, requester = next(self._prompts), self._requester
        reply = self._runner.run(self._send(prompt, time.perf_counter()))
        record = reply.record
        if reply.refusal == "body":
            raise Skip(
                f"the server refuses a request of this size ({record.detail}). Change --prompt_tokens or --max_tokens"
            )
        if reply.is_only_hidden_reasoning and requester.uses_reasoning:
            raise Skip(f"no token can be timed, since {record.detail}")
        requester.failed_trials += [record.error] if record.error else []
        self._idle_latency_s = 0 if record.error else record.latency_ms / 1000
        self._garbage = GarbageCheck(requester, self.params["max_tokens"], prompt.text, reply)
        return record.latency_ms, None, None

    def send_load(self) -> Traffic:
        """Send the whole load, and return its traffic with the record of every request."""
        assert self._runner
        spec, questions = self.spec, itertools.cycle(self._known_answers.correct_when_idle)
        self._hidden_tokens = HiddenTokenDetector(self._requester)

        async def ask(due: float, is_a_question: bool) -> Request:
            if is_a_question and (question := next(questions, None)):
                return (await self._known_answers.ask(question, due)).record
            reply = await self._send(prompt := next(self._prompts), due)
            if not reply.record.error:
                self._garbage.add(prompt.text, reply)
                self._hidden_tokens.add(reply)
            return reply.record

        gc.freeze()  # A full garbage collection would stall every stream.
        traffic = Traffic(ask, load_size(spec), timeout_s=spec.timeout_s / 2)
        if spec.rate:
            self._runner.run(traffic.send_at_rate(spec.rate, random.Random(self.round_number), spec.warmup is None))
        else:
            self._runner.run(
                traffic.send_with_concurrency(spec.concurrency or 1, self._idle_latency_s, spec.warmup is None)
            )
        return traffic

    def discard_false_token_times(self) -> None:
        """Remove the time per output token from the load's records if the server counts tokens that it hides."""
        assert self._runner
        self._runner.run(self._hidden_tokens.drop_false_times())

    def check(self, model: Endpoint, inputs: None, output: Any, v: Validator, final: bool) -> None:
        assert self._runner
        if final:
            self._check_the_load(v, *output)
            checks = self._runner.run(self._garbage.check_after_load())
            v.checks += checks
            if not checks and output[1]:
                detail = "the server repeats itself also when idle, so its replies were not checked for garbage"
                self.warnings.append(WarningKind.NOT_COMPARED.message(detail))
        elif not self.spec.no_known_answers:
            v.checks += self._runner.run(self._known_answers.check_when_idle())

    def _check_the_load(self, v: Validator, traffic: Traffic, steady: Sequence[Request], throughput: Rates) -> None:
        sent = sum(request.phase == "steady" and request.is_right is None for request in traffic.requests)
        v.expect("whole_replies", steady, f"{len(steady)} of {sent} steady requests were answered in full", "finite")
        if steady and not throughput.tokens:
            v.expect("steady_window", False, "no token arrived while timed. Raise --iterations or --warmup", "finite")
        v.checks += known_answer_check_under_load(traffic.requests)
        for name, value in mean_sizes(steady).items():
            v.record(name, value)
        self._warn(traffic, steady, throughput)

    def _warn(self, traffic: Traffic, steady: Sequence[Request], throughput: Rates) -> None:
        reusable = self._requester.token_estimate.overhead + self.params.get("shared_prefix_tokens", 0)
        self.warnings += load_warnings.client_lag_warnings(traffic.lags_ms, steady)
        self.warnings += load_warnings.reply_warnings(steady, self.params["max_tokens"], reusable)
        if self.spec.rate:
            self.warnings += load_warnings.queue_warnings(steady, self.spec.rate, throughput.requests)
        if not traffic.is_steady:
            detail = "the round ended, or its window opened, before the server settled. Raise --timeout or --iterations"
            self.warnings.append(WarningKind.NO_STEADY_STATE.message(detail))
        if failed := self._requester.failed_trials:
            detail = f"{len(failed)} before the load ({', '.join(dict.fromkeys(failed))})"
            self.warnings.append(WarningKind.FAILED_TRIALS.message(detail))

    def figures(self) -> dict[str, Figure]:
        return {
            name: figure_for(name)
            for name, metric in METRICS.items()
            if isinstance(metric, TimedMetric) and SERVING in metric.use_cases
        }

    def workload(self, inputs: None) -> Any:
        sizes = [self.params.get(name) for name in ("max_tokens", "shared_prefix_tokens")]
        prompt = self.spec.data.digest if self.spec.data else self.params["prompt_tokens"]
        work = [self._requester.request_format.route, prompt, *sizes]
        if self.spec.find_capacity:  # The capacity depends on the budget that the server must meet.
            work.append(self.spec.budget)
        return work

    def timed_inputs(self, inputs: None) -> list[TimedInput]:
        origin: ShapeOrigin = "user" if self.spec.data or "prompt_tokens" in self.spec.params else "guess"
        length = round(self.metrics.get("prompt_tokens", self.params["prompt_tokens"]))
        values: Any = "data" if self.spec.data else "noise"
        return [
            TimedInput(
                name=f"{self._requester.request_format.route} prompt",
                shape=[length],
                shape_from=origin,
                values_from=values,
            )
        ]

    def memory(self, host_growth_gb: float) -> dict[str, float]:
        """Return nothing, since the client's memory says nothing about the server."""
        return {}

    def close(self) -> None:
        if self._runner:
            with contextlib.suppress(AttributeError):  # The probe failed before it opened a session.
                self._runner.run(self._requester.session.close())
            self._runner.close()
            self._runner = None


def _allow_many_connections() -> None:
    """Raise the limit on open files, since each request in flight holds a socket."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536) if hard > 0 else 10_240), hard))
