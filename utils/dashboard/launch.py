"""Starts the dashboard on loopback, with Streamlit's statistics off."""

import importlib.util
import threading
from collections.abc import Sequence
from pathlib import Path

from veribench.core.common.errors import UsageError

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
    if not importlib.util.find_spec("streamlit"):
        raise UsageError("the dashboard needs Streamlit. Run `pip install streamlit`.")
    settings = SETTINGS | ({"server.port": str(port)} if port else {})
    words = ["run", str(SCRIPT), *(f"--{name}={value}" for name, value in settings.items())]
    from streamlit.web import cli

    # While the server starts and the browser loads Streamlit's own page.
    threading.Thread(target=_read_ahead, args=[folders], daemon=True).start()
    cli.main([*words, "--", "--output-dir", *(str(folder.absolute()) for folder in folders)], standalone_mode=False)
    return 0


def _read_ahead(folders: Sequence[Path]) -> None:
    from veribench.utils.dashboard.index import history_paths, index_of

    index_of(history_paths(folders))
    importlib.import_module("veribench.utils.dashboard.app")
