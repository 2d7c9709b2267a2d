"""ComfyUI workflows: the built-in one, and changing any so that the server must do its work again."""

import copy
from collections.abc import Callable
from typing import Any

from veribench.benchmarks.comfyui.workflow_file import Workflow

SEEDS = ("seed", "noise_seed")
TEXTS = ("text", "prompt", "clip_l", "clip_g", "t5xxl", "text_g", "text_l")
COSTLY_OUTPUTS = ("IMAGE", "LATENT", "CONDITIONING")


def _node(kind: str, **inputs: Any) -> dict[str, Any]:
    return {"class_type": kind, "inputs": inputs}


def flux(params: dict[str, Any], text: str, batch_size: int) -> Workflow:
    """From the split files, since the single-file checkpoints are fp8."""
    sampling = {"seed": 0, "steps": params["steps"], "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
    conditions = {"positive": ["guided", 0], "negative": ["nothing", 0], "latent_image": ["canvas", 0]}
    return {
        "unet": _node("UNETLoader", unet_name=params["unet"], weight_dtype="default"),
        "clip": _node(
            "DualCLIPLoader", clip_name1="t5xxl_fp16.safetensors", clip_name2="clip_l.safetensors", type="flux"
        ),
        "vae": _node("VAELoader", vae_name="ae.safetensors"),
        "text": _node("CLIPTextEncode", text=text, clip=["clip", 0]),
        "guided": _node("FluxGuidance", guidance=params["guidance"], conditioning=["text", 0]),
        "nothing": _node("ConditioningZeroOut", conditioning=["text", 0]),
        "canvas": _node("EmptySD3LatentImage", width=params["size"], height=params["size"], batch_size=batch_size),
        "sampler": _node("KSampler", model=["unet", 0], denoise=1.0, **sampling, **conditions),
        "decode": _node("VAEDecode", samples=["sampler", 0], vae=["vae", 0]),
        "output": _node("PreviewImage", images=["decode", 0]),  # leaves the user's output folder alone
    }


def varied(workflow: Workflow, nonce: int) -> Workflow:
    """New seeds and texts. A new seed alone would leave the text encoder cached."""
    changed = copy.deepcopy(workflow)
    for node in changed.values():
        for name, value in node["inputs"].items():
            inputs, key = node["inputs"], name
            if isinstance(value, list) and value and "value" in changed.get(str(value[0]), node)["inputs"]:
                inputs, key = changed.get(str(value[0]), node)["inputs"], "value"  # it comes from a primitive node
            if name in SEEDS and isinstance(inputs[key], int):
                inputs[key] = nonce
            elif name in TEXTS and isinstance(inputs[key], str):
                inputs[key] = f"{inputs[key]} {nonce}"
    return changed


def real_work(workflow: Workflow, describe: Callable[[str], dict[str, Any]]) -> set[str]:
    """The nodes that must run in every sample: those that turn something into pictures, latents or conditioning."""
    kinds = {kind: describe(kind) for kind in {node["class_type"] for node in workflow.values()}}
    return {
        name
        for name, node in workflow.items()
        if any(isinstance(value, list) for value in node["inputs"].values())
        and (
            kinds[node["class_type"]].get("output_node")
            or any(o in COSTLY_OUTPUTS for o in kinds[node["class_type"]]["output"])
        )
    }
