"""An ONNX model without its weights, read in little memory. The onnx package can only load a file whole."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import onnx
from google.protobuf.message import DecodeError

SMALL_BYTES = 1024  # a message below this is copied without being looked into
# Protocol Buffers' wire types, and the length of those that have a fixed one.
VARINT, DELIMITED = 0, 2
FIXED_BYTES = {1: 8, 5: 4}
PAYLOADS = {field.number for field in onnx.TensorProto.DESCRIPTOR.fields if field.name.endswith("_data")} - {
    onnx.TensorProto.EXTERNAL_DATA_FIELD_NUMBER
}
# An attribute that holds a list of plain values holds no tensor, and may hold millions of those.
PLAIN_LISTS = {onnx.AttributeProto.DESCRIPTOR.fields_by_name[name].number for name in ("floats", "ints", "strings")}


def load_skeleton(path: Path) -> Any:
    """Raises DecodeError for a file that is truncated or no model."""
    with path.open("rb") as file:
        return onnx.ModelProto.FromString(_without_payloads(file, path.stat().st_size, onnx.ModelProto.DESCRIPTOR))


def tensors_in(message: Any) -> Iterator[Any]:
    """Wherever they lie: in initializers, Constant nodes, sparse tensors, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type and not field.message_type.name.startswith(("ValueInfo", "TypeProto", "StringString")):
            for each in [value] if hasattr(value, "ListFields") else value:
                yield from tensors_in(each)


def _without_payloads(file: BinaryIO, end: int, kind: Any) -> bytes:
    kept = bytearray()
    while file.tell() < end:
        start = file.tell()
        key = _read_number(file)
        number, wire_type = divmod(key, 8)
        if kind is onnx.AttributeProto.DESCRIPTOR and number in PLAIN_LISTS:
            file.seek(start)
            return bytes(kept) + file.read(end - start)
        length = _length(file, wire_type)
        stop, field = file.tell() + length, kind.fields_by_number.get(number)
        if stop > end or not number:
            raise DecodeError("a field runs past the end of its message")
        if field is None or (kind is onnx.TensorProto.DESCRIPTOR and number in PAYLOADS):
            file.seek(stop)
        elif field.message_type and length > SMALL_BYTES:
            inner = _without_payloads(file, stop, field.message_type)
            kept += _number(key) + _number(len(inner)) + inner
        else:
            file.seek(start)
            kept += file.read(stop - start)
    return bytes(kept)


def _length(file: BinaryIO, wire_type: int) -> int:
    """Of what is left of the field."""
    if wire_type in (VARINT, DELIMITED):
        value = _read_number(file)
        return value if wire_type == DELIMITED else 0
    if wire_type not in FIXED_BYTES:
        raise DecodeError("an unknown wire type")
    return FIXED_BYTES[wire_type]


def _read_number(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("a number has no end")


def _number(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
