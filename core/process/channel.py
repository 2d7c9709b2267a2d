"""Passes JSON messages between processes over a dedicated pipe. Standard output and error are only a log."""

import json
from multiprocessing.connection import Connection
from typing import Any

Message = dict[str, Any]


class ChannelClosed(EOFError):
    """The other process closed the channel.

    This is a class of its own so that a benchmark's EOFError is not mistaken for it.
    """


def send(connection: Connection, message: Message) -> None:
    """Send one message."""
    connection.send_bytes(json.dumps(message).encode())


def receive(connection: Connection) -> Message:
    """Wait for one message and return it.

    Raise ChannelClosed if the other process is gone, and ValueError if it sent no JSON object.
    """
    try:
        data = connection.recv_bytes()
    except (OSError, EOFError) as error:
        raise ChannelClosed from error
    message = json.loads(data)
    if not isinstance(message, dict):
        raise ValueError("the message is not a JSON object")
    return message


def poll(connection: Connection, seconds: float = 0) -> bool:
    """Wait up to `seconds`, and return whether `receive` would return or raise at once."""
    try:
        return connection.poll(seconds)
    except OSError:  # Windows raises if the other process is gone
        return True
