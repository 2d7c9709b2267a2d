"""Start the dashboard's server on the loopback address, with Streamlit's usage statistics off."""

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
    """Serve the dashboard for the results in `folders` until it is stopped, and return the exit code."""
    if not importlib.util.find_spec("streamlit"):
        raise UsageError("the dashboard needs Streamlit. Run `pip install streamlit`.")
    settings = SETTINGS | ({"server.port": str(port)} if port else {})
    arguments = ["run", str(SCRIPT), *(f"--{name}={value}" for name, value in settings.items())]
    from streamlit.web import cli

    # Index the histories while the server starts and the browser loads Streamlit's page.
    threading.Thread(target=_preload, args=[folders], daemon=True).start()
    cli.main([*arguments, "--", "--output-dir", *(str(folder.absolute()) for folder in folders)], standalone_mode=False)
    return 0


def _preload(folders: Sequence[Path]) -> None:
    from veribench.utils.dashboard.index import current_index, history_paths

    current_index(history_paths(folders))
    importlib.import_module("veribench.utils.dashboard.app")
