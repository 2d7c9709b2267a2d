"""Small ONNX files, written out node by node, and data for them."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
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


CLASSIFIER_WEIGHTS = noise(32, 5)


def classifier(name, weights=CLASSIFIER_WEIGHTS):
    nodes = [node("MatMul", ["x", "w"], ["y"], name="head")]
    return save(name, nodes, [tensor("x", ["batch", 32])], [tensor("y", ["batch", 5])], w=weights)


def save_labelled_rows(name="val.npz", rows=1500, order=slice(None)):
    """Save rows for `classifier`, a tenth of them wrongly labelled, and return the rows and their labels."""
    x = np.random.default_rng(1).standard_normal((rows, 32), np.float32)
    labels = ((x @ CLASSIFIER_WEIGHTS).argmax(1) + (np.arange(rows) % 10 == 0)) % 5
    np.savez(name, x=x[order], label=labels[order])
    return x, labels


def detector(name, scores_factor=1.0):
    """One output holds 4 box values in pixels and 3 scores, for each of 64 places."""
    nodes = [
        node("Conv", ["images", "w"], ["a"], strides=[4, 4]),
        node("Relu", ["a"], ["h"]),
        *(node("Conv", ["h", f"w_{part}"], [f"{part}_logits"]) for part in ("box", "score")),
        *(node("Sigmoid", [f"{part}_logits"], [f"{part}_shares"]) for part in ("box", "score")),
        *(node("Mul", [f"{part}_shares", f"{part}_scale"], [part]) for part in ("box", "score")),
        node("Concat", ["box", "score"], ["y"], axis=1),
    ]
    weights = {"w": noise(16, 3, 4, 4) / 2, "w_box": 2 * noise(4, 16, 1, 1), "w_score": 2 * noise(3, 16, 1, 1)}
    scales = {"box_scale": np.float32(1280), "score_scale": np.float32(scores_factor)}
    return save(name, nodes, [tensor("images", ["batch", 3, 32, 32])], **weights, **scales)


def outputs_of(file, rows, batch=1):
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return np.concatenate([session.run(None, {name: rows[n : n + batch]})[0] for n in range(0, len(rows), batch)])
