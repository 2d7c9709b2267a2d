"""Talking to a model server."""

import json
import os
import re
import ssl
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from veribench.core.common.errors import Failure, ServerError, Skip
from veribench.core.common.notices import Caution
from veribench.core.process.credentials import login_for, query_for, without_secrets
from veribench.core.worker.faults import OUT_OF_MEMORY
from veribench.utils.machine.system import is_local as is_local

PLANNING_PATIENCE_S = 3
UNTRUSTED = "its TLS certificate is not trusted, or is for another name. Name a private authority in SSL_CERT_FILE"
# Shared files never quote a server, since it may echo a key or the user's data. They name one of these kinds.
ERROR_KINDS = {
    "out of memory": OUT_OF_MEMORY,
    "too long for its context": re.compile(r"context.(length|size|window)|too (long|many tokens)", re.IGNORECASE),
    "refused by a content filter": re.compile(r"content.(filter|policy|management)|moderation", re.IGNORECASE),
    "no such model": re.compile(r"model.{0,100}(not.found|not.exist)|(unknown|invalid) model", re.IGNORECASE),
    "out of quota": re.compile(r"quota|insufficient.(balance|credit|funds)", re.IGNORECASE),
}


class Unreachable(Failure):
    """Nobody answers. Before a run that is a SKIP; in the middle of one, a FAIL."""


def with_its_kind(summary: str, words: str) -> str:
    """Return our summary of an error, with the kind of error that the server's words point to."""
    kind = next((kind for kind, pattern in ERROR_KINDS.items() if pattern.search(words[:2000])), None)
    return f"{summary}, {kind}" if kind else summary


def _failure(summary: str, words: str) -> Failure:
    return ServerError(with_its_kind(summary, words), words)


def proxy_for(url: str) -> str | None:
    """Return the environment's proxy. The libraries would find it too, but would then send a .netrc login as well."""
    from requests.utils import get_environ_proxies, prepend_scheme_if_needed

    proxies = {} if is_local(url) else get_environ_proxies(url)  # a proxy cannot reach our loopback
    proxy = proxies.get(urlsplit(url).scheme)
    return str(prepend_scheme_if_needed(proxy, "http")) if proxy else None


def trusted_authorities() -> str:
    """Return the file or folder of the certificate authorities that every request to a server trusts."""
    from requests.utils import DEFAULT_CA_BUNDLE_PATH

    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        if path := os.environ.get(name):
            if not os.path.exists(path):
                raise Skip(f"{name} is {path}, which does not exist")
            return path
    return ssl.get_default_verify_paths().cafile or str(DEFAULT_CA_BUNDLE_PATH)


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
        self._session.trust_env = False
        if proxy := proxy_for(url):
            self._session.proxies = {"all": proxy}
        if url.startswith("https"):
            self._session.verify = trusted_authorities()
        # llama-server drops a kept connection after a stream, which would lose the next request.
        self._session.headers.update({"Connection": "close"} | (headers or {}))

    def request(self, path: str, body: Any = None, accept: Sequence[int] = (200,), **options: Any) -> Any:
        """A GET, or with a body a POST."""
        try:
            method = "GET" if body is None else "POST"
            response = self._session.request(method, self.url + path, json=body, timeout=self._timeout, **options)
            if response.status_code not in accept:
                raise _failure(f"{self.name} answered {path} with HTTP {response.status_code}", response.text)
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
                            raise _failure(f"{self.name} gave up with an error", str(event["error"]))
                        yield event
            except OSError as error:
                raise self._lost(path, error) from error

    def _parse(self, path: str, data: bytes) -> dict[str, Any]:
        try:
            if isinstance(parsed := json.loads(data), dict):
                return parsed
        except ValueError:
            pass
        raise _failure(f"{self.name} answered {path} with something that is no JSON object", repr(data))

    def _lost(self, path: str, error: OSError) -> Failure:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return Failure(f"{self.name} cannot be used: {UNTRUSTED}")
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
