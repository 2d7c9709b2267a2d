"""The fork template: a process that has imported the libraries but computed nothing, from which workers fork."""

import gc
import importlib
import os
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from types import ModuleType
from typing import NoReturn

from veribench.core.process.channel import Message, receive, send
from veribench.core.schema import Cell, Report, Round, Spec
from veribench.core.worker import main as worker

assert sys.platform != "win32", "Windows cannot fork"


def main(parent: Connection) -> NoReturn:
    """Import the requested modules, and then fork and reap workers on request until the parent closes the channel."""
    try:
        gc.disable()  # collecting while importing finds nothing, and costs a fifth of the time
        modules = [importlib.import_module(name) for name in receive(parent)["imports"]]
        for model in (Cell, Spec, Round, Report):
            model.model_rebuild()
        gc.freeze()  # or each worker's first collection would copy every page
        gc.enable()
        send(parent, {"threads": threading.active_count()})
        while True:
            request = receive(parent)
            if "reap" in request:
                send(parent, {"code": os.waitstatus_to_exitcode(os.waitpid(request["reap"], 0)[1])})
            else:
                send(parent, {"pid": _fork(parent, request, modules)})
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(0)


def _fork(parent: Connection, request: Message, modules: list[ModuleType]) -> int:
    """Fork a worker on the connection that the parent sends next, and return its process id.

    If the request has a "test_device", the child only runs each module's `prove_fork`, to show that a forked
    process can compute on that device.
    """
    with Connection(recv_handle(parent)) as connection:
        if pid := os.fork():
            return pid
        try:
            parent.close()
            os.set_inheritable(connection.fileno(), False)
            _become_worker(request)
            if device := request.get("test_device"):
                for module in modules:
                    getattr(module, "prove_fork", lambda _: None)(device)
                send(connection, {"value": None})
            else:
                worker.main(connection)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def _become_worker(request: Message) -> None:
    """Give the forked child its own session, environment, log and random seed."""
    os.setsid()
    os.environ.update(request["environment"])
    log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # as in a fresh interpreter; Python reseeds `random` by itself
