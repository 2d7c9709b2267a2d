"""Starts llama-server on loopback, with a key that only we know."""

import contextlib
import os
import secrets
from collections.abc import Sequence

from veribench.benchmarks.serving.client import Client
from veribench.benchmarks.serving.own_server import OwnServer, UnexplainedCrash, free_port

STARTS_FOR_A_CAUSE = 4


def start_server(command: Sequence[str], patience_s: float) -> tuple[OwnServer, Client]:
    try:
        return _start(command, patience_s)
    except UnexplainedCrash:
        # It crashes right after a failed allocation, often before its logging thread has written that down.
        for _ in range(STARTS_FOR_A_CAUSE):
            with contextlib.suppress(UnexplainedCrash):
                server, _client = _start(command, patience_s)
                server.stop()  # the crash stands, and the time to load would count both starts
                break
        raise


def _start(command: Sequence[str], patience_s: float) -> tuple[OwnServer, Client]:
    port, key = free_port(), secrets.token_hex(16)
    flags = ["--offline", "--host", "127.0.0.1", "--port", str(port)]
    server = OwnServer([*command, *flags], env=os.environ | {"LLAMA_API_KEY": key})
    client = Client("llama-server", f"http://127.0.0.1:{port}", patience_s, {"Authorization": f"Bearer {key}"})
    try:
        server.wait_until_ready(client, "/health", patience_s)
    except BaseException:
        server.stop()
        raise
    return server, client
