"""A sentence-transformers model as a plain torch module, from the steps that its modules.json lists."""

import json
import pkgutil
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.state import TextSettings
from veribench.benchmarks.base.tokens import SENTENCE_SETTINGS, read_settings_file
from veribench.benchmarks.models.hugging_face import load_transformers_model
from veribench.core.common.errors import Skip
from veribench.core.schema import Spec

import torch
import transformers
from safetensors.torch import load_file

# Each mode's name in newer configs, and its switch in older ones, in the order in which their vectors are joined.
POOLINGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


def pool(mode: str, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Pool each text's token vectors into one, over the positions in `mask`.

    `mode` is in `POOLINGS`, but is not cls.
    """
    weights = mask.unsqueeze(-1).to(tokens.dtype)
    positions = torch.arange(1, mask.shape[1] + 1, device=mask.device).unsqueeze(-1)
    if mode == "max":
        return tokens.masked_fill(weights == 0, torch.finfo(tokens.dtype).min).amax(1)
    if mode == "lasttoken":
        last = (mask.unsqueeze(-1) * positions).argmax(1, keepdim=True)
        return tokens.gather(1, last.expand(-1, -1, tokens.shape[-1]))[:, 0]
    if mode == "weightedmean":
        weights = weights * (positions / mask.shape[1]).to(tokens.dtype)
    total = weights.sum(1)
    return (tokens * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class Normalize(torch.nn.Module):
    """Scales each vector to unit length."""

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(vectors, dim=-1)


class SentenceModel(torch.nn.Module):
    """A transformer followed by its pooling, dense and normalising steps, from tokens to one vector for each text."""

    WRAPPED_ATTRIBUTE = "model"  # the attribute that holds the module which a user's variant is given
    is_passthrough = False  # the wrapper does work of its own, so it must stay around that module

    def __init__(self, folder: Path, steps: list[tuple[str, str]], text: TextSettings, spec: Spec) -> None:
        """`steps` holds the kind and the subfolder of each step that follows the transformer."""
        super().__init__()
        config = transformers.AutoConfig.from_pretrained(folder)
        encoder = transformers.AutoModelForTextEncoding if "t5" in config.model_type else transformers.AutoModel
        self.model = load_transformers_model(encoder, str(folder), spec, allowed_missing=r"pooler\.")
        self.model.config.use_cache = False
        self.poolings = ["mean"]
        self.unpooled_tokens = 0  # the length of the prompt, if pooling leaves it out
        self.dimensions = read_settings_file(folder / SENTENCE_SETTINGS[1]).get("truncate_dim")
        self.after = torch.nn.Sequential()
        for kind, path in steps:
            if kind == "Pooling":
                pooling = read_settings_file(folder / path / "config.json")
                self.poolings = _poolings(pooling)
                self.unpooled_tokens = 0 if pooling.get("include_prompt", True) else text["prompt_tokens"]
            elif kind == "Dense":
                self.after.append(_dense(folder / path, spec))
            elif kind == "Normalize":
                self.after.append(Normalize())
            elif kind != "Dropout":
                raise Skip(f"its modules.json has a {kind} step, which Veribench does not run. Wrap it in a --script")

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        tokens = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
        mask = attention_mask
        if self.unpooled_tokens:
            mask = attention_mask * (attention_mask.cumsum(1) > self.unpooled_tokens)
        parts = [
            tokens[:, self.unpooled_tokens] if mode == "cls" else pool(mode, tokens, mask) for mode in self.poolings
        ]
        vectors = self.after(torch.cat(parts, dim=1))
        return vectors[:, : self.dimensions] if self.dimensions else vectors


def _poolings(config: dict[str, Any]) -> list[str]:
    """Return the pooling modes in a Pooling step's config. Raise Skip if one is unknown."""
    named = config.get("pooling_mode") or [mode for mode, key in POOLINGS.items() if config.get(f"pooling_mode_{key}")]
    modes = [named] if isinstance(named, str) else list(named)
    if not modes or not set(modes) <= POOLINGS.keys():
        raise Skip(f"its pooling is none of {', '.join(POOLINGS)}. Wrap it in a --script")
    return modes


def _dense(folder: Path, spec: Spec) -> torch.nn.Module:
    """Return a Dense step's linear layer and activation. Raise Skip if the activation is not from torch.nn."""
    config = json.loads((folder / "config.json").read_bytes())
    activation = config.get("activation_function", "torch.nn.Tanh")
    if not activation.startswith("torch.nn."):
        raise Skip(f"its Dense step would run {activation}. Wrap it in a --script")
    layer = torch.nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    if spec.weights == "pretrained":
        file = folder / "model.safetensors"
        weights = (
            load_file(file) if file.is_file() else torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
        )
        layer.load_state_dict({name.removeprefix("linear."): tensor for name, tensor in weights.items()})
    return torch.nn.Sequential(layer, pkgutil.resolve_name(activation)())
