"""A blocking HTTP client for model servers, whose errors name the server and the cause."""

import json
import os
import re
import ssl
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from veribench.core.common.errors import Failure, ServerError, Skip
from veribench.core.common.notices import WarningKind
from veribench.core.process.credentials import basic_auth_header, query_parameters, without_secrets
from veribench.core.worker.faults import OUT_OF_MEMORY
from veribench.utils.machine.system import is_local

PLANNING_TIMEOUT_S = 3
UNTRUSTED_CERTIFICATE_MESSAGE = (
    "its TLS certificate is not trusted, or is for another name. Name a private authority in SSL_CERT_FILE"
)
# Shared files never quote a server, since it may echo a key or the user's data. They name one of these kinds.
ERROR_KINDS = {
    "out of memory": OUT_OF_MEMORY,
    "too long for its context": re.compile(r"context.(length|size|window)|too (long|many tokens)", re.IGNORECASE),
    "refused by a content filter": re.compile(r"content.(filter|policy|management)|moderation", re.IGNORECASE),
    "no such model": re.compile(r"model.{0,100}(not.found|not.exist)|(unknown|invalid) model", re.IGNORECASE),
    "out of quota": re.compile(r"quota|insufficient.(balance|credit|funds)", re.IGNORECASE),
}


class Unreachable(Failure):
    """The server does not answer. That is a SKIP before a run, and a FAIL in the middle of one."""


def with_error_kind(summary: str, server_message: str) -> str:
    """Return the summary of an error, followed by the kind of error that the server's message points to."""
    kind = next((kind for kind, pattern in ERROR_KINDS.items() if pattern.search(server_message[:2000])), None)
    return f"{summary}, {kind}" if kind else summary


def server_error(summary: str, server_message: str) -> ServerError:
    """Return an error whose text is safe to share. The server's own message goes only to the log."""
    return ServerError(with_error_kind(summary, server_message), server_message)


def proxy_for(url: str) -> str | None:
    """Return the proxy that the environment names for `url`.

    The HTTP libraries would find it too, but would then also send a .netrc login.
    """
    from requests.utils import get_environ_proxies, prepend_scheme_if_needed

    proxies = {} if is_local(url) else get_environ_proxies(url)  # A proxy cannot reach this machine's loopback.
    proxy = proxies.get(urlsplit(url).scheme)
    return str(prepend_scheme_if_needed(proxy, "http")) if proxy else None


def ca_bundle_path() -> str:
    """Return the file or folder of the certificate authorities that every request to a server trusts."""
    from requests.utils import DEFAULT_CA_BUNDLE_PATH

    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        if path := os.environ.get(name):
            if not os.path.exists(path):
                raise Skip(f"{name} is {path}, which does not exist")
            return path
    return ssl.get_default_verify_paths().cafile or str(DEFAULT_CA_BUNDLE_PATH)


def remote_warning(url: str) -> list[str]:
    """Return a warning if the server is on another machine, whose hardware and power the run does not record."""
    if is_local(url):
        return []
    return [WarningKind.REMOTE_SERVER.message("the run's machine and power are the client's, not the server's")]


class Client:
    """Sends requests to one server. Any network error becomes a `Failure` that names the server."""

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
        self._timeout = (PLANNING_TIMEOUT_S, timeout_s + 1)  # The scheduler's timeout must fire first.
        self.headers = headers or {}
        self.exit_reason: Callable[[], str | None] = lambda: None  # It is set for a server that Veribench started.
        self._session = requests.Session()
        self._session.params = query or {}
        self._session.trust_env = False
        if proxy := proxy_for(url):
            self._session.proxies = {"all": proxy}
        if url.startswith("https"):
            self._session.verify = ca_bundle_path()
        # llama-server drops a kept connection after a stream, which would lose the next request.
        self._session.headers.update({"Connection": "close"} | (headers or {}))

    def request(self, path: str, body: Any = None, accept: Sequence[int] = (200,), **options: Any) -> Any:
        """Send a GET, or a POST if there is a body, and return the response. Raise unless its status is in `accept`."""
        try:
            method = "GET" if body is None else "POST"
            response = self._session.request(method, self.url + path, json=body, timeout=self._timeout, **options)
            if response.status_code not in accept:
                raise server_error(f"{self.name} answered {path} with HTTP {response.status_code}", response.text)
        except OSError as error:
            raise self._connection_failure(path, error) from error
        return response

    def json(self, path: str, body: Any = None, accept: Sequence[int] = (200,)) -> dict[str, Any]:
        """Send a request, and return the JSON object of its response."""
        return self._parse(path, self.request(path, body, accept).content)

    def stream(self, path: str, body: Any) -> Iterator[dict[str, Any]]:
        """Send a request, and yield each JSON line or server-sent event as soon as it arrives."""
        with self.request(path, body, stream=True) as response:
            try:
                for line in response.iter_lines(chunk_size=None):
                    if line and not line.startswith(b":"):
                        event = self._parse(path, line.removeprefix(b"data:"))
                        if "error" in event:
                            raise server_error(f"{self.name} gave up with an error", str(event["error"]))
                        yield event
            except OSError as error:
                raise self._connection_failure(path, error) from error

    def _parse(self, path: str, data: bytes) -> dict[str, Any]:
        try:
            if isinstance(parsed := json.loads(data), dict):
                return parsed
        except ValueError:
            pass
        raise server_error(f"{self.name} answered {path} with something that is not a JSON object", repr(data))

    def _connection_failure(self, path: str, error: OSError) -> Failure:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return Failure(f"{self.name} cannot be used: {UNTRUSTED_CERTIFICATE_MESSAGE}")
        if "read timed out" in str(error).lower():
            return Failure(f"{self.name} stalled during {path}")
        return Unreachable(f"{self.name} went away during {path} ({self.exit_reason() or type(error).__name__})")


def client_at(name: str, url: str, timeout_s: float) -> Client:
    """Return a client for a URL that may hold a user name and password, which are sent but never shown.

    VERIBENCH_API_KEY is not sent, since it belongs to the server that --server names.
    """
    try:
        marked = without_secrets(url)
    except ValueError:  # Its message may hold a password.
        raise Skip(f"{name}'s address is not an http or https URL") from None
    plain, _, mark = marked.partition("#")
    return Client(name, plain, timeout_s, basic_auth_header(marked) if mark else {}, query_parameters(marked))
