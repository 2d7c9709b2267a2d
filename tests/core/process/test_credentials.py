"""Keys, logins and a server's error messages stay out of the stored files."""

import base64
import html
import json
from pathlib import Path
from urllib.parse import quote

from veribench.core.common.errors import Skip
from veribench.core.process.credentials import (
    auth_headers,
    log_server_text,
    query_parameters,
    redact_secrets,
    without_secrets,
)
from veribench.utils.planning.backend import installed_backends
from veribench.utils.planning.plan import server_system

import pytest

from helpers import made_up_system
from load_helpers import QUICK, SMALL
from openai_mock import running

KEY = "sk-TOPSECRET/ab+cd=&0123456789"


@pytest.mark.parametrize(
    "echo",
    [
        json.dumps(KEY).replace("/", "\\/"),
        json.dumps(json.dumps(KEY).replace("/", "\\/")),
        "".join(f"\\u{ord(each):04x}" for each in KEY),
        quote(quote(KEY, safe="")),
        html.escape(KEY).replace("/", "&#x2F;"),
        KEY.lower(),
        KEY.encode().hex(),
        *(base64.b64encode(f"{start}{KEY}".encode()).decode() for start in ("", "B", "Be")),
        f"{KEY[:7]}...{KEY[-4:]}",
        f"{KEY[:12]}\n{KEY[12:]}",
    ],
)
def test_a_key_is_hidden_however_it_is_echoed(monkeypatch, capsys, echo):
    monkeypatch.setenv("VERIBENCH_API_KEY", KEY)
    log_server_text(f"bad key: {echo}, try again")
    left = capsys.readouterr().err.removeprefix("The server said: bad key: ").removesuffix(", try again\n")
    assert "***" in left and sum(map(str.isalnum, left)) <= 6, left
    assert redact_secrets(r"C:\new 100%25 &amp; more") == r"C:\new 100%25 &amp; more"


@pytest.mark.server
def test_what_a_server_echoes_reaches_only_the_terminal_and_the_log(bench):
    Path("prompts.txt").write_text("a long and harmless prompt with many words\npatient ZQX7 has diabetes\n")

    def echo(prompt, key):
        return "ZQX7" in prompt and json.dumps({"error": "content_filter", "input": prompt, "key": key}).replace(
            "/", "\\/"
        )

    with running(echoes=echo, **QUICK) as mock:
        env = {"VERIBENCH_API_KEY": KEY, "HOME": Path.cwd().parent}
        outcome = bench("--server", mock.url, "--data", "prompts.txt", *SMALL, "--warmup", 0, env=env)
    files = {file.suffix: file.read_text() for file in bench.folder.glob("*.*")}
    logs = "".join(file.read_text() for file in bench.folder.rglob("*.log"))
    assert files.keys() == {".json", ".jsonl", ".csv", ".md", ".html"}
    assert "HTTP 400, refused by a content filter" in outcome.result["reason"]
    assert [suffix for suffix, text in files.items() if "ZQX7" in text] == []
    assert "ZQX7" in logs and "ZQX7" in outcome.err
    assert "TOPSECRET" not in "".join([*files.values(), logs, outcome.out, outcome.err])
    assert (str(Path.cwd().parent) in files[".jsonl"], outcome.history[0]["id"]) == (False, outcome.result["id"])


@pytest.mark.server
@pytest.mark.parametrize("in_the_url", [False, True])
def test_no_secret_is_stored_or_shown(bench, in_the_url):
    key = "Basic bWU6aHVudGVyMg==" if in_the_url else "Bearer hunter2"
    with running(key=key, fault="500", **QUICK) as mock:
        url = f"{mock.url.replace('//', '//me:hunter2@')}?token=sesame" if in_the_url else mock.url
        outcome = bench("--server", url, *SMALL, env={"VERIBENCH_API_KEY": "" if in_the_url else "hunter2"})
    assert "not now, " in outcome.err  # it was let in, and the server echoed its key
    written = [file.read_text(errors="replace") for file in bench.cwd.rglob("*") if file.is_file()]
    for secret in ("hunter2", "sesame", key.split()[1]):
        assert not [text for text in (*written, outcome.out, outcome.err) if secret in text]
    assert "It will send up to" in outcome.err


def test_urls_that_differ_only_in_their_query_are_two_servers():
    old, new = (without_secrets(f"http://host/v1?deployment={name}") for name in ("first", "second"))
    assert [query_parameters(url) for url in (old, new)] == [{"deployment": "first"}, {"deployment": "second"}]
    assert (without_secrets(old), "first" in old) == (old, False)
    assert len({server_system(url, made_up_system(), installed_backends()).machine for url in (old, new)}) == 2
    with pytest.raises(Skip, match="which was not stored"):
        auth_headers("http://other/v1#3fa2")


def test_the_system_fingerprint_holds_no_secret(bench):
    env = {"HF_TOKEN": "hunter2", "OMP_SECRET": "hunter2", "OMP_PROC_BIND": "false"}
    outcome = bench.toy("", env=env)
    system = outcome.run["system"]
    assert system["environment"]["OMP_PROC_BIND"] == "false"
    assert {"torch", "numpy", "veribench"} <= system["libraries"].keys()
    assert not [path for path in bench.folder.rglob("*.*") if "hunter2" in path.read_text(encoding="utf-8")]
