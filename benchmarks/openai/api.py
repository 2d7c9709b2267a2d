"""Where a server's routes are, and what it tells of itself."""

import contextlib
import re
from typing import Any

from veribench.benchmarks.serving.client import Client, Unreachable
from veribench.core.common.errors import Failure, Skip
from veribench.core.process.credentials import KEY_VARIABLE, headers_for, hidden, holds_the_key, query_for
from veribench.core.schema import Ran
from veribench.utils.reports.private_paths import in_every_text

PATIENCE_S = 10
ROUTE = re.compile(r"/(chat/completions|completions|models)$")


def base_of(url: str) -> str:
    """With or without /v1, and with or without a route."""
    base = ROUTE.sub("", url := url.partition("#")[0])
    return base if base != url or re.search(r"/v\d\w*(/openai)?$", base) else f"{base}/v1"


def route_in(url: str) -> str | None:
    found = ROUTE.search(url.partition("#")[0])
    return {"chat/completions": "chat", "completions": "completions"}.get(found[1]) if found else None


def _client(url: str, base: str) -> Client:
    return Client("the server", base, PATIENCE_S, headers_for(url), query_for(url))


class ListingRefused(Skip):
    """The key is missing or wrong, or it may send requests and not list models."""


def models_on(url: str) -> dict[str, dict[str, Any]]:
    """Return the models that the server lists, by name. It is empty where it lists none."""
    try:
        response = _client(url, base_of(url)).request("/models", accept=range(200, 600), allow_redirects=False)
    except Unreachable as error:
        raise Skip(f"no server answers at {url}") from error
    if response.status_code in (401, 403):
        raise ListingRefused(
            f"the server at {url} refuses to list its models (HTTP {response.status_code}). "
            f"Put its key in {KEY_VARIABLE}, or name the model with --model"
        )
    try:
        listed = {str(model["id"]): model for model in response.json()["data"] or []}
        return {name: model for name, model in listed.items() if not holds_the_key(name)}
    except (ValueError, KeyError, TypeError):
        return {}


def models_if_allowed(url: str) -> dict[str, dict[str, Any]]:
    """Return what `models_on` does, or nothing if the key may not list models. A request then shows if it is wrong."""
    try:
        return models_on(url)
    except ListingRefused:
        return {}


def identity(url: str, model: str, listed: dict[str, dict[str, Any]]) -> Ran:
    """Return what the server tells of itself. The rest stays unknown."""
    client = _client(url, base_of(url).removesuffix("/v1"))
    with contextlib.suppress(Failure, Skip, KeyError, TypeError, AttributeError):
        owner = (listed.get(model) or next(iter(listed.values()), {})).get("owned_by", "")
        told = SERVER_IDENTIFIERS.get(owner, _of_ollama)(client, model)
        return Ran.model_validate(in_every_text(told.to_dict(), hidden))
    return Ran()


def _told(client: Client, path: str) -> dict[str, Any]:
    with contextlib.suppress(Failure, ValueError, TypeError):
        return dict(client.request(path, allow_redirects=False).json())
    return {}


def _named(name: str, version: object) -> str:
    return f"{name} {version or ''}".strip()[:100]


def _of_llama_cpp(client: Client, model: str) -> Ran:
    return Ran(server=_named("llama.cpp", _told(client, "/props").get("build_info")))


def _of_vllm(client: Client, model: str) -> Ran:
    return Ran(server=_named("vLLM", _told(client, "/version").get("version")))


def _of_sglang(client: Client, model: str) -> Ran:
    told = _told(client, "/get_server_info")
    # Its `dtype` is that of the activations. A checkpoint's own quantization shows in neither field.
    precision = told.get("quantization")
    server = _named("SGLang", told.get("version"))
    return Ran(server=server, precision=precision, device=told.get("device"), evidence="configured")


def _of_lm_studio(client: Client, model: str) -> Ran:
    told = _told(client, f"/api/v0/models/{model}")
    precision = told.get("quantization", "").lower() or None
    return Ran(server="LM Studio", precision=precision, evidence="configured") if told.get("publisher") else Ran()


def _of_ollama(client: Client, model: str) -> Ran:
    from veribench.benchmarks.ollama.inspection import what_runs

    return what_runs(client, model if ":" in model else f"{model}:latest") if _told(client, "/api/version") else Ran()


SERVER_IDENTIFIERS = {
    "llamacpp": _of_llama_cpp,
    "vllm": _of_vllm,
    "sglang": _of_sglang,
    "organization_owner": _of_lm_studio,
}
