"""Builds a network without weights, from the name that torchvision or timm has for it."""

import importlib.util
from dataclasses import dataclass
from typing import Any

from veribench.core.common.errors import UsageError, did_you_mean


@dataclass(frozen=True)
class TorchvisionArchitecture:
    """An architecture in torchvision."""

    name: str

    def build(self, **options: Any) -> Any:
        """Return the network with freshly initialised weights. Nothing is downloaded."""
        import inspect

        from torchvision.models import get_model, get_model_builder

        if "weights_backbone" in inspect.signature(get_model_builder(self.name)).parameters:
            options = {"weights_backbone": None} | options  # A detector would otherwise download them.
        return get_model(self.name, weights=None, **options)

    def transform(self, module: Any) -> Any:
        """Return the image preprocessing of the architecture's default weights."""
        from torchvision.models import get_model_weights

        return get_model_weights(self.name).DEFAULT.transforms()


@dataclass(frozen=True)
class TimmArchitecture:
    """An architecture in timm."""

    name: str

    def build(self, **options: Any) -> Any:
        """Return the network with freshly initialised weights. Nothing is downloaded."""
        import timm

        return timm.create_model(self.name, pretrained=False, **options)

    def transform(self, module: Any) -> Any:
        """Return the image preprocessing of the architecture's default weights."""
        from timm.data import create_transform, resolve_model_data_config

        return create_transform(**resolve_model_data_config(module))


def find_by_name(name: str) -> list[TorchvisionArchitecture | TimmArchitecture]:
    """Return each library's architecture of that name. A prefix, as in `timm/NAME`, chooses one library.

    Both libraries have some names, and may name the tensors of such a network differently.
    """
    from torchvision.models import list_models

    library, _, bare_name = name.rpartition("/")
    matches: list[TorchvisionArchitecture | TimmArchitecture] = []
    if library in ("", "torchvision") and bare_name in list_models():
        matches.append(TorchvisionArchitecture(bare_name))
    if library in ("", "timm") and importlib.util.find_spec("timm"):
        import timm

        if timm.is_model(bare_name):
            matches.append(TimmArchitecture(bare_name))
    return matches


def check_name(name: str) -> None:
    """Raise UsageError, with a suggestion, unless torchvision or timm has an architecture of that name."""
    if find_by_name(name):
        return
    from torchvision.models import list_models

    known, advice = list_models(), " For timm's names, run `pip install timm`."
    if importlib.util.find_spec("timm"):
        import timm

        known, advice = known + timm.list_models(), ""
    raise UsageError(f"unknown architecture '{name}'.{did_you_mean(name, known)}{advice}")
