"""A server's key, and any secret in its URL. They live in memory and in the workers' environment, and nowhere else.

A server may echo them, or the user's data. So its own words go only to the log, and from there to the terminal.
"""

import base64
import hashlib
import html
import itertools
import json
import os
import re
import sys
from urllib.parse import parse_qsl, unquote, urlsplit

from veribench.core.common.errors import Skip

KEY_VARIABLE = "VERIBENCH_API_KEY"
WHOLE_URLS = "VERIBENCH_WHOLE_URLS"
IN_A_URL = re.compile(r"(?<=://)[^\s/]*@")
SHORTEST_SECRET = 4  # hiding a shorter one would garble the text
SHORTEST_PIECE = 8  # of a secret, that is hidden in our own messages
SERVER_SAID = "The server said: "  # begins the lines of a log that stay out of every shared file
LONGEST_QUOTE = 400
# One character as JSON, Python, a URL or HTML may write it, also when it was escaped twice.
CHARACTER = re.compile(
    r"\\+u[0-9a-f]{4}|\\+x[0-9a-f]{2}|%(?:25)*[0-9a-f]{2}|&#?\w{1,8};|\\*.", re.IGNORECASE | re.DOTALL
)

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


def quote_the_server(words: str) -> None:
    """Write a server's own words to the worker's log, without even a short piece of a secret."""
    safe = hidden(words[: 4 * LONGEST_QUOTE], SHORTEST_SECRET)
    printable = "".join(each if each.isprintable() else " " for each in " ".join(safe.split()))
    print(SERVER_SAID + printable[:LONGEST_QUOTE], file=sys.stderr, flush=True)


def hidden(text: str, shortest_piece: int = SHORTEST_PIECE) -> str:
    """Return the text with *** in place of each secret, or piece of one, however it is escaped or encoded."""
    text = IN_A_URL.sub("", text)
    if not (forms := [_unescaped(form) for secret in _secrets() for form in _encodings(secret)]):
        return text
    characters, plain = CHARACTER.findall(text), _unescaped(text)
    is_secret = [False] * len(plain)
    for form in forms:
        length = min(shortest_piece, len(form))
        pieces = {form[start : start + length] for start in range(len(form) - length + 1)}
        for start in range(len(plain)):
            if plain[start : start + length] in pieces:
                is_secret[start : start + length] = [True] * length
    stretches = itertools.groupby(zip(characters, is_secret, strict=True), key=lambda each: each[1])
    return "".join("***" if hide else "".join(each for each, _ in stretch) for hide, stretch in stretches)


def holds_the_key(text: str) -> bool:
    """Return whether a name that a server gives holds the whole key. A short key is a placeholder, such as `ollama`."""
    return len(key := os.environ.get(KEY_VARIABLE, "").strip()) > 2 * SHORTEST_PIECE and key in text


def _secrets() -> list[str]:
    secrets = [os.environ.get(KEY_VARIABLE, "").strip()]
    for plain, whole in _known().items():
        parts = urlsplit(whole)
        secrets += [parts.query, *query_for(plain).values(), unquote(parts.password or parts.username or "")]
        if parts.username or parts.password:
            secrets.append(headers_for(plain)["Authorization"].partition(" ")[2])
    return [secret for secret in secrets if len(secret) >= SHORTEST_SECRET]


def _encodings(secret: str) -> list[str]:
    """Return the secret as it is, in hexadecimal, and in base64 from each of the three places where that can begin."""
    data = secret.encode(errors="replace")
    in_base64 = (base64.b64encode(data[start:]).decode().rstrip("=") for start in range(3))
    return [secret, data.hex(), *(form for form in in_base64 if len(form) > SHORTEST_SECRET)]


def _unescaped(text: str) -> str:
    """Return one character in lower case for each match of CHARACTER."""

    def plain(escape: str) -> str:
        if code := re.fullmatch(r"(?:\\+[ux]|%(?:25)*)([0-9a-f]{2,4})", escape, re.IGNORECASE):
            return chr(int(code[1], 16))
        return html.unescape(escape)[-1:] or " "

    return "".join(plain(each).lower()[0] for each in CHARACTER.findall(text))
