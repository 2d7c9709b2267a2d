"""Keeps a server's API key, and any secret in its URL, out of everything that is stored or shown.

Secrets exist only in memory and in the workers' environment. A server may echo them, or the user's data, so the text
that it sends goes only to the log, and from there to the terminal.
"""

import base64
import hashlib
import html
import itertools
import json
import os
import re
import sys
from functools import lru_cache
from urllib.parse import parse_qsl, unquote, urlsplit

from veribench.core.common.errors import Skip

KEY_VARIABLE = "VERIBENCH_API_KEY"
FULL_URLS_VARIABLE = "VERIBENCH_WHOLE_URLS"
URL_LOGIN = re.compile(r"(?<=://)[^\s/]*@")
MIN_SECRET_LENGTH = 4  # hiding a shorter one would garble the text
MIN_PIECE_LENGTH = 8  # the shortest part of a secret that is hidden in Veribench's messages
SERVER_TEXT_PREFIX = "The server said: "  # begins the log lines that are kept out of every file made for sharing
MAX_LOGGED_CHARACTERS = 400
# This matches one character, plain or escaped as in JSON, Python, a URL or HTML, even if it was escaped twice.
CHARACTER = re.compile(
    r"\\+u[0-9a-f]{4}|\\+x[0-9a-f]{2}|%(?:25)*[0-9a-f]{2}|&#?\w{1,8};|\\*.", re.IGNORECASE | re.DOTALL
)

_full_urls: dict[str, str] = {}  # each URL with its secrets, by the form that `without_secrets` returned


def without_secrets(url: str) -> str:
    """Return the URL without its user, password and query, and remember those for this process.

    A URL that had any ends in a short `#fingerprint`, which distinguishes it from others with the same address.
    """
    parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("should be an http or https URL")
    plain = f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower()}{parts.path.rstrip('/')}"
    if parts.username or parts.password or parts.query:
        fingerprint = hashlib.sha256(f"{parts.username}?{parts.query}".encode()).hexdigest()[:4]
        _full_urls[f"{plain}#{fingerprint}"] = parts.geturl()
        return f"{plain}#{fingerprint}"
    return f"{plain}#{parts.fragment}" if parts.fragment else plain


def worker_environment() -> dict[str, str]:
    """Return the environment variables that pass the remembered URLs on to a worker."""
    return {FULL_URLS_VARIABLE: json.dumps(_full_urls)} if _full_urls else {}


def _known_full_urls() -> dict[str, str]:
    """Return the URLs that this process remembered, together with those that its parent passed on."""
    return dict(json.loads(os.environ.get(FULL_URLS_VARIABLE, "{}"))) | _full_urls


def basic_auth_header(url: str) -> dict[str, str]:
    """Return the Basic authorization header for the user and password that the URL had, or {} if it had none.

    Raise Skip if the URL's secrets are not known, as when it comes from a stored run.
    """
    if "#" in url and url not in _known_full_urls():
        raise Skip(f"{url} had a user or a query, which was not stored. Give the whole URL again")
    parts = urlsplit(_known_full_urls().get(url, url))
    if parts.username or parts.password:
        pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
        return {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}
    return {}


def auth_headers(url: str) -> dict[str, str]:
    """Return the authorization header for a server: from the URL's login, or else from the API key, if any."""
    if login := basic_auth_header(url):
        return login
    key = _api_key()
    if not key.isprintable() or not key.isascii():
        raise Skip(f"{KEY_VARIABLE} holds a line break, or another character that an API key cannot have")
    return {"Authorization": f"Bearer {key}"} if key else {}


def query_parameters(url: str) -> dict[str, str]:
    """Return the query parameters that the URL had before its secrets were removed."""
    return dict(parse_qsl(urlsplit(_known_full_urls().get(url, url)).query))


def log_server_text(text: str) -> None:
    """Write text from a server to the worker's log, as one truncated line without even a short piece of a secret."""
    safe = redact_secrets(text[: 4 * MAX_LOGGED_CHARACTERS], MIN_SECRET_LENGTH)
    printable = "".join(character if character.isprintable() else " " for character in " ".join(safe.split()))
    print(SERVER_TEXT_PREFIX + printable[:MAX_LOGGED_CHARACTERS], file=sys.stderr, flush=True)


def redact_secrets(text: str, min_piece_length: int = MIN_PIECE_LENGTH) -> str:
    """Return the text with *** in place of each secret, or piece of one, however it is escaped or encoded.

    The user and password of any URL in it are removed too.
    """
    text = URL_LOGIN.sub("", text)
    pieces_by_length = _secret_pieces(_secrets(), min_piece_length)
    if not pieces_by_length:
        return text
    characters, plain = CHARACTER.findall(text), _unescaped(text)
    is_secret = [False] * len(plain)
    for length, pieces in pieces_by_length.items():
        for start in range(len(plain)):
            if plain[start : start + length] in pieces:
                is_secret[start : start + length] = [True] * length
    groups = itertools.groupby(zip(characters, is_secret, strict=True), key=lambda pair: pair[1])
    return "".join("***" if hide else "".join(character for character, _ in group) for hide, group in groups)


def contains_api_key(text: str) -> bool:
    """Return whether the text contains the whole API key.

    A short key is a placeholder, such as `ollama`, and does not count.
    """
    key = _api_key()
    return len(key) > 2 * MIN_PIECE_LENGTH and key in text


def _api_key() -> str:
    return os.environ.get(KEY_VARIABLE, "").strip()


def _secrets() -> tuple[str, ...]:
    """Return the API key, and the queries and logins of the known URLs, except those too short to hide."""
    secrets = [_api_key()]
    for plain, full_url in _known_full_urls().items():
        parts = urlsplit(full_url)
        secrets += [parts.query, *query_parameters(plain).values(), unquote(parts.password or parts.username or "")]
        if parts.username or parts.password:
            secrets.append(auth_headers(plain)["Authorization"].partition(" ")[2])
    return tuple(secret for secret in secrets if len(secret) >= MIN_SECRET_LENGTH)


@lru_cache(maxsize=4)
def _secret_pieces(secrets: tuple[str, ...], min_piece_length: int) -> dict[int, set[str]]:
    """Return the substrings that reveal a secret in any of its encodings, grouped by their length."""
    pieces: dict[int, set[str]] = {}
    for secret in secrets:
        for form in map(_unescaped, _encodings(secret)):
            length = min(min_piece_length, len(form))
            starts = range(len(form) - length + 1)
            pieces.setdefault(length, set()).update(form[start : start + length] for start in starts)
    return pieces


def _encodings(secret: str) -> list[str]:
    """Return the secret as it is, in hexadecimal, and in base64 at each of its three possible alignments."""
    data = secret.encode(errors="replace")
    in_base64 = (base64.b64encode(data[start:]).decode().rstrip("=") for start in range(3))
    return [secret, data.hex(), *(form for form in in_base64 if len(form) > MIN_SECRET_LENGTH)]


def _unescaped(text: str) -> str:
    """Return one character in lower case for each match of CHARACTER."""

    def plain(escape: str) -> str:
        if code := re.fullmatch(r"(?:\\+[ux]|%(?:25)*)([0-9a-f]{2,4})", escape, re.IGNORECASE):
            return chr(int(code[1], 16))
        return html.unescape(escape)[-1:] or " "

    return "".join(plain(character).lower()[0] for character in CHARACTER.findall(text))
