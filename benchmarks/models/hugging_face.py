"""Loads transformers models as plain torch modules."""

import re
from collections.abc import Iterable
from typing import Any

from veribench.core.common.errors import Failure
from veribench.core.schema import Spec
from veribench.utils.models.hub_files import loading_options

import torch
import transformers


def load_transformers_model(
    auto_class: Any,
    folder: str,
    spec: Spec,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    allowed_missing: str | None = None,
    **options: Any,
) -> Any:
    """Load a model with that transformers class, or build it with random weights if the cell asks for those.

    Raise Failure if the checkpoint lacks weights whose names do not match the regex `allowed_missing`. All the
    weights that it lacks are listed in the model's `missing_weights`. `options` go to `from_pretrained`.
    """
    if spec.weights == "random":
        with torch.device(device):
            from_config = getattr(auto_class, "from_config", None) or auto_class._from_config
            return from_config(transformers.AutoConfig.from_pretrained(folder), dtype=dtype)
    # It is loaded straight onto the device, since the host may have less memory than the GPU.
    placement = {} if str(device) == "cpu" else {"device_map": device}
    options |= loading_options(folder) | placement
    model, report = auto_class.from_pretrained(folder, dtype=dtype, output_loading_info=True, **options)
    # transformers only warns of missing weights, and fills them with random numbers.
    model.missing_weights = [key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")]
    needed = [key for key in model.missing_weights if not (allowed_missing and re.search(allowed_missing, key))]
    if needed:
        raise missing_weights_error(needed, spec)
    return model


def missing_weights_error(names: Iterable[str], spec: Spec) -> Failure:
    """Return the error for a checkpoint that lacks those weights."""
    examples = ", ".join(sorted(names)[:3])
    return Failure(f"the checkpoint has no weights for {examples}, so it is not a {spec.use_case} model")


class LogitsWrapper(torch.nn.Module):
    """Takes the named inputs in order, and returns only the logits, after any `activation` from torch.nn."""

    WRAPPED_ATTRIBUTE = "model"  # the attribute that holds the module which a user's variant is given
    is_passthrough = False  # the wrapper does work of its own, so it must stay around that module

    def __init__(self, model: Any, names: list[str], activation: str | None = None) -> None:
        super().__init__()
        self.activation = getattr(torch.nn, activation or "Identity")()
        self.model = model
        self.names = names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.activation(self.model(**dict(zip(self.names, inputs, strict=True))).logits)


class BoxesWrapper(torch.nn.Module):
    """Takes a detector's pixels, and returns only its logits and its boxes."""

    WRAPPED_ATTRIBUTE = "model"  # the attribute that holds the module which a user's variant is given
    is_passthrough = False  # the wrapper does work of its own, so it must stay around that module

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        output = self.model(pixel_values=pixel_values)
        return output.logits, output.pred_boxes
