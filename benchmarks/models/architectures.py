"""Networks by the name that torchvision or timm has for them."""

import importlib.util
from dataclasses import dataclass
from typing import Any

from veribench.core.common.errors import UsageError, suggestion


@dataclass(frozen=True)
class Torchvision:
    name: str

    def build(self, **options: Any) -> Any:
        import inspect

        from torchvision.models import get_model, get_model_builder

        if "weights_backbone" in inspect.signature(get_model_builder(self.name)).parameters:
            options = {"weights_backbone": None} | options  # or a detector would download them
        return get_model(self.name, weights=None, **options)

    def transform(self, module: Any) -> Any:
        from torchvision.models import get_model_weights

        return get_model_weights(self.name).DEFAULT.transforms()


@dataclass(frozen=True)
class Timm:
    name: str

    def build(self, **options: Any) -> Any:
        import timm

        return timm.create_model(self.name, pretrained=False, **options)

    def transform(self, module: Any) -> Any:
        from timm.data import create_transform, resolve_model_data_config

        return create_transform(**resolve_model_data_config(module))


def named(name: str) -> list[Torchvision | Timm]:
    """Both libraries have some names, with tensors that may be named differently. `timm/NAME` chooses."""
    from torchvision.models import list_models

    library, _, bare = name.rpartition("/")
    found: list[Torchvision | Timm] = []
    if library in ("", "torchvision") and bare in list_models():
        found.append(Torchvision(bare))
    if library in ("", "timm") and importlib.util.find_spec("timm"):
        import timm

        if timm.is_model(bare):
            found.append(Timm(bare))
    return found


def check_name(name: str) -> None:
    if named(name):
        return
    from torchvision.models import list_models

    known, advice = list_models(), " For timm's names, run `pip install timm`."
    if importlib.util.find_spec("timm"):
        import timm

        known, advice = known + timm.list_models(), ""
    raise UsageError(f"unknown architecture '{name}'.{suggestion(name, known)}{advice}")
