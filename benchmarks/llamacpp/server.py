"""Starts llama-server on loopback, with a key that only we know."""

import os
import secrets
from collections.abc import Sequence

from veribench.benchmarks.serving.client import Client
from veribench.benchmarks.serving.own_server import OwnServer, free_port


def start_server(command: Sequence[str], patience_s: float) -> tuple[OwnServer, Client]:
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
