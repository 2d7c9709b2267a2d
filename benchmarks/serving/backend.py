"""Planning for a framework whose models run in a server."""

from veribench.core.diagnosis import Diagnosis
from veribench.core.schema import Spec, System
from veribench.utils.config import ModelInfo
from veribench.utils.declaration import TORCH_DEVICES
from veribench.utils.planning.backend import Backend


class ServedBackend(Backend):
    """The model runs in the precision that it has and, unless told, on the device that the server picks."""

    devices = TORCH_DEVICES
    by_default = True
    forkable = True

    def adapt(self, spec: Spec, model: ModelInfo, system: System, device_named: bool) -> Spec:
        return spec.model_copy(update={"precision": "native", "device": spec.device if device_named else "auto"})

    def imports(self, spec: Spec, loader_imports: list[str]) -> list[str]:
        return ["requests"]

    def placed(self, device: str, system: System, remedy: str, detail: str | None = None) -> Diagnosis:
        """Of a server that has computed there. `remedy` is for one that left a GPU unused."""
        if device == "cpu" and (system.gpus or system.unused_gpus):
            return Diagnosis(
                runtime=self.title, device=device, state="limited", detail="it did not use the GPU", remedy=remedy
            )
        return Diagnosis(runtime=self.title, device=device, state="computes", detail=detail)
