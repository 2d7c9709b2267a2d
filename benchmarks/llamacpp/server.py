"""Starts llama-server on loopback, with a random API key, and finds the programs that came with it."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path

from veribench.benchmarks.serving.client import Client
from veribench.benchmarks.serving.server_process import ServerProcess, UnexplainedCrash, free_port

RESTARTS_TO_FIND_THE_CAUSE = 4
HARMLESS_VARIABLES = ("LLAMA_API_KEY", "LLAMA_CACHE")


def ignored_variables() -> list[str]:
    """Return the names of the settings that llama.cpp's programs would take from the environment."""
    return sorted(name for name in os.environ if name.startswith("LLAMA_") and name not in HARMLESS_VARIABLES)


def environment() -> dict[str, str]:
    """Return the environment without those settings, which would change the figures under the same cell id."""
    ignored = ignored_variables()
    return {name: value for name, value in os.environ.items() if name not in ignored}


def find_program(name: str, server: str) -> str | None:
    """Return the program of that name in the server's folder, or None. Only the same build computes as it does."""
    return shutil.which(name, path=str(Path(server).parent)) or shutil.which(
        name, path=str(Path(server).resolve().parent)
    )


def start_server(command: Sequence[str], timeout_s: float) -> tuple[ServerProcess, Client]:
    """Start llama-server, and return it with a client once it answers. Raise Failure with the cause if it does not."""
    try:
        return _start(command, timeout_s)
    except UnexplainedCrash:
        # It crashes right after a failed allocation, often before its logging thread has written that down.
        for _ in range(RESTARTS_TO_FIND_THE_CAUSE):
            with contextlib.suppress(UnexplainedCrash):
                server, _client = _start(command, timeout_s)
                server.stop()  # The first crash is still reported, as the load time would count both starts.
                break
        raise


def _start(command: Sequence[str], timeout_s: float) -> tuple[ServerProcess, Client]:
    port, key = free_port(), secrets.token_hex(16)
    flags = ["--offline", "--host", "127.0.0.1", "--port", str(port)]
    server = ServerProcess([*command, *flags], env=environment() | {"LLAMA_API_KEY": key})
    client = Client("llama-server", f"http://127.0.0.1:{port}", timeout_s, {"Authorization": f"Bearer {key}"})
    try:
        server.wait_until_ready(client, "/health", timeout_s)
    except BaseException:
        server.stop()
        raise
    return server, client
