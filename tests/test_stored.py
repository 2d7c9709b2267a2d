"""Files on disk: run files, the history, caches and downloads."""

import http.server
import json
import threading

from veribench.core.cache import cached_folder, content_digest
from veribench.core.errors import Skip, UsageError
from veribench.core.files import append_line
from veribench.core.schema import Result, Run
from veribench.utils.catalog import hub
from veribench.utils.catalog.downloads import download
from veribench.utils.history.runs import find_run
from veribench.utils.results import read_history, read_run
from veribench.utils.running.recorder import history_entry

import pytest

RUN = Run(run_id="1", results=[Result(id="a", model="café", status="PASS")])
LINE = history_entry(RUN.results[0], RUN).to_json()
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding):
    path = tmp_path / "saved"
    path.write_bytes(json.dumps(RUN.to_dict(), indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(encoding))
    assert read_run(path) == RUN
    path.write_bytes(f"{LINE}\r\n\r\n{LINE}\r\n".encode(encoding))
    assert [entry.model for entry in read_history(path, pytest.fail)] == ["café"] * 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (RUN.to_json()[:-9], "not valid JSON"),
        ("[1]", "not a Veribench run file"),
        ('{"format": 99}', "format 99.*Upgrade"),
        (RUN.to_json().replace("PASS", "FINE"), "results.0.status"),
        (Run(run_id="1", results=RUN.results * 2).to_json(), "two results have the id a"),
    ],
)
def test_an_unreadable_run_names_the_cause(tmp_path, text, cause):
    (tmp_path / "run.json").write_text(text, encoding="utf-8")
    with pytest.raises(UsageError, match=cause):
        read_run(tmp_path / "run.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_torn_line_costs_only_itself(tmp_path, encoding):
    path, warnings = tmp_path / "history.jsonl", []
    path.write_bytes(f"{LINE}\n{LINE[:50]}".encode(encoding))
    append_line(path, LINE)
    assert len(list(read_history(path, warnings.append))) == 2
    assert warnings == [f"line 2 of {path} is torn or not JSON. Skipped."]


def test_runs_are_found_by_id_order_and_tag(tmp_path):
    for run_id, tag in [("20260101_000000", "old"), ("20260101_000000_2", "main"), ("20260101_000000_10", None)]:
        (tmp_path / f"run_{run_id}.json").write_text(Run(run_id=run_id, tag=tag).to_json())
    names = ["last", "previous", "old", "20260101_000000_2"]
    assert [find_run(name, tmp_path).stem[19:] for name in names] == ["_10", "_2", "", "_2"]
    with pytest.raises(UsageError, match="Did you mean main"):
        find_run("mian", tmp_path)


def test_a_failed_build_leaves_nothing_in_the_cache(tmp_path):
    def half_built(folder):
        (folder / "half").touch()
        raise RuntimeError

    with pytest.raises(RuntimeError):
        cached_folder("test", tmp_path, half_built)
    folder = cached_folder("test", tmp_path, lambda target: (target / "whole").touch())
    assert [path.name for path in folder.iterdir()] == ["whole"]
    assert cached_folder("test", tmp_path, half_built) == folder


def test_digests_follow_content(tmp_path):
    digests = []
    for name, content in [("a", "one"), ("b", "one"), ("a", "other")]:
        (tmp_path / name).write_text(content)
        digests.append(content_digest([tmp_path / name]))
    assert digests[0] == digests[1] != digests[2]


def test_a_download_appears_only_whole_and_verified(tmp_path):
    (tmp_path / "served").write_text("abc")

    def handler(*args):
        return http.server.SimpleHTTPRequestHandler(*args, directory=tmp_path)

    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url, target = f"http://127.0.0.1:{server.server_port}", tmp_path / "out" / "file"
        for name, cause in [("served", "wrong checksum"), ("absent", "could not be downloaded")]:
            with pytest.raises(Skip, match=cause):
                download(f"{url}/{name}", target, "0000")
        assert list(target.parent.iterdir()) == []
        download(f"{url}/served", target, "ba7816bf")
        server.shutdown()
    assert target.read_text() == "abc"


@pytest.mark.parametrize(
    ("listed", "wanted"),
    [
        ("config.json model.safetensors pytorch_model.bin onnx/model.onnx README.md", "config.json model.safetensors"),
        ("config.json pytorch_model.bin training_args.bin", "config.json pytorch_model.bin"),
        (
            "model_index.json whole.safetensors unet/w.safetensors unet/w.fp16.safetensors unet/w.bin vae/w.bin",
            "model_index.json unet/w.safetensors vae/w.bin",
        ),
    ],
)
def test_one_copy_of_the_weights_is_downloaded(listed, wanted):
    assert hub._wanted(listed.split()) == wanted.split()
