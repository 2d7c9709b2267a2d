"""Reads a model's graph from its interpreter. Only the interpreter's private `_get_ops_details` lists the nodes."""

import math
from collections import Counter
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

PRODUCTS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL")
TYPES = {"float32": "fp32", "float16": "fp16", "uint8": "int8"}


def describe(path: str) -> dict[str, Any]:
    """Return the inputs and the precision of a .tflite file."""
    interpreter = Interpreter(path)
    inputs = [
        {"name": each["name"], "shape": each["shape_signature"].tolist(), "dtype": np.dtype(each["dtype"]).name}
        for each in interpreter.get_input_details()
    ]
    work = work_by_type(interpreter)
    precision = max(work, key=work.__getitem__, default="fp32")
    return {"inputs": inputs, "precision": precision if precision in ("fp32", "fp16", "int8") else "native"}


def work_by_type(interpreter: Any) -> dict[str, float]:
    """Return the multiply-adds done in each number type.

    The narrower operand decides, since LiteRT quantizes float activations that meet int8 weights.
    """
    tensors = {each["index"]: each for each in interpreter.get_tensor_details()}
    work: Counter[str] = Counter()
    for node in interpreter._get_ops_details():
        if node["op_name"] in PRODUCTS:
            first, weights, result = (tensors[index] for index in (*node["inputs"][:2], node["outputs"][0]))
            narrower = min(np.dtype(first["dtype"]), np.dtype(weights["dtype"]), key=lambda each: each.itemsize).name
            depth = (
                first["shape"][-1]
                if node["op_name"] == "BATCH_MATMUL"
                else math.prod(weights["shape"]) / result["shape"][-1]
            )
            work[TYPES.get(narrower, narrower)] += int(math.prod(result["shape"].tolist()) * float(depth))
    return dict(work)


def placement(interpreter: Any) -> tuple[int, int, Counter[str]]:
    """Return how many partitions and nodes the delegates took, and a count of the operators that they left."""
    nodes = interpreter._get_ops_details()
    partitions = [node for node in nodes if node["op_name"] == "DELEGATE"]
    makers = {int(tensor): node for node in nodes if node["op_name"] != "DELEGATE" for tensor in node["outputs"]}
    taken = set()
    for partition in partitions:  # it replaces all that lies between its inputs and its outputs
        wanted = list(partition["outputs"])
        while wanted:
            node = makers.get(tensor := int(wanted.pop()))
            if node and tensor not in partition["inputs"] and node["index"] not in taken:
                taken.add(node["index"])
                wanted += list(node["inputs"])
    left = [node["op_name"] for node in nodes if node["index"] not in taken and node["op_name"] != "DELEGATE"]
    return len(partitions), len(taken), Counter(left)
