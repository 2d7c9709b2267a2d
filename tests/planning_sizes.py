"""The working memory of torchvision's classifiers, from meta tensors. It rewrites data/torchvision.toml.

python tests/planning_sizes.py
"""

import re
import weakref
from pathlib import Path
from unittest import mock

import torch
import torchvision
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

FILE = Path(__file__).parent.parent / "data" / "torchvision.toml"
ROWS = 2  # batch norm cannot train on one


class LiveBytes(TorchDispatchMode):
    """The most that the tensors made within it held at once."""

    def __init__(self, *already_there):
        super().__init__()
        self.live = {id(tensor.untyped_storage()): 0 for tensor in already_there}
        self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **kwargs or {})
        for storage in (each.untyped_storage() for each in tree_leaves(output) if torch.is_tensor(each)):
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return output


def megabytes_a_row(model, shape, training=False):
    """In training, that is all that the backward pass will need."""
    # A GPU's attention never holds the whole matrix of scores, and that of the meta device does.
    fused = mock.patch("torch.nn.functional.scaled_dot_product_attention", lambda q, k, v, *_, **__: q * k * v)
    with fused, torch.set_grad_enabled(training), LiveBytes(*model.parameters(), *model.buffers()) as counter:
        model.train(training)(torch.empty(ROWS, *shape, device="meta"))
    return round(counter.peak / ROWS / 1e6)


def sizes_of(name):
    side = torchvision.models.get_model_weights(name).DEFAULT.transforms().crop_size[0]
    try:
        with torch.device("meta"):
            model = torchvision.models.get_model(name, **{"image_size": side} if name.startswith("vit") else {})
    except (RuntimeError, NotImplementedError):  # its constructor computes
        model = torchvision.models.get_model(name).to("meta")
    return {
        "sample_mb": megabytes_a_row(model, (3, side, side)),
        "training_mb": megabytes_a_row(model, (3, side, side), True),
    }


def rewritten(line):
    sizes = "".join(f"{key} = {value}, " for key, value in sizes_of(line[1]).items())
    return f"{line[1]} = {{ {line[2]}{sizes}download_mb"


if __name__ == "__main__":
    FILE.write_text(re.sub(r"(?m)^(\w+) = \{ (.*?)(?:sample_mb.*)?download_mb", rewritten, FILE.read_text()))
