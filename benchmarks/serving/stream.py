"""One streamed request to an OpenAI-compatible server, and whether its reply is whole."""

import asyncio
import contextlib
import json
import os
import re
import ssl
import time
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from veribench.benchmarks.serving.client import UNTRUSTED, proxy_for, trusted_authorities, with_its_kind
from veribench.core.schema.serving import Request, RequestError

import aiohttp

LONGEST_LINE_BYTES = 4_000_000
REFUSALS = {
    **dict.fromkeys((401, 403), "key"),
    **dict.fromkeys((404, 405, 501), "route"),
    **dict.fromkeys((400, 413, 422), "body"),
}
# The finish reasons of a whole reply, in the servers' various spellings. Any other one is an error.
AT_THE_LIMIT = ("length", "max_tokens", "model_length")
GOOD_ENDINGS = (*AT_THE_LIMIT, "stop", "eos", "eos_token", "stop_sequence", "end_turn", "complete", "tool_calls")
END_OF_BODY_S = 0.25  # the longest wait for it after the last event
AT_ONCE_S = 0.0003  # events that arrive closer together than this were sent together
LARGEST_FIRST_CHUNK = 0.25  # of a reply. In a larger one, the error of estimating its tokens would show in the TPOT
ONE_WORD = re.compile(r"\s*[!-~]{0,16}\s*")


@dataclass(frozen=True)
class Address:
    base: str  # up to and including /v1
    model: str
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    query: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def is_secure(self) -> bool:
        return self.base.startswith("https")

    @cached_property
    def proxy(self) -> str | None:
        return proxy_for(self.base)


@dataclass
class Reply:
    """Only `record` is stored. The rest is the server's own, and may echo a key or the user's data."""

    record: Request
    content: str = ""
    reasoning: str = ""
    status: int | None = None
    error_words: str = ""
    model: str | None = None  # that the server says answered
    chunks: int = 0
    hidden_tokens: int = 0  # of reasoning that the server says it counted, and did not stream
    is_all_hidden: bool = False  # it reached its limit of tokens before it sent any text

    @property
    def text(self) -> str:
        return self.reasoning + self.content

    @property
    def has_reasoning(self) -> bool:
        """A chat template may open the reasoning itself, so that the reply holds only the closing tag."""
        return bool(self.reasoning or self.hidden_tokens) or self.is_all_hidden or "think>" in self.content

    @property
    def answer(self) -> str:
        """What follows its reasoning, or the reasoning if it never got further."""
        return self.content.rpartition("</think>")[2].strip() or self.text

    @property
    def refusal(self) -> str | None:
        """What the server will not take, however often it is asked."""
        return REFUSALS.get(self.status or 0)


class _Broken(Exception):
    def __init__(self, kind: RequestError, summary: str, words: str = "") -> None:
        self.kind, self.detail, self.words = kind, with_its_kind(summary, words), words


def new_session(address: Address, timeout_s: float) -> aiohttp.ClientSession:
    """llama-server drops a kept connection after a stream, so one is kept only where a new one costs a handshake."""
    if address.is_secure:
        context, path = ssl.create_default_context(), trusted_authorities()
        context.load_verify_locations(**{"capath" if os.path.isdir(path) else "cafile": path})
        connector, traces = aiohttp.TCPConnector(limit=0, ssl=context), [aiohttp.TraceConfig()]
        traces[0].on_connection_reuseconn.append(_note_the_reuse)
    else:
        connector, traces = aiohttp.TCPConnector(limit=0, force_close=True), []
    return aiohttp.ClientSession(
        connector=connector,
        headers=address.headers | {"Accept-Encoding": "identity"},
        timeout=aiohttp.ClientTimeout(total=timeout_s, ceil_threshold=1e9),
        cookie_jar=aiohttp.DummyCookieJar(),
        trace_configs=traces,
    )


async def _note_the_reuse(session: aiohttp.ClientSession, context: SimpleNamespace, params: object) -> None:
    context.trace_request_ctx["is_reused"] = True


async def _post(session: aiohttp.ClientSession, address: Address, route: str, body: Any) -> aiohttp.ClientResponse:
    """A server may close a kept connection just as we reuse it. Only then is a request sent again."""
    while True:
        connection = {"is_reused": False}
        try:
            return await session.post(
                f"{address.base}/{route}",
                json=body,
                params=address.query,
                proxy=address.proxy,
                allow_redirects=False,  # so that the key goes nowhere else
                trace_request_ctx=connection,
            )
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError):
            if not connection["is_reused"]:
                raise


async def send(session: aiohttp.ClientSession, address: Address, route: str, body: dict[str, Any], due: float) -> Reply:
    """Send one request and read its reply. `due` is on the clock of `time.perf_counter`."""
    events, reply = _Events(), Reply(record := Request())
    try:
        try:
            async with await _post(session, address, route, body) as response:
                reply.status = status = response.status
                if status == 200:
                    await events.read(response.content)
                else:
                    words = (await response.content.read(LONGEST_LINE_BYTES)).decode(errors="replace")
                if address.is_secure:
                    await _finish_the_body(response.content)
            if status != 200:
                raise _Broken("rate limited" if status == 429 else "HTTP error", f"HTTP {status}", words)
        except TimeoutError:
            raise _Broken("timeout", f"no whole reply in {session.timeout.total:g} s") from None
        except aiohttp.ClientConnectorCertificateError:
            raise _Broken("connection error", UNTRUSTED) from None
        except (aiohttp.ClientError, OSError) as error:
            raise _Broken("unfinished stream" if reply.status else "connection error", type(error).__name__) from None
        events.complete(reply)
    except _Broken as broken:
        record.error, record.detail, reply.error_words = broken.kind, broken.detail, broken.words
        events.last_at = time.perf_counter()
    record.latency_ms = 1000 * (events.last_at - due)
    record.ttft_ms = 1000 * (events.times[0] - due) if events.times else None
    return reply


async def _finish_the_body(content: aiohttp.StreamReader) -> None:
    """aiohttp drops a connection whose body was not read to its end, and the next request would pay for a handshake."""
    with contextlib.suppress(TimeoutError, aiohttp.ClientError, OSError):
        async with asyncio.timeout(END_OF_BODY_S):
            while await content.readany():
                pass


class _Events:
    """A chunk is an event from the first text on. Its own text may be empty, as that of a special token is."""

    def __init__(self) -> None:
        self.times: list[float] = []  # when each chunk arrived
        self.last_at = 0.0
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._count = 0
        self._model: object = None
        self._ending: str | None = None
        self._usage: dict[str, Any] = {}
        self._is_an_error = False

    async def read(self, content: aiohttp.StreamReader) -> None:
        rest = b""
        while chunk := await content.readany():
            now = time.perf_counter()
            *lines, rest = (rest + chunk).split(b"\n")
            if len(rest) > LONGEST_LINE_BYTES:
                raise _Broken("bad stream", "a line never ends")
            if any(line and self._is_done_after(line, now) for line in lines):
                return
        if rest.endswith(b"}"):
            self._is_done_after(rest, time.perf_counter())

    def _is_done_after(self, line: bytes, now: float) -> bool:
        name, _, value = line.partition(b":")
        if name == b"event":
            self._is_an_error = value.strip() == b"error"
        elif name == b"error" or (name == b"data" and self._is_an_error):
            raise _Broken("error event", "the stream held an error", value.decode(errors="replace"))
        elif name == b"data" and (value := value.strip()):
            if value == b"[DONE]":
                return True
            try:
                self._take(json.loads(value), now)
            except (ValueError, AttributeError, TypeError, RecursionError):
                raise _Broken("bad stream", "an event is not as the protocol has it", repr(value)) from None
        return False

    def _take(self, event: dict[str, Any], now: float) -> None:
        self._count += 1
        if event.get("error") or event.get("object") == "error":
            raise _Broken("error event", "the stream held an error", str(event.get("error") or event.get("message")))
        self._usage = dict(event.get("usage") or self._usage)
        self._model = self._model or event.get("model")
        for choice in event.get("choices") or ():
            delta, ending = choice.get("delta") or {}, choice.get("finish_reason")
            reasoning = delta.get("reasoning_content") or delta.get("reasoning")
            content = delta.get("content") or choice.get("text")
            if reasoning or content or (self.times and not ending and not self._ending):
                self._reasoning.append(str(reasoning or ""))
                self._content.append(str(content or ""))
                self.times.append(now)
                self.last_at = now
            if ending:
                self._ending, self.last_at = str(ending).lower(), now

    def complete(self, reply: Reply) -> None:
        """Fill in the reply. Raise _Broken if it is not whole."""
        reply.content, reply.reasoning, reply.chunks = "".join(self._content), "".join(self._reasoning), len(self.times)
        reply.model = self._model if isinstance(self._model, str) else None
        if not self._count:
            raise _Broken("bad stream", "the reply holds no server-sent event")
        if not self._ending:
            raise _Broken("unfinished stream", "the stream ended with no finish reason")
        if self._ending not in GOOD_ENDINGS:
            raise _Broken("error event", "the reply's finish reason is no success", f"finish reason {self._ending}")
        record, prompt, output = reply.record, self._counted("prompt_tokens"), self._counted("completion_tokens")
        reply.hidden_tokens = 0 if reply.reasoning or "think>" in reply.content else self._reasoning_tokens()
        if not reply.text.strip() or output == 0:
            reply.is_all_hidden = self._ending in AT_THE_LIMIT and prompt is not None
            record.prompt_tokens = prompt
            raise _Broken("empty reply", "the reply has no text")
        if prompt is None or output is None:
            raise _Broken("no usage", "the stream has no token counts")
        record.prompt_tokens, record.output_tokens = prompt, output
        record.cached_tokens = self._counted("cached_tokens", within="prompt_tokens_details")
        record.later_tokens = self._tokens_after_the_first_chunk(output - reply.hidden_tokens)

    def _counted(self, name: str, within: str | None = None) -> int | None:
        counts = self._usage.get(within) if within else self._usage
        count = counts.get(name) if isinstance(counts, dict) else None
        return count if type(count) is int and count >= 0 else None

    def _reasoning_tokens(self) -> int:
        """Return those among the completion's tokens. Some servers count them beside it, which their total shows."""
        reasoning = self._counted("reasoning_tokens", within="completion_tokens_details") or 0
        prompt, output, total = (self._counted(f"{name}_tokens") or 0 for name in ("prompt", "completion", "total"))
        return 0 if reasoning > output or total >= prompt + output + reasoning else reasoning

    def _tokens_after_the_first_chunk(self, streamed: int) -> int:
        """Return 0 if that cannot be told. Events that arrive together count as one chunk."""
        times, events = self.times, 1
        at_once_s = min(AT_ONCE_S, (self.last_at - times[0]) / len(times) / 10)
        while events < len(times) and times[events] - times[events - 1] <= at_once_s:
            events += 1
        first = "".join(self._reasoning[:events] + self._content[:events])
        spare = streamed - len(times)  # the tokens that share an event with another
        if spare <= 1 or ONE_WORD.fullmatch(first):
            return max(0, streamed - events)
        share = len(first) / sum(map(len, self._reasoning + self._content))
        estimate = min(max(events, round(streamed * share)), events + spare)
        return streamed - estimate if estimate <= LARGEST_FIRST_CHUNK * streamed else 0
