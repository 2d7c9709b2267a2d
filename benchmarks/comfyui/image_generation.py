"""A workflow on a ComfyUI server, timed by the server's own timestamps."""

import io
import itertools
import secrets
import sys
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

from veribench.benchmarks.built_in import model_info
from veribench.benchmarks.comfyui import graphs
from veribench.benchmarks.comfyui.api import Job, locate, run_job
from veribench.benchmarks.comfyui.workflow_file import Workflow, read_workflow
from veribench.benchmarks.images import ImageHarness
from veribench.benchmarks.serving.client import Client, remote_warning
from veribench.benchmarks.serving.own_server import OwnServer, free_port
from veribench.core.errors import Failure, Skip
from veribench.core.harness import Validator, build_base_parser, run_main
from veribench.core.measure.loop import Sample
from veribench.core.schema import Ran

import numpy as np
from PIL import Image

INTERPRETERS = [f"{venv}/{python}" for venv in (".venv", "venv") for python in ("bin/python", "Scripts/python.exe")]


class ComfyUiWorkflow(ImageHarness):
    framework = "comfyui"
    served = True
    default_model = "comfyui_flux_schnell"
    _server: OwnServer | None = None

    def prepare(self) -> dict[str, Any]:
        model = model_info(self.spec)
        if model.path:
            return {"workflow": read_workflow(Path(model.path)), "own": True}
        return {"workflow": graphs.flux(model.params | self.spec.params, self.prompts()[0], self.batch_size)}

    def load_model(self) -> Client:
        # Short of the parent's limit, so that there is time to take our job off the server.
        self._deadline = time.monotonic() + self.spec.timeout_s - min(10, self.spec.timeout_s / 2)
        self._nonces = itertools.count(secrets.randbelow(10**9))  # unlike those of any earlier round
        self._jobs = 0
        place = locate(self.spec)
        self._client = self._start(place) if isinstance(place, Path) else Client("ComfyUI", place, self.spec.timeout_s)
        self.uses_foreign_server = self._server is None
        self.warnings += remote_warning(self._client.url)
        return self._client

    def _start(self, checkout: Path) -> Client:
        python = next((checkout / name for name in INTERPRETERS if (checkout / name).is_file()), sys.executable)
        port, own = free_port(), self.prepared.get("own")
        flags = ["--listen", "127.0.0.1", "--port", str(port), "--cache-classic", "--disable-api-nodes"]
        if not own:
            flags.append("--disable-all-custom-nodes")
        if self.spec.device == "cpu":
            flags.append("--cpu")
        elif self.spec.device_kind == "cuda":
            flags += ["--cuda-device", str(self.spec.device_index)]
        self._server = OwnServer([str(python), "main.py", *flags], cwd=checkout)
        client = Client("ComfyUI", f"http://127.0.0.1:{port}", self.spec.timeout_s)
        self._server.wait_until_ready(client, "/system_stats", self.spec.timeout_s)
        return client

    def prepare_inputs(self) -> Workflow:
        def describe(kind: str) -> dict[str, Any]:
            if not (found := self._client.json(f"/object_info/{quote(kind, safe='')}").get(kind)):
                raise Skip(f"this ComfyUI has no node {kind}: update it, or install the custom node")
            return dict(found)

        self._real_work = graphs.real_work(self.prepared["workflow"], describe)
        return dict(self.prepared["workflow"])

    def sample(self, model: Client, inputs: Workflow) -> Sample:
        job = run_job(model, graphs.varied(inputs, next(self._nonces)), self._deadline)
        self._jobs += 1
        if skipped := sorted({inputs[node]["class_type"] for node in job.cached & self._real_work}):
            raise Failure(f"ComfyUI took {', '.join(skipped)} from its cache, so the time would not cover that work")
        if not job.images:
            raise Failure("the workflow made no image: end it with SaveImage or PreviewImage")
        loaders = {name for name, node in inputs.items() if "Loader" in node["class_type"]}
        if self._jobs > 1 and loaders - job.cached:
            raise Failure(
                "ComfyUI loaded the weights again, so the time would cover that. "
                "Start it with --cache-classic, and keep other jobs off it"
            )
        self.batch_size = len(job.images)  # a user's workflow decides it
        return job.milliseconds, job, None

    def validate_result(self, model: Client, inputs: Workflow, output: Job, v: Validator) -> None:
        try:
            files = [io.BytesIO(model.request("/view", params=image).content) for image in output.images]
            pictures = [np.asarray(Image.open(file).convert("RGB")) for file in files]
        except OSError as error:
            raise Failure("what ComfyUI returned is not an image") from error
        self.check_images(np.stack(pictures) / 255, v)

    def observe(self, model: Client, inputs: Workflow) -> Ran:
        stats = model.json("/system_stats")
        kind, index = (stats["devices"][0][key] for key in ("type", "index"))
        # --cuda-device hides the other cards, so a server of ours calls the chosen one 0.
        chosen = self._server and self.spec.device_kind == kind
        device = self.spec.device if chosen else kind if index is None else f"{kind}:{index}"
        version = stats["system"].get("comfyui_version")
        return Ran(device=device, device_shares={device: 1}, server=f"ComfyUI {version}", evidence="configured")

    def memory(self, host_growth_gb: float) -> dict[str, float]:
        found = {"server_memory_gb": self._server.peak_memory_gb()} if self._server else {}
        device = self._client.json("/system_stats")["devices"][0]
        if device["type"] == "cuda" and device.get("torch_vram_total"):
            found["server_device_memory_gb"] = device["torch_vram_total"] / 1e9
        return found

    def workload(self, inputs: Workflow) -> Any:
        return inputs

    def close(self) -> None:
        if self._server:
            self._server.stop()


if __name__ == "__main__":
    run_main(ComfyUiWorkflow, build_base_parser(__doc__))
