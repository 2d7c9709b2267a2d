"""Hugging Face models as plain torch modules."""

import re
from collections.abc import Iterable
from typing import Any

from veribench.core.common.errors import Failure
from veribench.core.schema import Spec
from veribench.utils.models.hub_files import loading_options

import torch
import transformers


def load(
    auto_class: Any,
    folder: str,
    spec: Spec,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    may_lack: str | None = None,
) -> Any:
    """Weights whose names match `may_lack` need not be in the checkpoint. They are listed as `missing_weights`."""
    if spec.weights == "random":
        with torch.device(device):
            return (getattr(auto_class, "from_config", None) or auto_class._from_config)(
                transformers.AutoConfig.from_pretrained(folder), dtype=dtype
            )
    # Straight onto the device: the host may have less memory than the GPU.
    placement = {} if str(device) == "cpu" else {"device_map": device}
    options = loading_options(folder) | placement
    model, report = auto_class.from_pretrained(folder, dtype=dtype, output_loading_info=True, **options)
    # transformers only warns, and fills them with random numbers.
    model.missing_weights = [key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")]
    if needed := [key for key in model.missing_weights if not (may_lack and re.search(may_lack, key))]:
        raise lacks(needed, spec)
    return model


def lacks(names: Iterable[str], spec: Spec) -> Failure:
    told = ", ".join(sorted(names)[:3])
    return Failure(f"the checkpoint has no weights for {told}, so it is not a {spec.use_case} model")


class Logits(torch.nn.Module):
    """Takes the named inputs in order, and returns only the logits, after any `activation` from torch.nn."""

    WRAPS = "model"
    only_passes_on = False

    def __init__(self, model: Any, names: list[str], activation: str | None = None) -> None:
        super().__init__()
        self.activation = getattr(torch.nn, activation or "Identity")()
        self.model = model
        self.names = names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.activation(self.model(**dict(zip(self.names, inputs, strict=True))).logits)
