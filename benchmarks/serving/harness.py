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
from typing import Any

from veribench.benchmarks.built_in import BuiltIn
from veribench.benchmarks.scoring.samples import samples_of
from veribench.benchmarks.serving import cautions, prompts
from veribench.benchmarks.serving.dialect import ROUTES, TRIAL_TOKENS, Dialect, failed_when_idle, find_dialect
from veribench.benchmarks.serving.load_round import LoadRound
from veribench.benchmarks.serving.prompts import MadeUpPrompts, OwnPrompts, Prompt, TokenRate
from veribench.benchmarks.serving.stream import Address, Reply, new_session, send
from veribench.benchmarks.serving.traffic import Traffic
from veribench.core.analysis.definitions import METRICS, Timed, figure_for
from veribench.core.analysis.load import Rates, answers_under_load, mean_sizes
from veribench.core.analysis.load_size import load_size
from veribench.core.credentials import hidden
from veribench.core.errors import Skip
from veribench.core.harness import Validator
from veribench.core.measure.loop import Sample
from veribench.core.notices import Caution
from veribench.core.schema import SERVING, Figure, Origin, TimedInput
from veribench.core.serving import Request
from veribench.utils.config import texts

ANSWER_TOKENS = 24
ANSWER_TOKENS_AFTER_REASONING = 512
REQUEST_TIMEOUT_S = 300
MOST_FAILED_TRIALS = 2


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
        self._runner, self._failed_trials, self._cut_at = asyncio.Runner(), list[str](), 0
        self._runner.run(self._get_acquainted())

    def connect(self) -> Address:
        raise NotImplementedError

    def load_model(self) -> Address:
        self.address = self.connect()
        return self.address

    @property
    def route(self) -> str | None:
        return self.params.get("route")

    async def _get_acquainted(self) -> None:
        spec, shared = self.spec, self.params.get("shared_prefix_tokens", 0)
        self._session = new_session(self.address, spec.request_timeout_s or min(REQUEST_TIMEOUT_S, spec.timeout_s / 4))
        self._dialect, short = await find_dialect(
            self.route, lambda each: self._try(prompts.story(prompts.SHORT), each)
        )
        self._reasons = short.has_reasoning
        self._rate = TokenRate.between(short.record.prompt_tokens or 0, await self._count(prompts.story(prompts.LONG)))
        self._prompts: MadeUpPrompts | OwnPrompts
        if self.own_prompts:
            first = self.round_number * load_size(spec).most
            self._prompts = own = OwnPrompts(self.own_prompts, self._rate, shared, first)
            await self._find_the_cut(own.of(own.longest).text)
        else:
            self._prompts = MadeUpPrompts(self._rate, self.params["prompt_tokens"], shared)
            await self._find_the_cut(next(self._prompts).text)

    async def _find_the_cut(self, longest: str) -> None:
        """A server that cuts prompts counts no more in a longer one."""
        both = (f"{prompts.words(count)} {longest}" for count in (5, 25))
        counts = [(await self._try(text, self._dialect)).record.prompt_tokens for text in both]
        if counts[0] and counts[1] and counts[1] < counts[0] + 10:
            self._cut_at = counts[1]

    async def _try(self, text: str, dialect: Dialect, tokens: int = TRIAL_TOKENS, in_full: bool = True) -> Reply:
        """Before the load. A few faults are tried again, and told of."""
        while True:
            reply = await self._send(text, dialect, tokens, in_full, time.perf_counter())
            if not reply.record.error or reply.refusal or len(self._failed_trials) >= MOST_FAILED_TRIALS:
                return reply
            self._failed_trials.append(reply.record.error)

    async def _count(self, text: str) -> int:
        if (reply := await self._try(text, self._dialect)).record.error:
            raise failed_when_idle(reply)
        return reply.record.prompt_tokens or 0

    async def _send(self, text: str, dialect: Dialect, tokens: int, in_full: bool, due: float) -> Reply:
        body = dialect.body(self.address.model, text, tokens, in_full)
        return await send(self._session, self.address, ROUTES[dialect.route], body, due)

    async def _prompt(self, prompt: Prompt, due: float) -> Reply:
        reply = await self._send(prompt.text, self._dialect, self.params["max_tokens"], True, due)
        record, counted = reply.record, reply.record.prompt_tokens
        if counted is not None and (counted < prompt.fewest_tokens or 0 < self._cut_at == counted):
            record.error, record.detail = "cut prompt", f"the server read only {counted} tokens of a prompt"
        return reply

    async def _question(self, text: str, due: float | None = None) -> Reply:
        tokens, asked = ANSWER_TOKENS_AFTER_REASONING if self._reasons else ANSWER_TOKENS, prompts.question(text)
        if due is None:
            reply = await self._try(asked, self._dialect, tokens, in_full=False)
        else:
            reply = await self._send(asked, self._dialect, tokens, False, due)
        record = reply.record
        record.is_right = self._questions[text].lower() in reply.answer.lower()
        if not record.is_right and not record.error:
            record.detail = f"{text} {hidden(reply.answer)[:40]!r}"
        return reply

    @property
    def _questions(self) -> dict[str, str]:
        return dict(texts()["serving"][self._dialect.route])

    def sample(self, model: Address, inputs: None) -> Sample:
        """One request to the idle server, which also shows how long one takes."""
        assert self._runner
        reply = self._runner.run(self._prompt(next(self._prompts), time.perf_counter()))
        record = reply.record
        if reply.refusal == "body":
            raise Skip(
                f"the server refuses a request of this size ({record.detail}). Lower --prompt_tokens or --max_tokens"
            )
        self._failed_trials += [record.error] if record.error else []
        self._idle_latency_s = 0 if record.error else record.latency_ms / 1000
        return record.latency_ms, None, None

    def load_the_server(self) -> Traffic:
        assert self._runner
        spec, questions = self.spec, itertools.cycle(self._right_when_idle or self._questions)

        async def ask(due: float, is_a_question: bool) -> Request:
            if is_a_question:
                return (await self._question(next(questions), due)).record
            return (await self._prompt(next(self._prompts), due)).record

        gc.freeze()  # or a full collection would stall every stream
        traffic = Traffic(ask, load_size(spec), patience_s=spec.timeout_s / 2)
        if spec.rate:
            self._runner.run(traffic.at_a_rate(spec.rate, random.Random(self.round_number), spec.warmup is None))
        else:
            self._runner.run(traffic.of_users(spec.concurrency or 1, self._idle_latency_s, spec.warmup is None))
        return traffic

    def check(self, model: Address, inputs: None, output: Any, v: Validator, final: bool) -> None:
        if final:
            self._check_the_load(v, *output)
        else:
            self._check_when_idle(v)

    def _check_when_idle(self, v: Validator) -> None:
        assert self._runner
        self._right_when_idle: list[str] = []
        if self.spec.no_known_answers:
            return
        replies = {text: self._runner.run(self._question(text)) for text in self._questions}
        answered = {text: reply for text, reply in replies.items() if not reply.record.error}
        self._right_when_idle = right = [text for text, reply in answered.items() if reply.record.is_right]
        if not answered:
            first = next(iter(replies.values())).record
            detail = f"none of {len(replies)} questions was answered with no load: {first.error}, {first.detail}"
            v.expect("known_answer", False, f"{detail}. To do without them, give --no-known-answers")
            return
        detail = f"{len(right)} of {len(answered)} right with no load"
        if wrong := [reply.record.detail for reply in answered.values() if not reply.record.is_right]:
            detail += f": {wrong[0]}. For a model that knows no such things, give --no-known-answers"
        v.expect("known_answer", 3 * len(right) >= 2 * len(answered), detail)

    def _check_the_load(self, v: Validator, traffic: Traffic, steady: Sequence[Request], found: Rates) -> None:
        sent = sum(each.phase == "steady" and each.is_right is None for each in traffic.requests)
        v.expect("whole_replies", steady, f"{len(steady)} of {sent} steady requests were answered in full", "finite")
        if steady and not found.tokens:
            v.expect("steady_window", False, "no token came within it. Raise --iterations or --warmup", "finite")
        if self._right_when_idle:
            v.checks += answers_under_load(traffic.requests)
        for name, value in mean_sizes(steady).items():
            v.record(name, value)
        self._warn(traffic, steady, found)

    def _warn(self, traffic: Traffic, steady: Sequence[Request], found: Rates) -> None:
        reusable = self._rate.overhead + self.params.get("shared_prefix_tokens", 0)
        self.warnings += cautions.of_the_client(traffic.lags_ms, steady)
        self.warnings += cautions.of_the_replies(steady, self.params["max_tokens"], reusable)
        if self.spec.rate:
            self.warnings += cautions.of_the_queue(steady, self.spec.rate, found.requests)
        if not traffic.is_steady:
            detail = "the round ended, or its window opened, before the server settled. Raise --timeout or --iterations"
            self.warnings.append(Caution.NOT_STEADY.saying(detail))
        if self._failed_trials:
            detail = f"{len(self._failed_trials)} before the load ({', '.join(dict.fromkeys(self._failed_trials))})"
            self.warnings.append(Caution.FAILED_TRIALS.saying(detail))

    def figures(self) -> dict[str, Figure]:
        own = (name for name, each in METRICS.items() if isinstance(each, Timed) and SERVING in each.use_cases)
        return {name: figure_for(name) for name in own}

    def workload(self, inputs: None) -> Any:
        sizes = [self.params.get(name) for name in ("max_tokens", "shared_prefix_tokens")]
        prompt = self.spec.data.digest if self.spec.data else self.params["prompt_tokens"]
        # A search's answer depends on what it must hold.
        return [self._dialect.route, prompt, *sizes, *([self.spec.budget] if self.spec.find_capacity else [])]

    def timed_inputs(self, inputs: None) -> list[TimedInput]:
        origin: Origin = "user" if self.spec.data or "prompt_tokens" in self.spec.params else "guess"
        length = round(self.metrics.get("prompt_tokens", self.params["prompt_tokens"]))
        values: Any = "data" if self.spec.data else "noise"
        return [TimedInput(name=f"{self._dialect.route} prompt", shape=[length], shape_from=origin, values_from=values)]

    def memory(self, host_growth_gb: float) -> dict[str, float]:
        """The client's is no figure of the server."""
        return {}

    def close(self) -> None:
        if self._runner:
            with contextlib.suppress(AttributeError):  # it never got as far as a session
                self._runner.run(self._session.close())
            self._runner.close()
            self._runner = None


def _allow_many_connections() -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536) if hard > 0 else 10_240), hard))
