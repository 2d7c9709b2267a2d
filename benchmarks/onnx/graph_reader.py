"""Reads an ONNX model without its weights, in little memory. The onnx package can only load a file whole."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import onnx
from google.protobuf.message import DecodeError

SMALL_BYTES = 1024  # a smaller message is copied whole, without being parsed
# Protocol Buffers' wire types, and the length of those that have a fixed one.
VARINT, DELIMITED = 0, 2
FIXED_BYTES = {1: 8, 5: 4}
# The fields of a tensor that hold its values.
TENSOR_DATA_FIELDS = {field.number for field in onnx.TensorProto.DESCRIPTOR.fields if field.name.endswith("_data")} - {
    onnx.TensorProto.EXTERNAL_DATA_FIELD_NUMBER
}
# An attribute that holds a list of plain values holds no tensor, and may hold millions of those.
SCALAR_LIST_FIELDS = {
    onnx.AttributeProto.DESCRIPTOR.fields_by_name[name].number for name in ("floats", "ints", "strings")
}


def load_without_weights(path: Path) -> Any:
    """Return the model without the values of its large tensors. Raise DecodeError if it is truncated or no model."""
    with path.open("rb") as file:
        return onnx.ModelProto.FromString(_without_payloads(file, path.stat().st_size, onnx.ModelProto.DESCRIPTOR))


def tensors_in(message: Any) -> Iterator[Any]:
    """Yield every tensor: in initializers, Constant nodes, sparse tensors, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type and not field.message_type.name.startswith(("ValueInfo", "TypeProto", "StringString")):
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from tensors_in(child)


def _without_payloads(file: BinaryIO, end: int, descriptor: Any) -> bytes:
    """Read a Protocol Buffers message up to the offset `end`, and return its bytes without large tensors' values."""
    kept = bytearray()
    while file.tell() < end:
        start = file.tell()
        key = _read_varint(file)
        number, wire_type = divmod(key, 8)
        if descriptor is onnx.AttributeProto.DESCRIPTOR and number in SCALAR_LIST_FIELDS:
            file.seek(start)
            return bytes(kept) + file.read(end - start)
        length = _remaining_length(file, wire_type)
        stop, field = file.tell() + length, descriptor.fields_by_number.get(number)
        if stop > end or not number:
            raise DecodeError("a field runs past the end of its message")
        if field is None or (descriptor is onnx.TensorProto.DESCRIPTOR and number in TENSOR_DATA_FIELDS):
            file.seek(stop)
        elif field.message_type and length > SMALL_BYTES:
            inner = _without_payloads(file, stop, field.message_type)
            kept += _encode_varint(key) + _encode_varint(len(inner)) + inner
        else:
            file.seek(start)
            kept += file.read(stop - start)
    return bytes(kept)


def _remaining_length(file: BinaryIO, wire_type: int) -> int:
    """Read a field's length or its varint value, and return how many of the field's bytes are still unread."""
    if wire_type in (VARINT, DELIMITED):
        value = _read_varint(file)
        return value if wire_type == DELIMITED else 0
    if wire_type not in FIXED_BYTES:
        raise DecodeError("an unknown wire type")
    return FIXED_BYTES[wire_type]


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("a number has no end")


def _encode_varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
