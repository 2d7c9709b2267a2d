"""Sends one streamed request to an OpenAI-compatible server, times its tokens and checks that the reply is complete."""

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

from veribench.benchmarks.serving.client import (
    UNTRUSTED_CERTIFICATE_MESSAGE,
    ca_bundle_path,
    proxy_for,
    with_error_kind,
)
from veribench.core.schema.serving import Request, RequestError

import aiohttp

MAX_LINE_BYTES = 4_000_000
REFUSALS = {
    **dict.fromkeys((401, 403), "key"),
    **dict.fromkeys((404, 405, 501), "route"),
    **dict.fromkeys((400, 413, 422), "body"),
}
# The finish reasons of a whole reply, in the servers' various spellings. Any other one is an error.
LENGTH_FINISH_REASONS = ("length", "max_tokens", "model_length")
SUCCESS_FINISH_REASONS = (
    *LENGTH_FINISH_REASONS,
    "stop",
    "eos",
    "eos_token",
    "stop_sequence",
    "end_turn",
    "complete",
    "tool_calls",
)
DRAIN_TIMEOUT_S = 0.25  # The longest wait for the end of the body after the last event.
SAME_CHUNK_GAP_S = 0.0003  # Events that arrive closer together than this were sent together.
# If the first chunk held a larger share of a reply, the error of estimating its tokens would show in the TPOT.
MAX_FIRST_CHUNK_SHARE = 0.25
ONE_WORD = re.compile(r"\s*[!-~]{0,16}\s*")


@dataclass(frozen=True)
class Endpoint:
    """Where requests go, and the model and credentials that they carry."""

    base: str  # The URL up to and including /v1.
    model: str
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    query: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def is_secure(self) -> bool:
        """Return whether the server is reached over TLS."""
        return self.base.startswith("https")

    @cached_property
    def proxy(self) -> str | None:
        """Return the URL of the proxy to use, if any."""
        return proxy_for(self.base)


@dataclass
class Reply:
    """A server's reply. Only `record` is stored, since the rest may echo a key or the user's data."""

    record: Request
    content: str = ""
    reasoning: str = ""
    status: int | None = None
    error_message: str = ""
    model: str | None = None  # The model that the server says answered.
    chunks: int = 0
    hidden_tokens: int = 0  # The reasoning tokens that the server counted but did not stream.
    is_only_hidden_reasoning: bool = False  # The server reached the token limit before it sent any text.

    @property
    def text(self) -> str:
        """Return all that the server streamed: its reasoning, then its answer."""
        return self.reasoning + self.content

    @property
    def has_reasoning(self) -> bool:
        """Return whether the model reasoned. A chat template may open the reasoning, leaving only the closing tag."""
        return bool(self.reasoning or self.hidden_tokens) or self.is_only_hidden_reasoning or "think>" in self.content

    @property
    def answer(self) -> str:
        """Return the text after the reasoning, or the reasoning itself if the reply never got further."""
        return self.content.rpartition("</think>")[2].strip() or self.text

    @property
    def refusal(self) -> str | None:
        """Return `key`, `route` or `body` if the server rejected that part of the request, so a retry is useless."""
        return REFUSALS.get(self.status or 0)


class _RequestFailed(Exception):
    """A request failed. `detail` is safe to store, and the server's own message is for the log alone."""

    def __init__(self, kind: RequestError, summary: str, server_message: str = "") -> None:
        self.kind, self.detail, self.server_message = kind, with_error_kind(summary, server_message), server_message


def new_session(endpoint: Endpoint, timeout_s: float) -> aiohttp.ClientSession:
    """Return an HTTP session for the load.

    llama-server drops a kept-alive connection after a stream, so connections are reused only over TLS, where a new one
    costs a handshake.
    """
    if endpoint.is_secure:
        context, path = ssl.create_default_context(), ca_bundle_path()
        context.load_verify_locations(**{"capath" if os.path.isdir(path) else "cafile": path})
        connector, traces = aiohttp.TCPConnector(limit=0, ssl=context), [aiohttp.TraceConfig()]
        traces[0].on_connection_reuseconn.append(_note_reused_connection)
    else:
        connector, traces = aiohttp.TCPConnector(limit=0, force_close=True), []
    return aiohttp.ClientSession(
        connector=connector,
        headers=endpoint.headers | {"Accept-Encoding": "identity"},
        timeout=aiohttp.ClientTimeout(total=timeout_s, ceil_threshold=1e9),
        cookie_jar=aiohttp.DummyCookieJar(),
        trace_configs=traces,
    )


async def _note_reused_connection(session: aiohttp.ClientSession, context: SimpleNamespace, params: object) -> None:
    context.trace_request_ctx["is_reused"] = True


async def _post(session: aiohttp.ClientSession, endpoint: Endpoint, route: str, body: Any) -> aiohttp.ClientResponse:
    """Send a POST. It is sent again only if the server closed a kept-alive connection just as it was reused."""
    while True:
        connection = {"is_reused": False}
        try:
            return await session.post(
                f"{endpoint.base}/{route}",
                json=body,
                params=endpoint.query,
                proxy=endpoint.proxy,
                allow_redirects=False,  # A redirect would send the key elsewhere.
                trace_request_ctx=connection,
            )
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError):
            if not connection["is_reused"]:
                raise


async def send(
    session: aiohttp.ClientSession, endpoint: Endpoint, route: str, body: dict[str, Any], due: float
) -> Reply:
    """Send one request and read its reply. `due` is on the clock of `time.perf_counter`."""
    events, reply = _EventReader(), Reply(record := Request())
    try:
        try:
            async with await _post(session, endpoint, route, body) as response:
                reply.status = status = response.status
                if status == 200:
                    await events.read(response.content)
                else:
                    server_message = (await response.content.read(MAX_LINE_BYTES)).decode(errors="replace")
                if endpoint.is_secure:
                    await _drain_body(response.content)
            if status != 200:
                raise _RequestFailed(
                    "rate limited" if status == 429 else "HTTP error", f"HTTP {status}", server_message
                )
        except TimeoutError:
            raise _RequestFailed("timeout", f"no whole reply in {session.timeout.total:g} s") from None
        except aiohttp.ClientConnectorCertificateError:
            raise _RequestFailed("connection error", UNTRUSTED_CERTIFICATE_MESSAGE) from None
        except (aiohttp.ClientError, OSError) as error:
            raise _RequestFailed(
                "unfinished stream" if reply.status else "connection error", type(error).__name__
            ) from None
        events.complete(reply)
    except _RequestFailed as failure:
        record.error, record.detail, reply.error_message = failure.kind, failure.detail, failure.server_message
        events.last_at = time.perf_counter()
    record.latency_ms = 1000 * (events.last_at - due)
    record.ttft_ms = 1000 * (events.times[0] - due) if events.times else None
    return reply


async def _drain_body(content: aiohttp.StreamReader) -> None:
    """Read the rest of the body. aiohttp would otherwise drop the connection, and the next request would need a
    handshake.
    """
    with contextlib.suppress(TimeoutError, aiohttp.ClientError, OSError):
        async with asyncio.timeout(DRAIN_TIMEOUT_S):
            while await content.readany():
                pass


class _EventReader:
    """Reads a stream of server-sent events, and times its chunks.

    Every event from the first text on is a chunk, even if its own text is empty, as that of a special token is.
    """

    def __init__(self) -> None:
        self.times: list[float] = []  # When each chunk arrived.
        self.last_at = 0.0
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._count = 0
        self._model: object = None
        self._finish_reason: str | None = None
        self._usage: dict[str, Any] = {}
        self._is_an_error = False

    async def read(self, content: aiohttp.StreamReader) -> None:
        """Read the stream to its end."""
        rest = b""
        while chunk := await content.readany():
            now = time.perf_counter()
            *lines, rest = (rest + chunk).split(b"\n")
            if len(rest) > MAX_LINE_BYTES:
                raise _RequestFailed("bad stream", "a line never ends")
            if any(line and self._is_done_after(line, now) for line in lines):
                return
        if rest.endswith(b"}"):
            self._is_done_after(rest, time.perf_counter())

    def _is_done_after(self, line: bytes, now: float) -> bool:
        """Handle one line of the stream, and return whether it was the last."""
        name, _, value = line.partition(b":")
        if name == b"event":
            self._is_an_error = value.strip() == b"error"
        elif name == b"error" or (name == b"data" and self._is_an_error):
            raise _RequestFailed("error event", "the stream held an error", value.decode(errors="replace"))
        elif name == b"data" and (value := value.strip()):
            if value == b"[DONE]":
                return True
            try:
                self._add_event(json.loads(value), now)
            except (ValueError, AttributeError, TypeError, RecursionError):
                raise _RequestFailed("bad stream", "an event does not follow the protocol", repr(value)) from None
        return False

    def _add_event(self, event: dict[str, Any], now: float) -> None:
        self._count += 1
        if event.get("error") or event.get("object") == "error":
            raise _RequestFailed(
                "error event", "the stream held an error", str(event.get("error") or event.get("message"))
            )
        self._usage = dict(event.get("usage") or self._usage)
        self._model = self._model or event.get("model")
        for choice in event.get("choices") or ():
            delta, finish_reason = choice.get("delta") or {}, choice.get("finish_reason")
            reasoning = delta.get("reasoning_content") or delta.get("reasoning")
            content = delta.get("content") or choice.get("text")
            if reasoning or content or (self.times and not finish_reason and not self._finish_reason):
                self._reasoning.append(str(reasoning or ""))
                self._content.append(str(content or ""))
                self.times.append(now)
                self.last_at = now
            if finish_reason:
                self._finish_reason, self.last_at = str(finish_reason).lower(), now

    def complete(self, reply: Reply) -> None:
        """Fill in the reply. Raise `_RequestFailed` if it is incomplete."""
        reply.content, reply.reasoning, reply.chunks = "".join(self._content), "".join(self._reasoning), len(self.times)
        reply.model = self._model if isinstance(self._model, str) else None
        if not self._count:
            raise _RequestFailed("bad stream", "the reply holds no server-sent event")
        if not self._finish_reason:
            raise _RequestFailed("unfinished stream", "the stream ended with no finish reason")
        if self._finish_reason not in SUCCESS_FINISH_REASONS:
            raise _RequestFailed(
                "error event", "the reply's finish reason is not a success", f"finish reason {self._finish_reason}"
            )
        record, prompt, output = (
            reply.record,
            self._usage_count("prompt_tokens"),
            self._usage_count("completion_tokens"),
        )
        reply.hidden_tokens = 0 if reply.reasoning or "think>" in reply.content else self._reasoning_tokens()
        if not reply.text.strip() or output == 0:
            reply.is_only_hidden_reasoning = self._finish_reason in LENGTH_FINISH_REASONS and prompt is not None
            record.prompt_tokens = prompt
            raise _RequestFailed("empty reply", "the reply has no text")
        if prompt is None or output is None:
            raise _RequestFailed("no usage", "the stream has no token counts")
        record.prompt_tokens, record.output_tokens = prompt, output
        record.cached_tokens = self._usage_count("cached_tokens", within="prompt_tokens_details")
        record.later_tokens = self._tokens_after_the_first_chunk(output - reply.hidden_tokens)

    def _usage_count(self, name: str, within: str | None = None) -> int | None:
        counts = self._usage.get(within) if within else self._usage
        count = counts.get(name) if isinstance(counts, dict) else None
        return count if type(count) is int and count >= 0 else None

    def _reasoning_tokens(self) -> int:
        """Return how many of the completion's tokens are reasoning.

        Some servers count them apart, as their total shows.
        """
        reasoning = self._usage_count("reasoning_tokens", within="completion_tokens_details") or 0
        prompt, output, total = (self._usage_count(f"{name}_tokens") or 0 for name in ("prompt", "completion", "total"))
        return 0 if reasoning > output or total >= prompt + output + reasoning else reasoning

    def _tokens_after_the_first_chunk(self, streamed: int) -> int:
        """Return how many tokens came after the first chunk, or 0 if that is unknown.

        Events that arrive together count as one chunk.
        """
        times, events = self.times, 1
        at_once_s = min(SAME_CHUNK_GAP_S, (self.last_at - times[0]) / len(times) / 10)
        while events < len(times) and times[events] - times[events - 1] <= at_once_s:
            events += 1
        first = "".join(self._reasoning[:events] + self._content[:events])
        spare = streamed - len(times)  # The tokens that share an event with another.
        if spare <= 1 or ONE_WORD.fullmatch(first):
            return max(0, streamed - events)
        share = len(first) / sum(map(len, self._reasoning + self._content))
        estimate = min(max(events, round(streamed * share)), events + spare)
        return streamed - estimate if estimate <= MAX_FIRST_CHUNK_SHARE * streamed else 0
