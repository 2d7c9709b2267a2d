"""Starts the dashboard on loopback, with Streamlit's statistics off."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from veribench.core.errors import UsageError

SCRIPT = Path(__file__).parent.parent.parent / "dashboard.py"
SETTINGS = {
    "server.address": "127.0.0.1",
    "browser.serverAddress": "127.0.0.1",
    "browser.gatherUsageStats": "false",
    "server.headless": "true",
    "server.fileWatcherType": "none",
    "client.toolbarMode": "viewer",
}


def launch(folders: Sequence[Path], port: int | None = None) -> int:
    if missing := [name for name in ("streamlit", "msgspec") if not importlib.util.find_spec(name)]:
        raise UsageError(f"the dashboard needs more packages. Run `pip install {' '.join(missing)}`.")
    settings = SETTINGS | ({"server.port": str(port)} if port else {})
    command = [sys.executable, "-m", "streamlit", "run", str(SCRIPT), *(f"--{k}={v}" for k, v in settings.items())]
    command += ["--", "--output-dir", *(str(folder.absolute()) for folder in folders)]
    if os.name == "posix":
        os.execv(sys.executable, command)  # so that no signal can leave a server behind
    return subprocess.call(command)
