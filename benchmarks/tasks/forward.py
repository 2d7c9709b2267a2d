"""A plain forward pass of a user's own model. With no known answer, a derived variant must match the original."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from veribench.benchmarks.tasks.task import (
    CALIBRATION_ROWS,
    Arrays,
    Rerun,
    Task,
    describe_files,
    describe_folder,
    model_folder,
)
from veribench.core.cache import content_digest
from veribench.core.errors import Skip
from veribench.core.files import digest
from veribench.core.harness import Validator
from veribench.core.measure.arrays import arrays
from veribench.core.schema import Input
from veribench.utils.config import ModelInfo, registry
from veribench.utils.imports import users_files
from veribench.utils.input_data import make_array
from veribench.utils.inputs import concrete_inputs
from veribench.utils.model_files import onnx_files

import numpy as np


class Forward(Task):
    by_rows = False

    def fetch(self, model: ModelInfo) -> dict[str, Any]:
        spec, loader = self.spec, registry().loaders[model.loader]
        inputs, sizes = concrete_inputs(model.inputs, spec.inputs, self.batch_size, loader.has_graph)
        state: dict[str, Any] = {"loader": model.loader, "inputs": [each.to_dict() for each in inputs], "sizes": sizes}
        state["own_precision"] = model.precision or "fp32"
        state["derived"] = (
            spec.variant != "eager"
            or spec.precision != state["own_precision"]
            or spec.framework != loader.frameworks[0]
        )
        data = content_digest(Path(each.file) for each in inputs if each.file)
        state["inputs_digest"] = digest(state["inputs"], data, state["derived"])
        if model.loader == "transformers":
            return state | describe_folder(model_folder(model, spec), spec)
        if model.path:
            state |= describe_files(onnx_files(Path(model.path)) if model.loader == "onnx" else [Path(model.path)])
        if model.loader == "aoti":
            from veribench.benchmarks.tasks import own_models

            import torch

            own_models.check_package(spec, state, [torch.tensor(make_array(each, n)) for n, each in enumerate(inputs)])
        if model.loader in ("callable", "pickle"):  # what it computes lies in code too
            from veribench.benchmarks.tasks import own_models

            module = own_models.build(spec, state)
            if not model.precision and {p.element_size() for p in module.parameters() if p.is_floating_point()} == {2}:
                raise Skip("the callable returns a half-precision model: return it in fp32, and give --precision")
            state.setdefault("weights_digest", own_models.weights_digest(module))
            state["settings_digest"] = digest(
                spec.source, spec.kwargs, content_digest({*users_files(), *own_models.source_files(module)})
            )
        return state

    def build(self) -> Any:
        from veribench.benchmarks.tasks import own_models

        return own_models.build(self.spec, self.state)

    def on_device(self, device: Any, dtype: Any) -> Any:
        from veribench.benchmarks.tasks import own_models

        bound = self.state["loader"] in ("aoti", "exported", "torchscript")  # their graphs name devices
        module = own_models.build(self.spec, self.state, device).eval() if bound else self.module()
        return module.to(device, dtype if self.converts else None)

    def make_inputs(self, module: Any, rows: int) -> tuple[Arrays, dict[str, Any]]:
        return self._draw(0), {}

    def calibration(self) -> Iterator[Arrays]:
        return map(self._draw, range(max(2, CALIBRATION_ROWS // self.batch_size)))

    def validate(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        if self.state["derived"]:
            super().validate(outputs, v, rerun)
        else:
            v.expect_finite("finite", outputs)

    def check(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        """There is no known answer."""

    def warnings(self) -> list[str]:
        on_noise = (
            self.spec.precision == "int8" and self.converts and not any("file" in each for each in self.state["inputs"])
        )
        return [
            "calibrated on noise: give real data under `inputs` in a config before shipping this int8 model"
        ] * on_noise

    def _draw(self, number: int) -> Arrays:
        inputs = map(Input.model_validate, self.state["inputs"])
        return {str(each.name): make_array(each, position, number) for position, each in enumerate(inputs)}

    def _save_reference(self, folder: Path) -> None:
        inputs = self._draw(0)
        np.savez(folder / "inputs.npz", *inputs.values())
        facts: dict[str, Any] = {"input_names": list(inputs)}
        if self.state["derived"]:
            np.savez(folder / "outputs.npz", *self._original(inputs, facts))
        (folder / "facts.json").write_text(json.dumps(facts))

    def _original(self, inputs: Arrays, facts: dict[str, Any]) -> list[np.ndarray]:
        if self.state["loader"] == "onnx":
            import onnxruntime

            return arrays(
                onnxruntime.InferenceSession(self.spec.source, providers=["CPUExecutionProvider"]).run(None, inputs)
            )
        import torch

        module = self.shared_module()
        facts["parameters"] = sum(parameter.numel() for parameter in module.parameters())
        dtype = next((p.dtype for p in module.parameters()), torch.float32)
        with torch.no_grad():
            return arrays(
                module(*(t.to(dtype) if t.is_floating_point() else t for t in map(torch.tensor, inputs.values())))
            )
