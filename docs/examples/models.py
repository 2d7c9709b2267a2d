"""A model and a variant of your own, which sweep.yaml and own_model.toml refer to."""

from typing import Any

import torch


class Tagger(torch.nn.Module):
    """A small token tagger, which has two inputs and a nested output."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(1000, width)
        self.mix = torch.nn.Sequential(
            torch.nn.Linear(width, 4 * width), torch.nn.ReLU(), torch.nn.Linear(4 * width, 9)
        )

    def forward(self, tokens: torch.Tensor, bias: torch.Tensor) -> dict[str, Any]:
        tags = self.mix(self.embed(tokens)) + bias[:, None]
        return {"tags": tags, "summary": (tags.mean(dim=1), tags.amax(dim=1))}


class FlushDenormals:
    """A variant is any class with prepare(model). It may read self.inputs, the example arguments."""

    def prepare(self, model: torch.nn.Module) -> torch.nn.Module:
        torch.set_flush_denormal(True)
        return model
