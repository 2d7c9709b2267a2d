"""Makes a freshly initialised network give a real signal.

As torchvision initialises them, vit_b_16 outputs exactly 0 and mobilenet_v2 about 4e-9, and parity
with such a reference proves nothing.
"""

from collections.abc import Sequence

import torch
from torch import nn


@torch.no_grad()
def give_signal(module: nn.Module, inputs: Sequence[torch.Tensor]) -> None:
    for name, parameter in module.named_parameters():
        if parameter.abs().max() < 1e-4 and "bias" not in name:  # heads, and the scales of residual branches
            if parameter.squeeze().dim() > 1:
                parameter.normal_(std=0.02)
            else:
                parameter.fill_(0.1)
    norms = [layer for layer in module.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
    hooks = [layer.register_forward_pre_hook(_scale_to_unit) for layer in norms]
    module(*inputs)
    for hook in hooks:
        hook.remove()


def _scale_to_unit(norm: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    # Scale only. Subtracting the mean too makes a deep random network chaotic, so that it would
    # magnify rounding until no half type could pass parity.
    if isinstance(norm.running_var, torch.Tensor):
        norm.running_var.fill_(inputs[0].square().mean().item())
