"""What the planner asks of a back end. Each built-in one answers in benchmarks/<framework>/backend.py."""

import re
from collections.abc import Iterator

from veribench.core.common.errors import UsageError
from veribench.core.schema import Download, RuntimeOptions, Spec, System
from veribench.core.schema.replies import Diagnosis, Untried
from veribench.utils.config import ModelInfo, registry
from veribench.utils.declaration import Declaration
from veribench.utils.machine.system import call_in_child
from veribench.utils.models.weights import downloads_for


class Backend(Declaration):
    """Runs in the parent, so it must not import its runtime. Most back ends need only their declarations."""

    def axes_for(self, model: ModelInfo) -> frozenset[str]:
        """The axes and options that mean something for this model."""
        return self.axes

    def begin_plan(self) -> None:
        """Forget whatever was looked up for an earlier plan."""

    def downloads(self, spec: Spec, model: ModelInfo) -> list[Download]:
        """Raises Skip where the weights cannot be had."""
        return downloads_for(spec, model)

    def adapt(self, spec: Spec, model: ModelInfo, system: System, device_named: bool) -> Spec:
        """The spec with whatever this framework decides for itself. This parts a provider from its options."""
        # The colon of a Windows drive is part of a library's path.
        match = re.fullmatch(r"((?:[A-Za-z]:[\\/])?+[^:]*):(.*)", spec.provider or "")
        if not match:
            return spec
        pairs = [pair.partition("=") for pair in re.split(r",(?=[^,]*=|$)", match[2]) if pair]
        if not match[1] or not all(equals for _, equals, _ in pairs):
            raise UsageError(f"--provider {spec.provider} is not of the form NAME:option=value,option=value.")
        runtime = spec.runtime
        if pairs:
            options = {name: value for name, _, value in pairs}
            runtime = (runtime or RuntimeOptions()).model_copy(update={"provider_options": options})
        return spec.model_copy(update={"provider": match[1], "runtime": runtime})

    def skip_reason(self, spec: Spec, model: ModelInfo, system: System) -> str | None:
        """Beyond what its declarations rule out. It may also raise Skip."""
        return None

    def imports(self, spec: Spec, loader_imports: list[str]) -> list[str]:
        """What a template should load. A module's `prove_fork(device)` vouches for forking."""
        return loader_imports

    def models_at(self, server: str) -> list[str]:
        """For the back end of --server: the models that it lists."""
        return []

    def identify(self, server: str) -> str:
        """For the same: equal for all the spellings of one server's address."""
        return server

    def diagnose(self, system: System, python: str | None, server: str | None) -> Iterator[Diagnosis]:
        """For --doctor, which has found its `packages`. It must download nothing. `server` is its `server_option`."""
        for device in call_in_child(python, self.device_probe) if self.device_probe else self.devices:
            if self.device_trial:
                yield self.tried(device, python, self.device_trial, device)
            else:
                yield Diagnosis(
                    runtime=self.title, device=device, state="untried", detail="it has no trial; run a model"
                )

    def tried(self, device: str, python: str | None, function: str, *arguments: str) -> Diagnosis:
        """`function` runs in a child. It raises unless it computed, and may return the device's name."""
        found = Diagnosis(runtime=self.title, device=device, state="computes")
        try:
            found.detail = call_in_child(python, function, *arguments)
        except UsageError as error:
            found.state = "untried" if str(error).startswith(Untried.__name__) else "fails"
            found.detail = re.sub(r"^(Skip|Failure|Untried): ", "", str(error))
        return found


def installed_backends() -> dict[str, Backend]:
    return {name: backend for name, backend in registry().backends.items() if isinstance(backend, Backend)}
