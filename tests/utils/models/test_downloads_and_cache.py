"""Downloads and cached files are complete and verified, and are fetched or built again when damaged."""

import http.server
import importlib.util
import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

from veribench.core.common.cache import cached_folder, content_digest
from veribench.core.common.errors import Skip
from veribench.utils.models import hub, hub_files
from veribench.utils.models.downloads import download

import pytest

from helpers import hub_model, toy_that_also


def test_a_download_appears_only_when_complete_and_verified(tmp_path):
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
    assert hub_files.required_files(listed.split()) == wanted.split()


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("missing", [None, 0, -1, "index"])
def test_only_the_index_tells_whether_all_shards_are_there(tmp_path, first, missing):
    shards = [f"pytorch_model-0000{number}-of-00002.bin" for number in range(first, 3)]
    for name in shards:
        (tmp_path / name).touch()
    (index := tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": dict(enumerate(shards))}))
    if missing is not None:
        (index if missing == "index" else tmp_path / shards[missing]).unlink()
    assert hub_files.has_complete_weights(tmp_path) == (missing is None)


def test_every_file_that_a_tokenizer_of_transformers_reads_is_fetched():
    models = Path(importlib.util.find_spec("transformers").origin).with_name("models")
    sources = " ".join(path.read_text(encoding="utf-8") for path in models.glob("*/tokenization_*.py"))
    names = [
        name
        for files in re.findall(r"VOCAB_FILES_NAMES = \{(.*?)\}", sources, re.DOTALL)
        for name in re.findall(r': "(.+?)"', files)
    ]
    assert "bpe.codes" in names and hub_files.required_files(names) == names


def test_a_copy_that_lacks_a_tokenizer_file_is_completed_once(tmp_path, monkeypatch):
    for name in ("config.json", "vocab.txt", "pytorch_model.bin"):
        (tmp_path / name).touch()
    asked = []
    monkeypatch.setattr(hub, "_cached_folder", lambda repo: tmp_path)
    assert hub.fetch("a/b", "none", [hub.TOKENIZER]) == tmp_path
    monkeypatch.setattr(hub, "_download", lambda repo, *_: asked.append(repo))
    assert [hub.fetch("a/b", "hub", [hub.TOKENIZER]) for _ in range(2)] == [tmp_path] * 2 and asked == ["a/b"]


@pytest.mark.model
def test_truncated_weights_in_the_hubs_cache_are_downloaded_again(bench):
    hub_model(repo := "timm/resnet18.a1_in1k")
    program = f"from veribench.utils.models import hub; print(hub.fetch({repo!r}, 'hub') / 'model.safetensors')"

    def fetch():
        env = os.environ | {"HF_HUB_CACHE": str(bench.cwd / "hub")}
        return Path(subprocess.check_output([sys.executable, "-c", program], env=env, text=True).strip())

    whole = fetch().stat().st_size
    os.truncate(fetch(), whole // 2)
    assert fetch().stat().st_size == whole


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


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.unlink(),
        lambda file: file.write_text("who"),
        lambda file: file.write_text("WHOLE"),
        lambda file: file.parent.with_suffix(".manifest").write_text("{"),
    ],
)
def test_a_damaged_cache_entry_is_built_again(tmp_path, damage):
    builds = []

    def entry():
        return cached_folder("test", tmp_path, lambda folder: builds.append((folder / "file").write_text("whole")))

    damage(entry() / "file")
    assert ((entry() / "file").read_text(), (entry() / "file").read_text(), len(builds)) == ("whole", "whole", 2)


def test_a_cache_deleted_in_mid_run_is_filled_again(bench):
    prepare = (
        "    def prepare(self):\n        from veribench.core.common.cache import cached_folder\n"
        "        return {'file': str(cached_folder('mine', 1, lambda folder: (folder / 'w').touch()) / 'w')}\n\n"
    )
    words = toy_that_also("open(self.prepared['file']); count == 1 and os.unlink(self.prepared['file'])")
    Path("mine.py").write_text(
        Path("mine.py").read_text().replace("    def load_model", f"{prepare}    def load_model")
    )
    assert len(bench(*words, "--rounds", 2).passed()[0]["rounds"]) == 2
