"""The base class of backends whose models run in a server."""

from veribench.core.common.errors import UsageError
from veribench.core.schema import SERVING, Spec, System
from veribench.core.schema.axes import LOAD_AXES
from veribench.core.schema.replies import Diagnosis
from veribench.utils.config import ModelInfo
from veribench.utils.declaration import TORCH_DEVICES
from veribench.utils.planning.backend import Backend
from veribench.utils.planning.refusals import missing_packages

LOAD_OPTIONS = frozenset({*LOAD_AXES, "find_capacity", "max_error_percent", "request_timeout", "no_known_answers"})


class ServedBackend(Backend):
    """A backend whose model runs in its stored precision and, by default, on the device that the server picks."""

    devices = TORCH_DEVICES
    by_default = True
    forkable = True

    def adapt(self, spec: Spec, model: ModelInfo, system: System, device_named: bool) -> Spec:
        return spec.model_copy(update={"precision": "native", "device": spec.device if device_named else "auto"})

    def imports(self, spec: Spec, loader_imports: list[str]) -> list[str]:
        return ["requests"]

    def axes_for(self, model: ModelInfo) -> frozenset[str]:
        if model.use_case == SERVING:
            return (self.axes - {"batch_size"}) | LOAD_OPTIONS
        return self.axes

    def skip_reason(self, spec: Spec, model: ModelInfo, system: System) -> str | None:
        if spec.use_case != SERVING:
            return None
        if spec.params.get("route") not in (None, "chat", "completions"):
            raise UsageError(f"--route is chat or completions, not {spec.params['route']}.")
        if spec.data and "prompt_tokens" in spec.params:
            raise UsageError("--prompt_tokens does not apply beside --data, whose prompts are sent as they are.")
        return missing_packages(["aiohttp"], spec, system)

    def diagnose_device(self, device: str, system: System, remedy: str, detail: str | None = None) -> Diagnosis:
        """Return the --doctor result for a server that computed on `device`.

        `remedy` is shown if it left a GPU unused.
        """
        if device == "cpu" and (system.gpus or system.unused_gpus):
            return Diagnosis(
                runtime=self.title, device=device, state="limited", detail="it did not use the GPU", remedy=remedy
            )
        return Diagnosis(runtime=self.title, device=device, state="computes", detail=detail)
