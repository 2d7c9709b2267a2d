"""Small ONNX files, written out node by node."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

node = helper.make_node
INT64, STRING = TensorProto.INT64, TensorProto.STRING


def tensor(name, shape=None, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def noise(*shape):
    return (np.random.default_rng(shape).standard_normal(shape) / 4).astype(np.float32)


def save(name, nodes, inputs, outputs=("y",), options=None, **constants):
    outputs = [tensor(each) if isinstance(each, str) else each for each in outputs]
    tensors = [numpy_helper.from_array(np.asarray(value), key) for key, value in constants.items()]
    sets = [helper.make_opsetid(domain, 1 if domain else 17) for domain in {"", *(each.domain for each in nodes)}]
    model = helper.make_model(helper.make_graph(nodes, "g", inputs, outputs, tensors), opset_imports=sets, ir_version=9)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, name, **options or {})
    return name


def relu(name, *inputs):
    """A graph that tells nothing of its inputs."""
    return save(name, [node("Relu", [inputs[0].name], ["y"])], list(inputs))


def lstm(name, shape, *before, **attributes):
    nodes = [
        *before,
        node("LSTM", [before[-1].output[0] if before else "x", "w", "r"], ["y"], hidden_size=2, **attributes),
    ]
    return save(name, nodes, [tensor("x", shape)], w=noise(1, 8, 8), r=noise(1, 8, 2))


def product(name, *after, outputs=("y",), options=None, **constants):
    """`after` starts from `h`, which is x times a matrix."""
    nodes = [node("MatMul", ["x", "w"], ["h" if after else "y"]), *after]
    return save(name, nodes, [tensor("x", ["batch", 32])], outputs, options, w=noise(32, 32), **constants)
