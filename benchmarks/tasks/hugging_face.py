"""Hugging Face models as plain torch modules."""

from typing import Any

from veribench.core.errors import Failure
from veribench.core.schema import Spec

import torch
import transformers


def load(auto_class: Any, folder: str, spec: Spec, dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Any:
    if spec.weights == "random":
        with torch.device(device):
            return (getattr(auto_class, "from_config", None) or auto_class._from_config)(
                transformers.AutoConfig.from_pretrained(folder), dtype=dtype
            )
    # Straight onto the device: the host may have less memory than the GPU.
    placement = {} if str(device) == "cpu" else {"device_map": device}
    model, report = auto_class.from_pretrained(folder, dtype=dtype, output_loading_info=True, **placement)
    if missing := sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")):
        # transformers only warns, and fills them with random numbers.
        raise Failure(
            f"the checkpoint has no weights for {', '.join(missing[:3])}, so it is not a {spec.use_case} model"
        )
    return model


class Logits(torch.nn.Module):
    """Takes the named inputs in order, and returns only the logits."""

    WRAPS = "model"
    only_passes_on = False

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True))).logits
