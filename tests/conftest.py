import os
import socket

from veribench.compare import main as compare_main
from veribench.core.environment import runtime_settings

import pytest

from helpers import Command


def pytest_configure():
    # One thread, as tests run side by side and assert no speeds.
    os.environ.update(runtime_settings() | {"OMP_NUM_THREADS": "1", "TOY_NOTES_LOADS": "1"})
    os.environ.setdefault("VERIBENCH_DOWNLOADS", "hub")
    os.environ.pop("VERIBENCH_RESULTS", None)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One cache for all test processes, so that a model is exported once."""
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "cache"
    os.environ["VERIBENCH_CACHE"] = str(folder)
    return folder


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


@pytest.fixture
def bench(tmp_path):
    return Command(tmp_path)


@pytest.fixture
def compare(tmp_path):
    return Command(tmp_path, "compare.py")


@pytest.fixture
def cli(tmp_path, capsys):
    """Stores runs in order, and calls compare.py."""
    (tmp_path / "benchmark_results").mkdir()

    def call(words, *runs):
        for number, each in enumerate(runs):
            (tmp_path / "benchmark_results" / f"run_{number}.json").write_text(each.to_json(), encoding="utf-8")
        return compare_main(words.split()), *capsys.readouterr()

    return call
