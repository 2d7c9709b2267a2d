"""Finds the route and the fields that a server takes, with a few short requests."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from veribench.benchmarks.serving.stream import Reply
from veribench.core.credentials import KEY_VARIABLE
from veribench.core.errors import Failure, Skip
from veribench.core.notices import Fault

ROUTES = {"chat": "chat/completions", "completions": "completions"}
TRIAL_TOKENS = 4


@dataclass(frozen=True)
class Dialect:
    route: str
    length_field: str = "max_tokens"  # Ollama ignores max_completion_tokens
    ignores_the_end: bool = True
    is_greedy: bool = True

    def body(self, model: str, prompt: str, tokens: int, in_full: bool) -> dict[str, Any]:
        """`in_full`: the reply should have all its tokens, whether or not the model has finished."""
        body = {"model": model, "stream": True, "stream_options": {"include_usage": True}, self.length_field: tokens}
        body |= {"messages": [{"role": "user", "content": prompt}]} if self.route == "chat" else {"prompt": prompt}
        if self.is_greedy:
            body["temperature"] = 0
        if self.ignores_the_end and in_full:
            body["ignore_eos"] = True
        return body


def _candidates(route: str) -> list[Dialect]:
    plain = Dialect(route, ignores_the_end=False)
    newer = [replace(plain, length_field="max_completion_tokens", is_greedy=False)] if route == "chat" else []
    return [Dialect(route), plain, *newer]


async def find_dialect(route: str | None, try_it: Callable[[Dialect], Awaitable[Reply]]) -> tuple[Dialect, Reply]:
    """Chat, unless `route` says otherwise or the server has only completions."""
    refusal = None
    for name in [route] if route else ROUTES:
        for dialect in _candidates(name):
            reply = await try_it(dialect)
            record = reply.record
            if reply.refusal == "key":
                raise Skip(f"the server refuses us ({record.detail}). Put its key in {KEY_VARIABLE}")
            if not record.error and (record.output_tokens or 0) <= TRIAL_TOKENS + 1:
                return dialect, reply
            if record.error and not reply.refusal:
                raise failed_when_idle(reply)
            refusal = refusal or record.detail or f"it wrote {record.output_tokens} tokens, asked for {TRIAL_TOKENS}"
            if reply.refusal == "route":
                break
    raise Failure(Fault.REQUESTS_FAILED.saying(f"the server takes none of our requests: {refusal}"))


def failed_when_idle(reply: Reply) -> Failure:
    return Failure(Fault.REQUESTS_FAILED.saying(f"{reply.record.error}, even with no load: {reply.record.detail}"))
