"""Declares the ComfyUI backend, and tells the planner which cells it can run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from veribench.benchmarks.comfyui.api import locate_server
from veribench.benchmarks.comfyui.workflows import read_workflow
from veribench.benchmarks.serving.backend import ServedBackend
from veribench.benchmarks.serving.client import PLANNING_TIMEOUT_S, Unreachable, client_at
from veribench.core.common.errors import Failure, Skip
from veribench.core.schema import Spec, System
from veribench.core.schema.replies import Diagnosis
from veribench.utils.config import ModelInfo
from veribench.utils.declaration import FileKind


def _describe(path: Path) -> dict[str, Any]:
    read_workflow(path)
    return {"use_case": "image_generation"}


class ComfyUiBackend(ServedBackend):
    """Runs the built-in workflows, and the user's in API format."""

    title = "ComfyUI"
    workloads = {"image_generation": "veribench.benchmarks.comfyui.image_generation"}
    file_kinds = (FileKind("comfyui", (".json",), None, _describe, by_ending=True),)
    axes = frozenset({"device", "batch_size", "comfyui"})
    server_option = "comfyui"

    def axes_for(self, model: ModelInfo) -> frozenset[str]:
        return self.axes - {"batch_size"} if model.path else self.axes

    def adapt(self, spec: Spec, model: ModelInfo, system: System, device_named: bool) -> Spec:
        spec = super().adapt(spec, model, system, device_named)
        return spec.model_copy(update={"batch_size": None}) if model.path else spec

    def skip_reason(self, spec: Spec, model: ModelInfo, system: System) -> str | None:
        if model.path and spec.params:
            return f"--{next(iter(spec.params))} is for the built-in workflows; set it in {model.label} instead"
        if isinstance(url := locate_server(spec), str):
            client = client_at("ComfyUI", url, PLANNING_TIMEOUT_S)
            try:
                client.request("/system_stats")
            except Unreachable:
                return f"no ComfyUI server at {client.url}: start one, or give --comfyui a URL or a checkout"
            except Failure:
                return None  # A server that misbehaves makes the round FAIL.
        return None

    def diagnose(self, system: System, python: str | None, server: str | None) -> Iterator[Diagnosis]:
        """List the server's devices. Nothing is computed, since that needs a model and would join someone's queue."""
        spec, advice = Spec(server=server), "Run a workflow with --model workflow.json"
        if refusal := self.skip_reason(spec, ModelInfo(use_case="image_generation", loader="comfyui"), system):
            raise Skip(refusal)
        if not isinstance(url := locate_server(spec), str):
            yield Diagnosis(runtime=self.title, state="untried", detail="the checkout is there", remedy=advice)
            return
        for device in client_at("ComfyUI", url, PLANNING_TIMEOUT_S).json("/system_stats").get("devices", []):
            yield Diagnosis(
                runtime=self.title,
                device=device.get("type"),
                state="untried",
                detail=f"it lists {device.get('name')}",
                remedy=advice,
            )
