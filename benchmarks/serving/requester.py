"""Sends requests in the format that a server accepts, which a few short probe requests find out."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from veribench.benchmarks.serving import prompts
from veribench.benchmarks.serving.stream import Endpoint, Reply, new_session, send
from veribench.core.common.errors import Failure, Skip
from veribench.core.common.notices import Fault
from veribench.core.process.credentials import KEY_VARIABLE, log_server_text
from veribench.core.schema.serving import Request

ROUTES = {"chat": "chat/completions", "completions": "completions"}
PROBE_TOKENS = 4
USUAL_MINIMUM_TOKENS = 16  # Some APIs refuse a lower limit.
MAX_FAILED_TRIALS = 2
MAX_QUOTES_PER_ROUND = 10
STREAMED_SHARE = 0.95  # If a reply's text holds a smaller share of the counted tokens, the server hides some.


@dataclass(frozen=True)
class RequestFormat:
    """One format of request: its route, and the optional fields that the server accepts."""

    route: str
    length_field: str = "max_tokens"  # Ollama ignores max_completion_tokens
    ignores_eos: bool = True
    is_greedy: bool = True
    asks_for_usage: bool = True  # a server that refuses this may send its counts anyway
    probe_tokens: int = PROBE_TOKENS

    def body(self, model: str, prompt: str, tokens: int, force_length: bool) -> dict[str, Any]:
        """Return a request's JSON.

        With `force_length`, the server is asked for all `tokens` even if the model has finished.
        """
        body = {"model": model, "stream": True, self.length_field: tokens}
        body |= {"messages": [{"role": "user", "content": prompt}]} if self.route == "chat" else {"prompt": prompt}
        if self.asks_for_usage:
            body["stream_options"] = {"include_usage": True}
        if self.is_greedy:
            body["temperature"] = 0
        if self.ignores_eos and force_length:
            body["ignore_eos"] = True
        return body


def _candidates(route: str) -> Iterator[RequestFormat]:
    """Yield the formats to try, from the one that controls the most."""
    yield RequestFormat(route)
    for asks_for_usage in (True, False):
        yield (full := RequestFormat(route, asks_for_usage=asks_for_usage, probe_tokens=USUAL_MINIMUM_TOKENS))
        yield (plain := replace(full, ignores_eos=False))
        if route == "chat":
            yield replace(plain, length_field="max_completion_tokens", is_greedy=False)


class Requester:
    """Sends requests to one server. Create it inside the event loop, and await `probe` before anything else."""

    def __init__(self, endpoint: Endpoint, timeout_s: float) -> None:
        self.endpoint = endpoint
        self.failed_trials: list[str] = []  # The kinds of error that the idle server gave.
        self.session = new_session(endpoint, timeout_s)
        self._quoted: set[str] = set()

    async def probe(self, route: str | None) -> None:
        """Find the request format, whether the model reasons, and how many tokens the server counts in our prompts."""
        self.first_reply = await self._find_request_format(route)
        self.uses_reasoning = self.first_reply.has_reasoning
        longer = await self.send_probe(prompts.story_prompt(prompts.LONG_PROBE_WORDS))
        if longer.record.error:
            raise self._failure_when_idle(longer)
        counts = (reply.record.prompt_tokens or 0 for reply in (self.first_reply, longer))
        self.token_estimate = prompts.TokenEstimate.from_counts(*counts)

    async def _find_request_format(self, route: str | None) -> Reply:
        """Set the first format that the server accepts, and return its reply. Chat is tried before completions."""
        refusals = []
        for name in [route] if route else ROUTES:
            for request_format in _candidates(name):
                self.request_format = request_format
                reply = await self.send_probe(prompts.story_prompt(prompts.SHORT_PROBE_WORDS))
                record, limit = reply.record, self.request_format.probe_tokens
                if reply.refusal == "key":
                    self.log_server_message(reply.error_message)
                    raise Skip(f"the server denies access ({record.detail}). Put its key in {KEY_VARIABLE}")
                if not record.error and (record.output_tokens or 0) <= limit + 1:
                    return reply
                if record.error and not reply.refusal:
                    raise self._failure_when_idle(reply)
                record.detail = record.detail or f"it wrote {record.output_tokens} tokens, asked for {limit}"
                refusals.append(reply)
                if reply.refusal == "route":
                    break
        self.log_server_message(refusals[0].error_message)
        raise Failure(
            Fault.REQUESTS_FAILED.message(f"the server accepts no request format: {refusals[0].record.detail}")
        )

    async def send(self, text: str, tokens: int, force_length: bool, due: float, model: str | None = None) -> Reply:
        """Send one request. `due` is on the clock of `time.perf_counter`."""
        body = self.request_format.body(model or self.endpoint.model, text, tokens, force_length)
        return await send(self.session, self.endpoint, ROUTES[self.request_format.route], body, due)

    async def send_when_idle(self, text: str, tokens: int, force_length: bool) -> Reply:
        """Send a request before or after the load. A few faults are tried again, and noted in `failed_trials`."""
        while True:
            reply = await self.send(text, tokens, force_length, time.perf_counter())
            is_final = reply.refusal or reply.is_only_hidden_reasoning or len(self.failed_trials) >= MAX_FAILED_TRIALS
            if not reply.record.error or is_final:
                return reply
            self.log_server_message(reply.error_message)
            self.failed_trials.append(reply.record.error)

    async def send_probe(self, text: str) -> Reply:
        """Ask for a few tokens. Hidden reasoning may use them all up, and the reply still counts the prompt."""
        reply = await self.send_when_idle(text, self.request_format.probe_tokens, force_length=True)
        if reply.is_only_hidden_reasoning:
            reply.record.error = reply.record.detail = None
        return reply

    def log_server_message(self, message: str) -> None:
        """Write the server's message to the log, unless it is there already or the log has enough of them."""
        if message and message not in self._quoted and len(self._quoted) < MAX_QUOTES_PER_ROUND:
            self._quoted.add(message)
            log_server_text(message)

    def _failure_when_idle(self, reply: Reply) -> Failure:
        self.log_server_message(reply.error_message)
        return Failure(Fault.REQUESTS_FAILED.message(f"{reply.record.error}, even with no load: {reply.record.detail}"))


class HiddenTokenDetector:
    """Finds out whether a server counts tokens that it never streams, without saying so. They would lower the TPOT.

    A reply with fewer chunks than tokens may hide some, or hold several in each chunk. So after the load, the server
    counts the text of the most doubtful such reply, as the prompt of a probe request.
    """

    def __init__(self, requester: Requester) -> None:
        self._requester = requester
        self._suspects: list[Request] = []
        self._most_suspect = (math.inf, "", 0.0)  # Its characters per token, its text, and its fewest tokens.

    def add(self, reply: Reply) -> None:
        """Note one complete reply of the load."""
        min_tokens = STREAMED_SHARE * ((reply.record.output_tokens or 0) - reply.hidden_tokens) - 2
        if reply.chunks < min_tokens:
            self._suspects.append(reply.record)
            self._most_suspect = min(self._most_suspect, (len(reply.text) / min_tokens, reply.text, min_tokens))

    async def drop_false_times(self) -> None:
        """Remove the TPOT from each suspect reply, unless the server shows that it streams all its tokens."""
        if not self._suspects:
            return
        (_, text, min_tokens), estimate = self._most_suspect, self._requester.token_estimate
        counted = (
            await self._requester.send_probe(prompts.story_prompt(prompts.SHORT_PROBE_WORDS) + text)
        ).record.prompt_tokens or 0
        if counted - estimate.overhead - prompts.SHORT_PROBE_WORDS * estimate.per_word < min_tokens:
            for record in self._suspects:
                record.later_tokens = 0
