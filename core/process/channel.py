"""JSON messages over a pipe of their own. Standard output and error are only a log."""

import json
from multiprocessing.connection import Connection
from typing import Any

Message = dict[str, Any]


class Closed(EOFError):
    """The other side is gone. A benchmark's own EOFError is something else."""


def send(connection: Connection, message: Message) -> None:
    connection.send_bytes(json.dumps(message).encode())


def receive(connection: Connection) -> Message:
    """Raises Closed when the other side is gone, and ValueError when it sent rubbish."""
    try:
        data = connection.recv_bytes()
    except (OSError, EOFError) as error:
        raise Closed from error
    message = json.loads(data)
    if not isinstance(message, dict):
        raise ValueError("the message is not a JSON object")
    return message


def poll(connection: Connection, seconds: float = 0) -> bool:
    """Whether `receive` would return or raise at once. On Windows, polling a pipe whose other side is gone raises."""
    try:
        return connection.poll(seconds)
    except OSError:
        return True
