"""Starts a child: `python boot.py MODULE [PIPE]` calls that module's `main`.

It is run by path, so the child gets the parent's copy of Veribench in any interpreter, and neither
the checkout's `utils` nor the working directory's is in the way of the other.
"""

import importlib
import importlib.util
import os
import sys


def _start() -> None:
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
    from multiprocessing import connection

    if sys.platform == "win32":
        os.set_handle_inheritable(int(handle), False)
        return connection.PipeConnection(int(handle))
    os.set_inheritable(int(handle), False)
    return connection.Connection(int(handle))


if __name__ == "__main__":
    _start()
