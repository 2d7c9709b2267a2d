"""How long the dashboard's first page takes in a browser, and the server's peak memory, by the size of the history.

python tests/speed/first_page.py
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from veribench.benchmarks.serving.client import Client
from veribench.benchmarks.serving.server_process import ServerProcess, free_port

from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parent.parent.parent


def write_history(path, count):
    lines = list(map(json.loads, (ROOT / "tests/data/format1/history.jsonl").read_bytes().splitlines()))
    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            run, line = divmod(number, len(lines))
            stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(1.7e9 + 3600 * run))
            print(json.dumps(lines[line] | {"run_id": str(run), "time": stamp}, separators=(",", ":")), file=file)


def first_page(browser, folder):
    url = f"http://127.0.0.1:{(port := free_port())}"
    server = ServerProcess([sys.executable, str(ROOT / "dashboard.py"), "--output-dir", folder, "--port", str(port)])
    try:
        server.wait_until_ready(Client("Streamlit", url, 5), "/_stcore/health", 60)
        page, started = browser.new_page(), time.perf_counter()
        page.goto(url)
        page.locator(".bar, [data-testid=stVegaLiteChart]").first.wait_for(timeout=120_000)
        return time.perf_counter() - started, 1000 * server.peak_memory_gb()
    finally:
        server.stop()


def page_script(folder):
    """The server's share: from a fresh interpreter with Streamlit loaded to a finished page."""
    program = (
        "import sys, time; from streamlit.testing.v1 import AppTest; started = time.perf_counter(); "
        "assert not AppTest.from_file(sys.argv[1], default_timeout=60).run().exception; "
        "print(time.perf_counter() - started)"
    )
    command = [sys.executable, "-c", program, ROOT / "dashboard.py", "--output-dir", folder]
    return float(subprocess.check_output(command, stderr=subprocess.DEVNULL))


if __name__ == "__main__":
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        for count in (100, 10_000, 100_000):
            write_history(Path(folder) / "history.jsonl", count)
            seconds, megabytes = first_page(browser, folder)
            print(
                f"{count:,} results: page {page_script(folder):.1f} s, in a browser {seconds:.1f} s, {megabytes:.0f} MB"
            )
