"""Finds an OpenAI-compatible server's routes and models, and identifies its software."""

import contextlib
import re
from typing import Any

from veribench.benchmarks.serving.client import Client, Unreachable
from veribench.core.common.errors import Failure, Skip
from veribench.core.process.credentials import (
    KEY_VARIABLE,
    auth_headers,
    contains_api_key,
    query_parameters,
    redact_secrets,
)
from veribench.core.schema import Ran
from veribench.utils.reports.private_paths import map_strings

TIMEOUT_S = 10
ROUTE = re.compile(r"/(chat/completions|completions|models)$")


def base_url(url: str) -> str:
    """Return the API's base URL, such as `http://host/v1`, from a URL with or without /v1 and a route."""
    base = ROUTE.sub("", url := url.partition("#")[0])
    return base if base != url or re.search(r"/v\d\w*(/openai)?$", base) else f"{base}/v1"


def route_in(url: str) -> str | None:
    """Return `chat` or `completions` if the URL ends in that route, or else None."""
    match = ROUTE.search(url.partition("#")[0])
    return {"chat/completions": "chat", "completions": "completions"}.get(match[1]) if match else None


def _client(url: str, base: str) -> Client:
    return Client("the server", base, TIMEOUT_S, auth_headers(url), query_parameters(url))


class ListingRefused(Skip):
    """The key is missing or wrong, or it may send requests and not list models."""


def list_models(url: str) -> dict[str, dict[str, Any]]:
    """Return the models that the server lists, by name. It is empty where it lists none."""
    try:
        response = _client(url, base_url(url)).request("/models", accept=range(200, 600), allow_redirects=False)
    except Unreachable as error:
        raise Skip(f"no server answers at {url}") from error
    if response.status_code in (401, 403):
        raise ListingRefused(
            f"the server at {url} refuses to list its models (HTTP {response.status_code}). "
            f"Put its key in {KEY_VARIABLE}, or name the model with --model"
        )
    try:
        listed = {str(model["id"]): model for model in response.json()["data"] or []}
        return {name: model for name, model in listed.items() if not contains_api_key(name)}
    except (ValueError, KeyError, TypeError):
        return {}


def list_models_if_allowed(url: str) -> dict[str, dict[str, Any]]:
    """Return the server's models, or nothing if the key may not list models. A request then shows if it is wrong."""
    try:
        return list_models(url)
    except ListingRefused:
        return {}


def identify_server(url: str, model: str, listed: dict[str, dict[str, Any]]) -> Ran:
    """Return the software, precision and device that the server reports. What it does not report stays unknown."""
    client = _client(url, base_url(url).removesuffix("/v1"))
    with contextlib.suppress(Failure, Skip, KeyError, TypeError, AttributeError):
        owner = (listed.get(model) or next(iter(listed.values()), {})).get("owned_by", "")
        reported = SERVER_IDENTIFIERS.get(owner, _identify_ollama)(client, model)
        return Ran.model_validate(map_strings(reported.to_dict(), redact_secrets))
    return Ran()


def _get_json(client: Client, path: str) -> dict[str, Any]:
    """Return the JSON object at `path`, or an empty one after any error."""
    with contextlib.suppress(Failure, ValueError, TypeError):
        return dict(client.request(path, allow_redirects=False).json())
    return {}


def _with_version(name: str, version: object) -> str:
    return f"{name} {version or ''}".strip()[:100]


def _identify_llama_cpp(client: Client, model: str) -> Ran:
    return Ran(server=_with_version("llama.cpp", _get_json(client, "/props").get("build_info")))


def _identify_vllm(client: Client, model: str) -> Ran:
    return Ran(server=_with_version("vLLM", _get_json(client, "/version").get("version")))


def _identify_sglang(client: Client, model: str) -> Ran:
    reported = _get_json(client, "/get_server_info")
    # Its `dtype` is that of the activations. A checkpoint's own quantization shows in neither field.
    precision = reported.get("quantization")
    server = _with_version("SGLang", reported.get("version"))
    return Ran(server=server, precision=precision, device=reported.get("device"), evidence="configured")


def _identify_lm_studio(client: Client, model: str) -> Ran:
    reported = _get_json(client, f"/api/v0/models/{model}")
    precision = reported.get("quantization", "").lower() or None
    return Ran(server="LM Studio", precision=precision, evidence="configured") if reported.get("publisher") else Ran()


def _identify_ollama(client: Client, model: str) -> Ran:
    from veribench.benchmarks.ollama.inspection import describe_loaded_model

    return (
        describe_loaded_model(client, model if ":" in model else f"{model}:latest")
        if _get_json(client, "/api/version")
        else Ran()
    )


SERVER_IDENTIFIERS = {
    "llamacpp": _identify_llama_cpp,
    "vllm": _identify_vllm,
    "sglang": _identify_sglang,
    "organization_owner": _identify_lm_studio,
}
