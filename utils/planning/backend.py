"""The questions that planning asks a backend. Each built-in one answers them in benchmarks/<framework>/backend.py."""

import re
from collections.abc import Iterator, Sequence

from veribench.core.common.errors import Failure, Skip, UsageError
from veribench.core.schema import Download, RuntimeOptions, Spec, System
from veribench.core.schema.replies import Diagnosis, TrialNotPossible
from veribench.utils.config import ModelInfo, registry
from veribench.utils.declaration import BackendDeclaration
from veribench.utils.machine.system import ChildError, call_in_child
from veribench.utils.models.weights import downloads_for

SERVER_BACKEND = "openai"  # the name of the backend that --server uses, and of its loader
# The messages of these errors are written for the user, so they are shown without the error's type.
SELF_EXPLAINING_ERRORS = (Skip.__name__, Failure.__name__, TrialNotPossible.__name__)


class Backend(BackendDeclaration):
    """A backend tells planning what its runtime can do. Most need only the attributes of `BackendDeclaration`.

    It runs in the parent process, so it must not import its runtime.
    """

    def axes_for(self, model: ModelInfo) -> frozenset[str]:
        """Return the axes and options that apply to this model."""
        return self.axes

    def uses_precisions(self, requested: Sequence[str]) -> bool:
        """Return whether --precision applies with these values. If it does not, the model runs once, as it is."""
        return True

    def begin_plan(self) -> None:
        """Forget whatever was looked up for an earlier plan."""

    def downloads(self, spec: Spec, model: ModelInfo) -> list[Download]:
        """Return what the cell must download. Raise Skip if its weights are not available."""
        return downloads_for(spec, model)

    def adapt(self, spec: Spec, model: ModelInfo, system: System, device_named: bool) -> Spec:
        """Return the spec with whatever this backend decides for itself.

        `device_named` is whether the user chose the device. The base method splits `NAME:option=value` into the
        provider and its options.
        """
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
        """Return why the cell cannot run, or None if it can. Raising Skip does the same.

        Planning itself checks whatever the backend's attributes rule out.
        """
        return None

    def imports(self, spec: Spec, loader_imports: list[str]) -> list[str]:
        """Return the modules that the fork template imports for this cell, given those that its model's loader needs.

        A module among them may define `prove_fork(device)`, which shows that forking is safe.
        """
        return loader_imports

    def list_server_models(self, server: str) -> list[str]:
        """Return the models that a server lists. Only the backend of --server is asked."""
        return []

    def canonical_url(self, server: str) -> str:
        """Return one address for all the spellings of a server's URL. Only the backend of --server is asked."""
        return server

    def diagnose(self, system: System, python: str | None, server: str | None) -> Iterator[Diagnosis]:
        """Yield a line of --doctor for each device, without downloading anything.

        The backend's `packages` are known to be installed. `server` is the value of its `server_option`.
        """
        devices = call_in_child(python, self.device_probe) if self.device_probe else self.devices
        for device in devices:
            if self.device_trial:
                yield self.try_device(device, python, self.device_trial, device)
            else:
                yield Diagnosis(
                    runtime=self.title, device=device, state="untried", detail="it has no trial; run a model"
                )

    def try_device(self, device: str, python: str | None, function: str, *arguments: str) -> Diagnosis:
        """Call a `module:function` in a child process, and return whether it could compute on the device.

        The function raises if it could not. It may return the device's name.
        """
        diagnosis = Diagnosis(runtime=self.title, device=device, state="computes")
        try:
            diagnosis.detail = call_in_child(python, function, *arguments)
        except ChildError as error:
            diagnosis.state = "untried" if error.kind == TrialNotPossible.__name__ else "fails"
            diagnosis.detail = error.message if error.kind in SELF_EXPLAINING_ERRORS else str(error)
        except UsageError as error:  # the child gave no answer
            diagnosis.state, diagnosis.detail = "fails", str(error)
        return diagnosis


def installed_backends() -> dict[str, Backend]:
    """Return the built-in backends and those of installed plugins, by name."""
    return {name: backend for name, backend in registry().backends.items() if isinstance(backend, Backend)}
