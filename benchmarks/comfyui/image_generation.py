"""Times a workflow on a ComfyUI server, by the server's own timestamps."""

import contextlib
import io
import itertools
import secrets
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from veribench.benchmarks.base.built_in import model_info
from veribench.benchmarks.base.image_harness import ImageHarness
from veribench.benchmarks.comfyui import checkout, workflows
from veribench.benchmarks.comfyui.api import IDLE_GPU_MEMORY_GB, Job, device_of, gpu_memory_gb, locate_server, run_job
from veribench.benchmarks.comfyui.workflows import Workflow, read_workflow
from veribench.benchmarks.serving.client import Client, client_at, remote_warning
from veribench.benchmarks.serving.server_process import ServerProcess, free_port
from veribench.core.common.errors import Failure, Skip
from veribench.core.common.formatting import format_size
from veribench.core.common.notices import WarningKind
from veribench.core.harness import Validator, build_base_parser, run_main
from veribench.core.schema import Ran
from veribench.core.worker.loop import Sample

import numpy as np
from PIL import Image


class ComfyUiWorkflow(ImageHarness):
    """Measures the time per image, and checks that the server really repeats its work and keeps its weights loaded."""

    framework = "comfyui"
    served = True
    default_model = "comfyui_flux_schnell"
    _server: ServerProcess | None = None

    def prepare(self) -> dict[str, Any]:
        model, location = model_info(self.spec), locate_server(self.spec)
        prepared = {"flags": checkout.known_flags(location) if isinstance(location, Path) else []}
        if model.path:
            return prepared | {"workflow": read_workflow(Path(model.path)), "own": True}
        return prepared | {
            "workflow": workflows.flux_workflow(model.params | self.spec.params, self.prompts()[0], self.batch_size)
        }

    def load_model(self) -> Client:
        # The deadline is before the scheduler's timeout, so that there is time to cancel the job.
        self._deadline = time.monotonic() + self.spec.timeout_s - min(10, self.spec.timeout_s / 2)
        self._nonces = itertools.count(secrets.randbelow(10**9))  # They differ from those of any earlier round.
        self._jobs = 0
        location = locate_server(self.spec)
        self._client = (
            self._start(location) if isinstance(location, Path) else client_at("ComfyUI", location, self.spec.timeout_s)
        )
        self.uses_external_server = self._server is None
        self.warnings += remote_warning(self._client.url)
        self._gpu_gb_before = gpu_memory_gb(self._client.json("/system_stats"))[1]
        return self._client

    def _start(self, folder: Path) -> Client:
        port, self._scratch = free_port(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        known, is_own = self.prepared.get("flags", []), bool(self.prepared.get("own"))
        self._server = checkout.start(folder, port, self.spec, known, self._scratch.name, custom_nodes=is_own)
        client = Client("ComfyUI", f"http://127.0.0.1:{port}", self.spec.timeout_s)
        self._server.wait_until_ready(client, "/system_stats", self.spec.timeout_s)
        return client

    def prepare_inputs(self) -> Workflow:
        @cache
        def describe(kind: str) -> dict[str, Any]:
            if not (description := self._client.json(f"/object_info/{quote(kind, safe='')}").get(kind)):
                raise Skip(f"this ComfyUI has no node {kind}: update it, or install the custom node")
            return dict(description)

        self._required_nodes = workflows.nodes_that_must_run(self.prepared["workflow"], describe)
        self._must_stay_loaded, self._loaders = workflows.loader_nodes(self.prepared["workflow"], describe)
        self._joined: set[tuple[str, str]] = set()
        with contextlib.suppress(Skip):  # An older server cannot join texts.
            self._joined = workflows.linked_texts(self.prepared["workflow"], describe)
        return dict(self.prepared["workflow"])

    def sample(self, model: Client, inputs: Workflow) -> Sample:
        job = run_job(
            model, workflows.with_new_seeds_and_texts(inputs, next(self._nonces), self._joined), self._deadline
        )
        self._jobs += 1
        if skipped := sorted({inputs[node]["class_type"] for node in job.cached & self._required_nodes}):
            raise Failure(f"ComfyUI took {', '.join(skipped)} from its cache, so the time would not cover that work")
        if not job.images:
            raise Failure("the workflow made no image: end it with SaveImage or PreviewImage")
        if self._jobs == 1:
            self._were_loaded = bool(self._loaders & job.cached)
            # This is read at once, before the other side of a live pair or another user loads a model.
            self._gpu_gb_added = gpu_memory_gb(model.json("/system_stats"))[1] - self._gpu_gb_before
        elif self._must_stay_loaded - job.cached:
            raise Failure(
                "ComfyUI loaded the weights again, so the time would cover that. "
                "Start it with --cache-classic, and keep other jobs off it"
            )
        if self._jobs > 1:
            self._must_stay_loaded |= self._loaders & job.cached
        self.batch_size = len(job.images)  # A user's workflow decides the batch size.
        return job.milliseconds, job, None

    def validate_result(self, model: Client, inputs: Workflow, output: Job, v: Validator) -> None:
        try:
            files = [io.BytesIO(model.request("/view", params=image).content) for image in output.images]
            images = [np.asarray(Image.open(file).convert("RGB")) for file in files]
        except OSError as error:
            raise Failure("what ComfyUI returned is not an image") from error
        self.check_images(np.stack(images) / 255, v)

    def observe(self, model: Client, inputs: Workflow) -> Ran:
        stats = model.json("/system_stats")
        # A server that we started sees only the chosen GPU, and calls it 0.
        is_as_chosen = self._server and self.spec.device_kind == stats["devices"][0]["type"]
        device = self.spec.device if is_as_chosen else device_of(stats)
        version = stats["system"].get("comfyui_version")
        return Ran(device=device, device_shares={device: 1}, server=f"ComfyUI {version}", evidence="configured")

    def external_server_gpu_gb(self) -> float | None:
        return max(gpu_memory_gb(self._client.json("/system_stats")))

    def memory(self, host_growth_gb: float) -> dict[str, float]:
        """Return the server's memory.

        Newer releases keep weights outside torch's allocator, where only the whole GPU's figure shows them.
        """
        figures = {"server_memory_gb": self._server.peak_memory_gb()} if self._server else {}
        torch_gb, in_use_gb = gpu_memory_gb(self._client.json("/system_stats"))
        if self._server or (self._gpu_gb_before <= IDLE_GPU_MEMORY_GB and not self._were_loaded):
            server_gb = max(torch_gb, self._gpu_gb_added)
        elif in_use_gb - torch_gb <= IDLE_GPU_MEMORY_GB:
            server_gb = torch_gb
        else:
            server_gb = 0
            detail = f"{format_size(in_use_gb)} of the GPU is in use, and ComfyUI does not report its share"
            detail += ". Give --comfyui a checkout"
            self.warnings.append(WarningKind.NO_MEMORY_FIGURE.message(detail))
        return figures | ({"server_device_memory_gb": server_gb} if server_gb else {})

    def workload(self, inputs: Workflow) -> Any:
        return inputs

    def close(self) -> None:
        if self._server:
            self._server.stop()
            self._scratch.cleanup()


if __name__ == "__main__":
    run_main(ComfyUiWorkflow, build_base_parser(__doc__))
