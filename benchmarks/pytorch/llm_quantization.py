"""Quantizes a language model's linear layers with torchao, and finds out how much of it was really converted."""

import importlib
import math
from typing import Any, NamedTuple

from veribench.core.common.errors import Skip
from veribench.core.common.notices import WarningKind
from veribench.core.schema import Ran, Spec

import torch

INT4_GROUP_SIZES = (128, 64, 32)


class TorchAoSetting(NamedTuple):
    """One of torchao's config classes with its arguments, which both the benchmark and an export's code use."""

    class_name: str
    arguments: dict[str, Any]
    module: str = "torchao.quantization"

    def config(self) -> Any:
        """Return the config object."""
        return getattr(importlib.import_module(self.module), self.class_name)(**self.arguments)

    def code(self) -> tuple[str, str]:
        """Return the import that an export needs, and the expression for its `quantization_config`."""
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        return (
            f"from {self.module} import {self.class_name}",
            f"transformers.TorchAoConfig({self.class_name}({arguments}))",
        )


def torchao_setting(spec: Spec, model_class: Any, config: Any) -> TorchAoSetting | None:
    """Return how torchao makes the cell's precision for a model of that config, or None if it is not quantized."""
    if not spec.precision_info.llm_weights:
        return None
    if getattr(config, "quantization_config", None):
        raise Skip(f"{spec.model} is already quantized. Give the original model, or leave out --precision")
    if spec.precision == "int4_weights":
        group = {"group_size": _int4_group_size(model_class, config)}
        if spec.device == "cpu":
            return TorchAoSetting("PrototypeInt4WeightOnlyConfig", group, "torchao.prototype.quantization.int4")
        return TorchAoSetting("Int4WeightOnlyConfig", group | {"int4_packing_format": "tile_packed_to_4d"})
    class_names = {
        "int8_weights": "Int8WeightOnlyConfig",
        "int8_dynamic": "Int8DynamicActivationInt8WeightConfig",
        "fp8": "Float8DynamicActivationFloat8WeightConfig",
    }
    if spec.precision not in class_names:
        raise Skip(f"PyTorch has no conversion of a language model to {spec.precision}")
    return TorchAoSetting(class_names[spec.precision], {})


def _int4_group_size(model_class: Any, config: Any) -> int:
    """Return the largest group size that divides every layer's width. torchao silently skips any other layer."""
    with torch.device("meta"):
        layers = model_class.from_config(config).modules()
    common = math.gcd(*(layer.in_features for layer in layers if isinstance(layer, torch.nn.Linear)))
    return next((size for size in INT4_GROUP_SIZES if common % size == 0), INT4_GROUP_SIZES[-1])


def quantize_in_place(model: Any, setting: TorchAoSetting) -> None:
    """Quantize a model that is already built. As when transformers loads one, the output layer is left out."""
    from torchao.quantization import quantize_

    head = model.get_output_embeddings()
    quantize_(model, setting.config(), lambda layer, _: isinstance(layer, torch.nn.Linear) and layer is not head)


def converted_share(model: Any) -> float:
    """Return the share of the model's weights that torchao converted. Raise Skip if it converted none."""
    weights = list(model.parameters())
    converted = sum(weight.numel() for weight in weights if type(weight).__module__.startswith("torchao"))
    if not converted:
        raise Skip("torchao converted none of this model's weights. It takes only torch.nn.Linear layers")
    return float(converted / sum(weight.numel() for weight in weights))


def label_quantized(ran: Ran, spec: Spec, share: float, warnings: list[str]) -> None:
    """Add to `ran` the share of the weights that was converted, and label a precision that changes only the weights.

    Such a label stands if half of the weights were converted. The multiply-adds decide any other label.
    """
    precision = spec.precision_info
    ran.converted_weights = round(share, 4)
    if precision.compute == precision.llm_weights or not ran.precision_shares:
        return
    if share >= 0.5:
        ran.precision = spec.precision
    else:
        ran.precision = next(iter(ran.precision_shares))
        detail = f"asked for {spec.precision}, but torchao converted only {ran.converted_weights:.0%} of the weights"
        warnings.append(WarningKind.PRECISION_MISMATCH.message(detail))
