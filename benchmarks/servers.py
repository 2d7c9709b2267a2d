"""Talking to a model server, and starting one of our own."""

import ipaddress
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from veribench.core.errors import Failure
from veribench.core.measure.memory import GB, peak_rss
from veribench.core.run.logs import tail

import psutil

PLANNING_PATIENCE_S = 3


class Unreachable(Failure):
    """Nobody answers. Before a run that is a SKIP; in the middle of one, a FAIL."""


def is_local(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def remote_warning(url: str) -> list[str]:
    return [] if is_local(url) else ["remote server: the run's machine and power are the client's, not the server's"]


class Client:
    """Whatever goes wrong on the wire becomes a `Failure` that names the server."""

    def __init__(self, name: str, url: str, timeout_s: float, headers: dict[str, str] | None = None) -> None:
        import requests

        self.name = name
        self.url = url.rstrip("/")
        self._timeout = (PLANNING_PATIENCE_S, timeout_s + 1)  # the parent's own limit comes first
        self._session = requests.Session()
        self._session.trust_env = not is_local(url)  # a proxy cannot reach our loopback
        # llama-server drops a kept connection after a stream, which would lose the next request.
        self._session.headers.update({"Connection": "close"} | (headers or {}))

    def request(self, path: str, body: Any = None, accept: Sequence[int] = (200,), **options: Any) -> Any:
        """A GET, or with a body a POST."""
        try:
            method = "GET" if body is None else "POST"
            response = self._session.request(method, self.url + path, json=body, timeout=self._timeout, **options)
            if response.status_code not in accept:
                raise Failure(f"{self.name} answered {path} with HTTP {response.status_code}: {response.text[:300]}")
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
        raise Failure(f"{self.name} answered {path} with something that is no JSON object: {data[:100]!r}")

    def _lost(self, path: str, error: OSError) -> Failure:
        if "read timed out" in str(error).lower():
            return Failure(f"{self.name} stalled during {path}")
        return Unreachable(f"{self.name} went away during {path} ({type(error).__name__})")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class OwnServer:
    """A child of the worker, so whatever ends the worker ends the server too."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.log = Path(self._folder.name) / "server.log"
        with self.log.open("wb") as output:
            self._process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options)

    def wait_until_ready(self, client: Client, path: str, patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        while True:
            try:
                client.request(path)
                return
            except Failure:
                if self._process.poll() is not None:
                    errors = [line for line in tail(self.log).splitlines() if "error" in line.lower() or "fail" in line]
                    cause = f": {errors[0].strip()}" if errors else ""
                    raise Failure(
                        f"{client.name} exited with code {self._process.returncode} while starting{cause}"
                    ) from None
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def peak_memory_gb(self) -> float:
        return peak_rss(self._process) / GB

    def stop(self) -> None:
        self._process.kill()  # it holds nothing worth saving
        self._process.wait()
        print(tail(self.log), file=sys.stderr)
        self._folder.cleanup()
