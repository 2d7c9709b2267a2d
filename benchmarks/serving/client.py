"""Talking to a model server."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from veribench.core.credentials import hidden, login_for, query_for, without_secrets
from veribench.core.errors import Failure, Skip
from veribench.core.notices import Caution
from veribench.utils.machine.network import is_local as is_local

PLANNING_PATIENCE_S = 3


class Unreachable(Failure):
    """Nobody answers. Before a run that is a SKIP; in the middle of one, a FAIL."""


def remote_warning(url: str) -> list[str]:
    if is_local(url):
        return []
    return [Caution.REMOTE_SERVER.saying("the run's machine and power are the client's, not the server's")]


class Client:
    """Whatever goes wrong on the wire becomes a `Failure` that names the server."""

    def __init__(
        self,
        name: str,
        url: str,
        timeout_s: float,
        headers: dict[str, str] | None = None,
        query: dict[str, str] | None = None,
    ) -> None:
        import requests

        self.name = name
        self.url = url.rstrip("/")
        self._timeout = (PLANNING_PATIENCE_S, timeout_s + 1)  # the parent's own limit comes first
        self.headers = headers or {}
        self.why_it_ended: Callable[[], str | None] = lambda: None  # known only of a server of our own
        self._session = requests.Session()
        self._session.params = query or {}
        self._session.trust_env = not is_local(url)  # a proxy cannot reach our loopback
        # llama-server drops a kept connection after a stream, which would lose the next request.
        self._session.headers.update({"Connection": "close"} | (headers or {}))

    def request(self, path: str, body: Any = None, accept: Sequence[int] = (200,), **options: Any) -> Any:
        """A GET, or with a body a POST."""
        try:
            method = "GET" if body is None else "POST"
            response = self._session.request(method, self.url + path, json=body, timeout=self._timeout, **options)
            if response.status_code not in accept:
                raise Failure(
                    f"{self.name} answered {path} with HTTP {response.status_code}: {hidden(response.text)[:300]}"
                )
        except OSError as error:
            raise self._lost(path, error) from error
        return response

    def json(self, path: str, body: Any = None, accept: Sequence[int] = (200,)) -> dict[str, Any]:
        return self._parse(path, self.request(path, body, accept).content)

    def stream(self, path: str, body: Any) -> Iterator[dict[str, Any]]:
        """JSON lines or server-sent events, each as soon as it arrives."""
        with self.request(path, body, stream=True) as response:
            try:
                for line in response.iter_lines(chunk_size=None):
                    if line and not line.startswith(b":"):
                        event = self._parse(path, line.removeprefix(b"data:"))
                        if "error" in event:
                            raise Failure(f"{self.name} gave up: {event['error']}")
                        yield event
            except OSError as error:
                raise self._lost(path, error) from error

    def _parse(self, path: str, data: bytes) -> dict[str, Any]:
        try:
            if isinstance(parsed := json.loads(data), dict):
                return parsed
        except ValueError:
            pass
        raise Failure(f"{self.name} answered {path} with something that is no JSON object: {hidden(repr(data))[:100]}")

    def _lost(self, path: str, error: OSError) -> Failure:
        if "read timed out" in str(error).lower():
            return Failure(f"{self.name} stalled during {path}")
        return Unreachable(f"{self.name} went away during {path} ({self.why_it_ended() or type(error).__name__})")


def client_at(name: str, url: str, timeout_s: float) -> Client:
    """A user and password in the URL are sent, and never shown. VERIBENCH_API_KEY is another server's."""
    try:
        marked = without_secrets(url)
    except ValueError:  # whose words may hold a password
        raise Skip(f"{name}'s address is no http or https URL") from None
    plain, _, mark = marked.partition("#")
    return Client(name, plain, timeout_s, login_for(marked) if mark else {}, query_for(marked))
