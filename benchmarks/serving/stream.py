"""One streamed request to an OpenAI-compatible server, and whether its reply is whole."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

from veribench.benchmarks.serving.client import is_local
from veribench.core.credentials import hidden
from veribench.core.serving import Request, RequestError

import aiohttp

LONGEST_LINE_BYTES = 4_000_000
REFUSALS = {
    **dict.fromkeys((401, 403), "key"),
    **dict.fromkeys((404, 405, 501), "route"),
    **dict.fromkeys((400, 413, 422), "body"),
}
LONGEST_DETAIL = 200
BAD_ENDINGS = ("abort", "cancelled", "content_filter", "error")


@dataclass(frozen=True)
class Address:
    base: str  # up to and including /v1
    model: str
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    query: dict[str, str] = field(default_factory=dict, repr=False)


@dataclass
class Reply:
    record: Request
    content: str = ""
    reasoning: str = ""
    status: int | None = None

    @property
    def has_reasoning(self) -> bool:
        return bool(self.reasoning) or "<think>" in self.content

    @property
    def answer(self) -> str:
        """What follows its reasoning, or the reasoning if it never got further."""
        return self.content.rpartition("</think>")[2].strip() or self.reasoning + self.content

    @property
    def refusal(self) -> str | None:
        """What the server will not take, however often it is asked."""
        return REFUSALS.get(self.status or 0)


class _Broken(Exception):
    def __init__(self, kind: RequestError, detail: object) -> None:
        self.kind, self.detail = kind, " ".join(hidden(str(detail)).split())[:LONGEST_DETAIL]


def new_session(address: Address, timeout_s: float) -> aiohttp.ClientSession:
    """llama-server drops a kept connection after a stream, so one is kept only where a new one costs a handshake."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=not address.base.startswith("https")),
        headers=address.headers | {"Accept-Encoding": "identity"},
        timeout=aiohttp.ClientTimeout(total=timeout_s, ceil_threshold=1e9),
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=not is_local(address.base),
    )


async def send(session: aiohttp.ClientSession, address: Address, route: str, body: dict[str, Any], due: float) -> Reply:
    """`due` is on the clock of `time.perf_counter`. Nothing is tried twice, and the key follows no redirect."""
    events, status, record = _Events(), None, Request()
    try:
        try:
            url = f"{address.base}/{route}"
            async with session.post(url, json=body, params=address.query, allow_redirects=False) as response:
                if (status := response.status) != 200:
                    said = (await response.content.read(LONGEST_LINE_BYTES)).decode(errors="replace")
                    raise _Broken("rate limited" if status == 429 else "HTTP error", f"HTTP {status}: {said}")
                await events.read(response.content)
        except TimeoutError:
            raise _Broken("timeout", f"no whole reply in {session.timeout.total:g} s") from None
        except (aiohttp.ClientError, OSError) as error:
            raise _Broken("unfinished stream" if status else "connection error", type(error).__name__) from None
        events.complete(record)
    except _Broken as broken:
        record.error, record.detail, events.last_at = broken.kind, broken.detail, time.perf_counter()
    record.latency_ms = 1000 * (events.last_at - due)
    record.ttft_ms = events.first_at and 1000 * (events.first_at - due)
    return Reply(record, "".join(events.content), "".join(events.reasoning), status)


class _Events:
    def __init__(self) -> None:
        self.content: list[str] = []
        self.reasoning: list[str] = []
        self.first_at: float | None = None
        self.last_at = 0.0
        self._count = 0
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
            raise _Broken("error event", value.decode(errors="replace"))
        elif name == b"data" and (value := value.strip()):
            if value == b"[DONE]":
                return True
            try:
                self._take(json.loads(value), now)
            except (ValueError, AttributeError, TypeError, RecursionError):
                raise _Broken("bad stream", f"an event is not as the protocol has it: {value!r}") from None
        return False

    def _take(self, event: dict[str, Any], now: float) -> None:
        self._count += 1
        if event.get("error") or event.get("object") == "error":
            raise _Broken("error event", event.get("error") or event.get("message"))
        self._usage = dict(event.get("usage") or self._usage)
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            reasoning = delta.get("reasoning_content") or delta.get("reasoning")
            content = delta.get("content") or choice.get("text")
            if reasoning or content:
                self.reasoning.append(str(reasoning or ""))
                self.content.append(str(content or ""))
                self.first_at, self.last_at = self.first_at or now, now
            if ending := choice.get("finish_reason"):
                self._ending, self.last_at = ending, now

    def complete(self, record: Request) -> None:
        if not self._count:
            raise _Broken("bad stream", "the reply holds no server-sent event")
        if self._ending in BAD_ENDINGS:
            raise _Broken("error event", f"the reply ended with the reason {self._ending}")
        if not self._ending:
            raise _Broken("unfinished stream", "the stream ended with no finish reason")
        if not any(map(str.strip, self.content + self.reasoning)) or self._usage.get("completion_tokens") == 0:
            raise _Broken("empty reply", "the reply has no text")
        prompt, output = self._usage.get("prompt_tokens"), self._usage.get("completion_tokens")
        if not (type(prompt) is int and type(output) is int and prompt >= 0 and output > 0):
            raise _Broken("no usage", "the stream has no token counts")
        record.prompt_tokens, record.output_tokens = prompt, output
        details = self._usage.get("prompt_tokens_details")
        cached = details.get("cached_tokens") if isinstance(details, dict) else None
        record.cached_tokens = cached if type(cached) is int else None
