"""Loads the user's torch model, with a class for each form that it can be given in."""

import os
import re
import tempfile
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.model_sources import source_files, weights_digest
from veribench.benchmarks.base.state import Arrays, Reference, State
from veribench.benchmarks.models.original import OriginalModel
from veribench.benchmarks.models.pickles import load_pickle
from veribench.benchmarks.models.positional import ExportedCall, PositionalCall
from veribench.benchmarks.task import Task
from veribench.core.common.cache import content_digest
from veribench.core.common.errors import Failure, Skip
from veribench.core.common.files import digest
from veribench.core.schema import Spec
from veribench.core.worker.arrays import arrays
from veribench.utils.config import ModelInfo
from veribench.utils.inputs.arrays import make_array
from veribench.utils.inputs.model_input import ModelInput
from veribench.utils.models.user_code import import_seeded, loaded_user_files

import torch


def input_tensors(module: torch.nn.Module, inputs: Arrays) -> list[torch.Tensor]:
    """Return the inputs as tensors in order, with the floating-point ones in the module's dtype."""
    dtype = next((parameter.dtype for parameter in module.parameters()), torch.float32)
    return [t.to(dtype) if t.is_floating_point() else t for t in map(torch.tensor, inputs.values())]


class TorchModel(OriginalModel):
    """A user's model that runs on PyTorch. A subclass writes `load`, or overrides `module`."""

    def load(self, device: Any) -> Any:
        """Return the user's module, unwrapped."""
        raise NotImplementedError

    def module(self, device: Any = "cpu") -> PositionalCall:
        model = self.load(device)
        if not isinstance(model, torch.nn.Module):
            raise Failure(f"{self.spec.model} gives a {type(model).__name__}, not a torch.nn.Module")
        lists = [position for position, item in enumerate(self.state["inputs"]) if item.get("as_list")]
        return PositionalCall(model, self.input_names).with_lists(lists)

    def reference(self, task: Task, inputs: Arrays) -> Reference:
        module = task.shared_module()
        with torch.no_grad():
            outputs = arrays(module(*input_tensors(module, inputs)))
        return Reference(inputs, outputs, {"parameters": sum(parameter.numel() for parameter in module.parameters())})

    @property
    def input_names(self) -> list[str]:
        """Return the names of the model's inputs, in order."""
        return [item["name"] for item in self.state["inputs"]]


class CodeDefinedModel(TorchModel):
    """A model whose behaviour also depends on Python code, so that the code is part of its digest."""

    def describe(self, model: ModelInfo) -> State:
        state, module = super().describe(model), self.module()
        if not model.precision and {p.element_size() for p in module.parameters() if p.is_floating_point()} == {2}:
            raise Skip("the callable returns a half-precision model: return it in fp32, and give --precision")
        if "weights_digest" not in state:
            state["weights_digest"] = weights_digest(module)
        code = content_digest({*loaded_user_files(), *source_files(module)})
        return state | {"settings_digest": digest(self.spec.source, self.spec.architecture, self.spec.kwargs, code)}


class PickledModel(CodeDefinedModel):
    """A whole module that was saved with `torch.save`."""

    def load(self, device: Any) -> Any:
        return load_pickle(Path(self.spec.source), self.spec.trust_code)


class LiveObject(PickledModel):
    """The API's copy of a module in memory. Its path is temporary, and its bytes differ from process to process."""

    def describe(self, model: ModelInfo) -> State:
        module = self.module()
        code = content_digest({Path(self.spec.source), *source_files(module)})
        return {"weights_digest": weights_digest(module), "settings_digest": code}


class CallableModel(CodeDefinedModel):
    """A module that the user's function or class returns, given as `module:callable`."""

    def load(self, device: Any) -> Any:
        return import_seeded(self.spec.source)(**self.spec.kwargs)


class TorchScriptModel(TorchModel):
    """A TorchScript file."""

    must_load_on_device = True

    def load(self, device: Any) -> Any:
        return torch.jit.load(self.spec.source, map_location=device)


class ExportedProgramModel(TorchModel):
    """A program that was saved with `torch.export.save`."""

    must_load_on_device = True

    def module(self, device: Any = "cpu") -> PositionalCall:
        from torch.export.passes import move_to_device_pass

        return ExportedCall(move_to_device_pass(torch.export.load(self.spec.source), device), self.input_names)


class AotInductorModel(TorchModel):
    """An AOTInductor package. It is compiled for one device, and is neither movable nor a module."""

    must_load_on_device = True

    def describe(self, model: ModelInfo) -> State:
        inputs = map(ModelInput.model_validate, self.state["inputs"])
        _check_package_inputs(
            self.spec, self.state, [torch.tensor(make_array(item, n)) for n, item in enumerate(inputs)]
        )
        return super().describe(model)

    def module(self, device: Any = "cpu") -> PositionalCall:
        index = getattr(device, "index", None) or -1
        return PositionalCall(torch._inductor.aoti_load_package(self.spec.source, device_index=index), self.input_names)


def _check_package_inputs(spec: Spec, state: State, inputs: list[torch.Tensor]) -> None:
    """Run an AOTInductor package once with its input checks on. Raise Skip or Failure if it refuses the inputs.

    Without those checks it accepts any shape in silence, and computes the one that it was compiled for. They cost time,
    so this is done while preparing, in a process that is never timed.
    """
    os.environ["AOTI_RUNTIME_CHECK_INPUTS"] = "1"
    with tempfile.TemporaryFile() as errors:  # the C++ side prints the cause, and raises only a code
        saved = os.dup(2)
        os.dup2(errors.fileno(), 2)
        try:
            AotInductorModel(spec, state).module(torch.device(spec.device))(*(t.to(spec.device) for t in inputs))
        except RuntimeError as error:
            errors.seek(0)
            cause = f"{errors.read().decode(errors='replace')} {error}"
            if fixed := re.search(r"unmatched dim value at 0, expected: (\d+)", cause):
                raise Skip(f"the package is fixed at batch {fixed[1]}") from error
            raise Failure(f"the package refuses these inputs: {cause.strip()[:300]}") from error
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            del os.environ["AOTI_RUNTIME_CHECK_INPUTS"]
