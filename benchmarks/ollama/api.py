"""Finds the Ollama server, and lists its models."""

import contextlib
import ipaddress
import os
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from veribench.benchmarks.serving.client import PLANNING_TIMEOUT_S, Client, Unreachable, client_at
from veribench.core.common.errors import Skip, did_you_mean

DEFAULT_PREFIXES = ("registry.ollama.ai/", "library/")


def _url_from_environment() -> str:
    """Return the URL in OLLAMA_HOST, read as Ollama reads it: the scheme, the host and the port are each optional."""
    scheme, _, rest = os.environ.get("OLLAMA_HOST", "").strip().strip("\"'").rpartition("://")
    login, at, rest = rest.rpartition("@")
    address, slash, path = rest.partition("/")
    with contextlib.suppress(ValueError):
        address = f"[{ipaddress.IPv6Address(address)}]"
    try:
        parts = urlsplit(f"//{address}")
        port = parts.port or {"http": 80, "https": 443}.get(scheme, 11434)
    except ValueError as error:
        raise Skip(f"OLLAMA_HOST is not an address: {address}") from error
    host = {None: "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(parts.hostname, parts.hostname) or ""
    login = quote(unquote(login), safe=":")
    return f"{scheme or 'http'}://{login}{at}{f'[{host}]' if ':' in host else host}:{port}{slash}{path}"


def connect(timeout_s: float = PLANNING_TIMEOUT_S) -> Client:
    """Return a client for the server that OLLAMA_HOST names. Nothing is sent yet."""
    return client_at("Ollama", _url_from_environment(), timeout_s)


def listed_name(name: str) -> str:
    """Return a model's name as the server lists it: with a tag, and without the default registry and namespace."""
    name = name.lower()
    for prefix in DEFAULT_PREFIXES:
        name = name.removeprefix(prefix)
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def models_at(client: Client, path: str) -> dict[str, Any]:
    """Return the models at `path`, by name.

    `/api/tags` lists those that are pulled, and `/api/ps` those that are loaded.
    """
    return {listed_name(model["name"]): model for model in client.json(path).get("models") or []}


def pulled_models() -> dict[str, Any]:
    """Return the models that the server has downloaded, by name. Raise Skip if no server answers."""
    client = connect()
    try:
        return models_at(client, "/api/tags")
    except Unreachable as error:
        raise Skip(f"no Ollama server at {client.url}: run `ollama serve`, or set OLLAMA_HOST") from error


def not_pulled_message(name: str, pulled: dict[str, Any]) -> str:
    """Return the message for a model that the server lacks, with the command that would download it."""
    return f"{name} is not on the server: run `ollama pull {name}`, or add --pull.{did_you_mean(name, pulled)}"
