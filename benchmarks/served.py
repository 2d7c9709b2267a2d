"""Planning for a framework whose models run in a server."""

from veribench.core.schema import Spec, System
from veribench.utils.backend import Backend
from veribench.utils.config import ModelInfo


class ServedBackend(Backend):
    """The model runs in the precision that it has and, unless told, on the device that the server picks."""

    def adapt(self, spec: Spec, model: ModelInfo, system: System, device_named: bool) -> Spec:
        return spec.model_copy(update={"precision": "native", "device": spec.device if device_named else "auto"})

    def imports(self, spec: Spec, loader_imports: list[str]) -> list[str]:
        return ["requests"]
