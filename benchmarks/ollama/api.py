"""Finding the Ollama server, and asking what it has."""

import os
from typing import Any
from urllib.parse import urlsplit

from veribench.benchmarks.serving.client import PLANNING_PATIENCE_S, Client, Unreachable
from veribench.core.errors import Skip, suggestion


def server_url() -> str:
    """OLLAMA_HOST as Ollama itself reads it: the scheme, the host and the port are each optional."""
    setting = os.environ.get("OLLAMA_HOST", "").strip().strip("\"'")
    try:
        parts = urlsplit(setting if "://" in setting else f"//{setting}")
        port = parts.port or {"http": 80, "https": 443}.get(parts.scheme, 11434)
    except ValueError as error:
        raise Skip(f"OLLAMA_HOST is not an address ({error})") from error
    host = {None: "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(parts.hostname, parts.hostname) or ""
    return f"{parts.scheme or 'http'}://{f'[{host}]' if ':' in host else host}:{port}{parts.path.rstrip('/')}"


def models_at(client: Client, path: str) -> dict[str, Any]:
    """`/api/tags` lists those that are pulled, and `/api/ps` those that are loaded."""
    return {model["name"].lower(): model for model in client.json(path).get("models") or []}


def pulled_models() -> dict[str, Any]:
    url = server_url()
    try:
        return models_at(Client("Ollama", url, PLANNING_PATIENCE_S), "/api/tags")
    except Unreachable as error:
        raise Skip(f"no Ollama server at {url}: run `ollama serve`, or set OLLAMA_HOST") from error


def not_pulled(name: str, pulled: dict[str, Any]) -> str:
    return f"{name} is not on the server: run `ollama pull {name}`, or add --pull.{suggestion(name, pulled)}"
