"""The settings and fixtures that all tests share.

Veribench is imported late, so that a missing package skips only the tests that need it.
"""

import contextlib
import gc
import importlib.util
import os
import socket
import sys
import tempfile
from pathlib import Path

import pytest


def pytest_configure(config):
    if not importlib.util.find_spec("veribench"):  # a plain copy of the checkout
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        Path(folder.name, "veribench").symlink_to(config.rootpath, target_is_directory=True)
        sys.path.insert(0, folder.name)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder.name, os.environ.get("PYTHONPATH")]))
    with contextlib.suppress(ModuleNotFoundError):
        os.environ.update(importlib.import_module("veribench.core.process.environment").runtime_settings())
    # One thread, as tests run side by side and assert no speeds.
    os.environ.update({"OMP_NUM_THREADS": "1", "TOY_NOTES_LOADS": "1"})
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # `datasets` would report each load to its makers
    os.environ.setdefault("VERIBENCH_DOWNLOADS", "hub")
    os.environ.pop("VERIBENCH_RESULTS", None)
    gc.set_threshold(50_000)  # with torch and transformers imported, each full collection takes half a second


def pytest_collection_modifyitems(items):
    """Start the tests of models and servers first, so that no core idles while a long one ends the run."""
    items.sort(key=lambda item: not (item.get_closest_marker("model") or item.get_closest_marker("server")))


def pytest_ignore_collect(collection_path, config):
    """With `-m gpu`, collect only test_gpu.py. The other files import packages that the GPU tests do without."""
    return (
        config.option.markexpr == "gpu" and collection_path.suffix == ".py" and collection_path.stem != "test_gpu"
    ) or None


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One cache for all test processes, so that a model is exported once."""
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "cache"
    os.environ["VERIBENCH_CACHE"] = str(folder)
    return folder


@pytest.fixture(scope="session", autouse=True)
def cached_ceilings(private_cache):
    """Tests keep the machine busy, so each run would measure its ceilings again. A test of those has its own cache."""
    with contextlib.suppress(ModuleNotFoundError):
        from veribench.core.scheduler.ceilings import ceilings_file, save_ceilings
        from veribench.core.schema.profile import Ceilings
        from veribench.utils.machine.system import fingerprint

        machine, made_up = fingerprint().machine, Ceilings(gflops={"fp32": 100, "int8": 400}, gb_per_s=20)
        for threads in (1, 2):
            save_ceilings(ceilings_file(machine, "cpu", threads), made_up, control_ms=0)


@pytest.fixture(scope="session", autouse=True)
def no_foreign_servers():
    """Tests must never reach a server of the developer's own, so they get a port of ours that refuses."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        os.environ["OLLAMA_HOST"] = os.environ["VERIBENCH_COMFYUI"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        yield


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def unpatched_pillow():
    """Importing Ultralytics replaces `Image.open`, which must not affect the tests that follow."""
    if not importlib.util.find_spec("PIL"):
        yield
        return
    from PIL import Image

    original = Image.open
    yield
    Image.open = original


@pytest.fixture
def bench(tmp_path):
    from helpers import Command

    return Command(tmp_path)


@pytest.fixture
def compare(tmp_path):
    from helpers import Command

    return Command(tmp_path, "compare.py")


@pytest.fixture
def cli(tmp_path, capsys):
    """Stores runs in order, and calls compare.py."""
    from veribench.compare import main as compare_main

    (tmp_path / "benchmark_results").mkdir()

    def call(words, *runs):
        for number, each in enumerate(runs):
            (tmp_path / "benchmark_results" / f"run_{number}.json").write_text(each.to_json(), encoding="utf-8")
        return compare_main(words.split()), *capsys.readouterr()

    return call
