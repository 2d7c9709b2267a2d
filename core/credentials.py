"""A server's key, and any secret in its URL. They live in memory and in the workers' environment, and nowhere else."""

import base64
import hashlib
import json
import os
import re
from urllib.parse import parse_qsl, unquote, urlsplit

from veribench.core.errors import Skip

KEY_VARIABLE = "VERIBENCH_API_KEY"
WHOLE_URLS = "VERIBENCH_WHOLE_URLS"
IN_A_URL = re.compile(r"(?<=://)[^\s/]*@")
SHORTEST_SECRET = 4  # hiding a shorter one would garble the text

_whole_urls: dict[str, str] = {}


def without_secrets(url: str) -> str:
    """Without its user, password and query, which are remembered. A short mark tells it from others that had those."""
    parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("should be an http or https URL")
    plain = f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower()}{parts.path.rstrip('/')}"
    if parts.username or parts.password or parts.query:
        mark = hashlib.sha256(f"{parts.username}?{parts.query}".encode()).hexdigest()[:4]
        _whole_urls[f"{plain}#{mark}"] = parts.geturl()
        return f"{plain}#{mark}"
    return f"{plain}#{parts.fragment}" if parts.fragment else plain


def for_workers() -> dict[str, str]:
    return {WHOLE_URLS: json.dumps(_whole_urls)} if _whole_urls else {}


def _known() -> dict[str, str]:
    return dict(json.loads(os.environ.get(WHOLE_URLS, "{}"))) | _whole_urls


def login_for(url: str) -> dict[str, str]:
    """The header for the user and password that the URL had, if any."""
    if "#" in url and url not in _known():
        raise Skip(f"{url} had a user or a query, which was not stored. Give the whole URL again")
    parts = urlsplit(_known().get(url, url))
    if parts.username or parts.password:
        pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
        return {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}
    return {}


def headers_for(url: str) -> dict[str, str]:
    if login := login_for(url):
        return login
    if not (key := os.environ.get(KEY_VARIABLE, "").strip()).isprintable() or not key.isascii():
        raise Skip(f"{KEY_VARIABLE} holds a line break, or another character that no key has")
    return {"Authorization": f"Bearer {key}"} if key else {}


def query_for(url: str) -> dict[str, str]:
    return dict(parse_qsl(urlsplit(_known().get(url, url)).query))


def hidden(text: str) -> str:
    """A server may echo the key that it refuses."""
    secrets = [os.environ.get(KEY_VARIABLE, "").strip()]
    for plain, whole in _known().items():
        parts = urlsplit(whole)
        secrets += [parts.query, *query_for(plain).values(), unquote(parts.password or parts.username or "")]
        if parts.username or parts.password:
            secrets.append(headers_for(plain)["Authorization"].partition(" ")[2])
    for secret in secrets:
        text = text.replace(secret, "***") if len(secret) >= SHORTEST_SECRET else text
    return IN_A_URL.sub("", text)
