"""Finds a ComfyUI server, reads its device's state, and runs one job on it."""

import contextlib
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from veribench.benchmarks.comfyui.workflows import Workflow
from veribench.benchmarks.serving.client import Client
from veribench.benchmarks.serving.gpu_numbering import device_name_for
from veribench.core.common.errors import Failure, Skip
from veribench.core.common.files import user_path
from veribench.core.common.notices import Fault
from veribench.core.schema import Spec

DEFAULT_URL = "http://127.0.0.1:8188"
POLL_S = 0.1
IDLE_GPU_MEMORY_GB = 1.5  # The GPU memory that CUDA's context and a desktop may use with no model loaded.


def device_of(stats: dict[str, Any]) -> str:
    """Return the server's device from its /system_stats. A server that was given --cuda-device calls that GPU 0."""
    kind, index = (stats["devices"][0][key] for key in ("type", "index"))
    command = " ".join(stats["system"].get("argv") or [])
    chosen = re.search(r"--cuda-device[= ](\w+)", command) or re.search(r"--default-device[= ](\w+)", command)
    if kind == "cuda" and chosen:
        return device_name_for(chosen[1])
    return kind if index is None else f"{kind}:{index}"


def gpu_memory_gb(stats: dict[str, Any]) -> tuple[float, float]:
    """Return the memory that torch's allocator holds, and that in use on the whole GPU, from /system_stats.

    ComfyUI's `vram_free` includes what torch holds in reserve.
    """
    device = stats["devices"][0]
    if device["type"] != "cuda":
        return 0, 0
    in_use = device.get("vram_total", 0) - device.get("vram_free", 0) + device.get("torch_vram_free", 0)
    return device.get("torch_vram_total", 0) / 1e9, in_use / 1e9


def locate_server(spec: Spec) -> str | Path:
    """Return the URL of a running server, or the folder of a checkout from which to start one."""
    setting = spec.server or os.environ.get("VERIBENCH_COMFYUI") or DEFAULT_URL
    folder = user_path(setting).absolute()
    if "://" in setting or (not folder.is_dir() and ("@" in setting or setting.rpartition(":")[2].isdecimal())):
        return setting if "://" in setting else f"http://{setting}"
    if not (folder / "main.py").is_file():
        raise Skip(f"{setting} is neither a URL nor a ComfyUI checkout: it has no main.py")
    return folder


@dataclass(frozen=True)
class Job:
    """A finished run of a workflow."""

    milliseconds: float  # By the server's own timestamps, so it leaves out queueing and polling.
    cached: set[str]  # The nodes whose outputs came from the server's cache.
    images: list[dict[str, str]]


def run_job(client: Client, workflow: Workflow, deadline: float) -> Job:
    """Queue a workflow, wait for it and return the job. It is cancelled if it is not done by `deadline`."""
    reply = client.json("/prompt", {"prompt": workflow}, accept=(200, 400))
    job = reply.get("prompt_id")
    try:
        _check_accepted(reply)
        while not (entry := client.json(f"/history/{job}").get(str(job))):
            if time.monotonic() > deadline:
                raise Failure(
                    Fault.TIMEOUT.message("ComfyUI did not finish the job. Raise --timeout if it needs longer")
                )
            time.sleep(POLL_S)
    except BaseException:
        if job:
            _cancel(client, job)
        raise
    events = dict(entry["status"]["messages"])
    if error := events.get("execution_error"):
        cause = ": ".join(str(error.get(key)) for key in ("node_type", "exception_type", "exception_message"))
        raise Failure(f"ComfyUI failed in {cause}")
    if "execution_success" not in events:
        raise Failure(f"ComfyUI did not complete the job (it reported {', '.join(events)})")
    batches = [output["images"] for output in entry["outputs"].values() if output.get("images")]
    return Job(
        milliseconds=events["execution_success"]["timestamp"] - events["execution_start"]["timestamp"],
        cached=set(events["execution_cached"]["nodes"]),
        # A preview beside a saved image is the same image.
        images=max(batches, key=lambda images: (images[0].get("type") == "output", len(images)), default=[]),
    )


def _check_accepted(reply: dict[str, Any]) -> None:
    """Raise unless the server accepted the whole workflow.

    With errors, it may answer 200 and run only the valid outputs.
    """
    errors = [error for node in (reply.get("node_errors") or {}).values() for error in node["errors"]]
    absent = [str(e.get("extra_info", {}).get("received_value")) for e in errors if e["type"] == "value_not_in_list"]
    if files := [name for name in absent if Path(name).suffix]:
        raise Skip(f"ComfyUI does not have {', '.join(files)}: put the model files in its models folder")
    if errors or not reply.get("prompt_id"):
        causes = errors or [reply.get("error") if isinstance(reply.get("error"), dict) else {"message": reply}]
        raise Failure(f"ComfyUI refused the workflow: {'; '.join(_describe(cause) for cause in causes)}")


def _describe(error: Any) -> str:
    return f"{error.get('message')} {str(error.get('details', ''))[:150]}".strip()


def _cancel(client: Client, job: str) -> None:
    with contextlib.suppress(Failure):
        client.request("/queue", {"delete": [job]})
        # Older servers ignore the id, and would interrupt whoever's job is running.
        if any(item[1] == job for item in client.json("/queue").get("queue_running", [])):
            client.request("/interrupt", {"prompt_id": job})
