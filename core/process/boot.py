"""Starts a child process: `python boot.py MODULE [PIPE]` calls that module's `main`.

It is run by its path, so the child imports the parent's copy of Veribench in any interpreter. The checkout is not put
on `sys.path`, so its `utils` folder cannot hide a user's module of that name, or be hidden by one.
"""

import importlib
import importlib.util
import os
import sys


def _start() -> None:
    """Import Veribench from the folder that holds this file, and call `main` of the requested module."""
    here = os.path.dirname(os.path.realpath(__file__))
    if sys.path and os.path.realpath(sys.path[0]) == here:
        del sys.path[0]
    root = os.path.dirname(os.path.dirname(here))
    spec = importlib.util.spec_from_file_location(
        "veribench", os.path.join(root, "__init__.py"), submodule_search_locations=[root]
    )
    assert spec and spec.loader
    sys.modules["veribench"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["veribench"])
    importlib.import_module(sys.argv[1]).main(*map(_connection, sys.argv[2:]))


def _connection(handle: str) -> object:
    """Return a connection for an inherited pipe handle, which further children will not inherit."""
    from multiprocessing import connection

    if sys.platform == "win32":
        os.set_handle_inheritable(int(handle), False)
        return connection.PipeConnection(int(handle))
    os.set_inheritable(int(handle), False)
    return connection.Connection(int(handle))


if __name__ == "__main__":
    _start()
