"""Files on disk: run files, the history, caches and downloads."""

import http.server
import importlib.util
import json
import re
import threading
from pathlib import Path

from veribench.core.common.cache import cached_folder, content_digest
from veribench.core.common.errors import Skip, UsageError
from veribench.core.common.files import append_line
from veribench.core.schema import Result, Run
from veribench.utils.commands.recorder import history_line
from veribench.utils.models import hub, hub_files
from veribench.utils.models.downloads import download
from veribench.utils.results import read_run
from veribench.utils.store.run_lookup import find_run

import pytest

from helpers import read_history

RUN = Run(run_id="1", results=[Result(id="a", model="café", status="PASS")])
LINE = history_line(RUN.results[0], RUN)
ENCODINGS = ["utf-8", "utf-8-sig"]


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


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_run_file_in_another_encoding_is_refused_with_the_cause(tmp_path, encoding):
    (tmp_path / "run.json").write_text(RUN.to_json(), encoding=encoding)
    with pytest.raises(UsageError, match="in UTF-8"):
        read_run(tmp_path / "run.json")


def test_a_torn_line_costs_only_itself(tmp_path):
    path, warnings = tmp_path / "history.jsonl", []
    path.write_bytes(f"{LINE}\n{LINE[:50]}".encode())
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
        (
            "config.json model.fp16.safetensors bpe.codes source.spm",
            "config.json model.fp16.safetensors bpe.codes source.spm",
        ),
        (
            "model_index.json unet/w.fp16.safetensors vae/w.safetensors vae/w.fp16.safetensors text/w.safetensors",
            "model_index.json unet/w.fp16.safetensors vae/w.fp16.safetensors text/w.safetensors",
        ),
    ],
)
def test_one_copy_of_the_weights_is_downloaded(listed, wanted):
    assert hub_files.wanted(listed.split()) == wanted.split()


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("missing", [None, 0, -1, "index"])
def test_only_the_index_tells_whether_all_shards_are_there(tmp_path, first, missing):
    shards = [f"pytorch_model-0000{number}-of-00002.bin" for number in range(first, 3)]
    for name in shards:
        (tmp_path / name).touch()
    (index := tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": dict(enumerate(shards))}))
    if missing is not None:
        (index if missing == "index" else tmp_path / shards[missing]).unlink()
    assert hub_files.is_whole(tmp_path) == (missing is None)


def test_every_file_that_a_tokenizer_of_transformers_reads_is_fetched():
    models = Path(importlib.util.find_spec("transformers").origin).with_name("models")
    sources = " ".join(path.read_text(encoding="utf-8") for path in models.glob("*/tokenization_*.py"))
    names = [
        name
        for files in re.findall(r"VOCAB_FILES_NAMES = \{(.*?)\}", sources, re.DOTALL)
        for name in re.findall(r': "(.+?)"', files)
    ]
    assert "bpe.codes" in names and hub_files.wanted(names) == names


def test_a_copy_that_lacks_a_tokenizer_file_is_completed_once(tmp_path, monkeypatch):
    for name in ("config.json", "vocab.txt", "pytorch_model.bin"):
        (tmp_path / name).touch()
    asked = []
    monkeypatch.setattr(hub, "_cached_folder", lambda repo: tmp_path)
    assert hub.fetch("a/b", "none", [hub.TOKENIZER]) == tmp_path
    monkeypatch.setattr(hub, "_download", lambda repo, *_: asked.append(repo))
    assert [hub.fetch("a/b", "hub", [hub.TOKENIZER]) for _ in range(2)] == [tmp_path] * 2 and asked == ["a/b"]
