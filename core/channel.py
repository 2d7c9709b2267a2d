"""JSON messages over a pipe of their own. Standard output and error are only a log."""

import json
from multiprocessing.connection import Connection
from typing import Any

Message = dict[str, Any]


def send(connection: Connection, message: Message) -> None:
    connection.send_bytes(json.dumps(message).encode())


def receive(connection: Connection) -> Message:
    """Raises EOFError when the other side is gone, and ValueError when it sent rubbish."""
    try:
        data = connection.recv_bytes()
    except OSError as error:
        raise EOFError from error
    message = json.loads(data)
    if not isinstance(message, dict):
        raise ValueError("the message is not a JSON object")
    return message
