"""ComfyUI workflows: the built-in one, and changing any so that the server must do its work again."""

import copy
import json
import re
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from veribench.core.common.errors import UsageError
from veribench.core.common.files import read_text

# MERGED: Reading a ComfyUI workflow file.


MAX_BYTES = 100_000_000

Workflow = dict[str, dict[str, Any]]


def read_workflow(path: Path) -> Workflow:
    try:
        found = json.loads(read_text(path, MAX_BYTES))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from error
    if isinstance(found, dict) and isinstance(found.get("nodes"), list):
        raise UsageError(
            f"{path} is in the editor's format. Open it in ComfyUI, choose Export (API) in the File or "
            "Workflow menu, and name that file."
        )
    if isinstance(found, dict) and isinstance(found.get("prompt"), dict):  # the body of a request
        found = found["prompt"]
    nodes = list(found.values()) if isinstance(found, dict) else []
    if not nodes or not all(
        isinstance(n, dict) and "class_type" in n and isinstance(n.get("inputs"), dict) for n in nodes
    ):
        raise UsageError(f"{path} is not a ComfyUI workflow in API format, where each node has class_type and inputs.")
    return {name: {"class_type": node["class_type"], "inputs": node["inputs"]} for name, node in found.items()}


SEEDS = ("seed", "noise_seed")
TEXTS = (
    *("text", "prompt", "user_prompt", "negative_prompt", "text_g", "text_l"),
    *("clip_l", "clip_g", "t5xxl", "llama", "bert", "mt5xl", "qwen25_7b"),
)
# The inputs that a node which gives a seed or a text makes it from. Others, such as a delimiter, are its settings.
PASSED_ON = {
    int: re.compile(r"value|(noise_)?seed|on_(true|false)"),
    str: re.compile(r"value|source|on_(true|false)|(string|text|prompt)(_?\w)?"),
}
JOINING = "StringConcatenate"
ANY_TYPE = (["*"], ["COMFY_MATCHTYPE_V3"])
PLAIN_VALUES = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")
COSTLY_OUTPUTS = ("IMAGE", "LATENT", "CONDITIONING")

Describe = Callable[[str], dict[str, Any]]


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


def _links(node: dict[str, Any], workflow: Workflow) -> dict[str, tuple[str, int]]:
    """Each input that comes from another node, with that node and its output."""
    pairs = {name: value for name, value in node["inputs"].items() if isinstance(value, list) and len(value) == 2}
    return {name: (str(source), slot) for name, (source, slot) in pairs.items() if str(source) in workflow}


def _origins(workflow: Workflow, name: str, key: str, kind: type) -> set[tuple[str, str]]:
    """The values of that type which an input is, or is made from. All of them, since a switch may choose any."""
    found, seen, left = set(), set(), [(name, key)]
    while left:
        name, key = place = left.pop()
        if place in seen:
            continue
        seen.add(place)
        if link := _links(workflow[name], workflow).get(key):
            inputs = workflow[link[0]]["inputs"]
            left += [(link[0], each) for each in inputs if PASSED_ON[kind].fullmatch(each)]
        elif type(workflow[name]["inputs"][key]) is kind:
            found.add(place)
    return found


def linked_texts(workflow: Workflow, describe: Describe) -> set[tuple[str, str]]:
    """The prompts that another node makes, each as its node and input."""
    describe(JOINING)
    return {
        (name, key)
        for name, node in workflow.items()
        for key, (source, slot) in _links(node, workflow).items()
        if key in TEXTS and describe(workflow[source]["class_type"])["output"][slot : slot + 1] == ["STRING"]
    }


def varied(workflow: Workflow, nonce: int, joined: Container[tuple[str, str]] = ()) -> Workflow:
    """New seeds and texts. A new seed alone would leave the text encoder cached.

    A text in `joined` gets its ending from an added node, since a change upstream may be lost or break a format.
    """
    changed = copy.deepcopy(workflow)
    for name, node in workflow.items():
        for key, value in node["inputs"].items():
            if (name, key) in joined:
                changed[added := f"{name} {key}"] = _node(JOINING, string_a=value, string_b=str(nonce), delimiter=" ")
                changed[name]["inputs"][key] = [added, 0]
                continue
            for source, each in _origins(workflow, name, key, int) if key in SEEDS else ():
                changed[source]["inputs"][each] = nonce
            for source, each in _origins(workflow, name, key, str) if key in TEXTS else ():
                changed[source]["inputs"][each] = f"{workflow[source]['inputs'][each]} {nonce}"
    return changed


def _needed(workflow: Workflow, kinds: dict[str, dict[str, Any]], surely: bool = False) -> set[str]:
    """The nodes that some output depends on. `surely` leaves out those behind a lazy input, such as a switch has."""
    found: set[str] = set()
    left = [name for name, node in workflow.items() if kinds[node["class_type"]].get("output_node")]
    while left:
        if (name := left.pop()) not in found:
            found.add(name)
            kind = kinds[workflow[name]["class_type"]]
            links = _links(workflow[name], workflow).items()
            left += [source for key, (source, _) in links if not (surely and _is_lazy(kind, key))]
    return found


def _is_lazy(kind: dict[str, Any], key: str) -> bool:
    declared = [group[key] for group in (kind.get("input") or {}).values() if key in group]
    return any(isinstance(part, dict) and part.get("lazy") for parts in declared for part in parts)


def _kinds(workflow: Workflow, describe: Describe) -> dict[str, dict[str, Any]]:
    return {kind: describe(kind) for kind in {node["class_type"] for node in workflow.values()}}


def real_work(workflow: Workflow, describe: Describe) -> set[str]:
    """The nodes that must run in every sample: those that turn something into pictures, latents or conditioning.

    One that gets only numbers and texts, as an empty latent does, turns nothing into anything.
    """
    kinds = _kinds(workflow, describe)

    def is_plain(source: str, slot: int) -> bool:
        outputs = kinds[workflow[source]["class_type"]]["output"]
        if any(each in PLAIN_VALUES or isinstance(each, list) for each in outputs[slot : slot + 1]):
            return True
        # A switch or a formula gives whatever type it gets.
        return outputs[slot : slot + 1] in ANY_TYPE and not takes_more_than_values(source)

    def takes_more_than_values(name: str) -> bool:
        return not all(is_plain(*link) for link in _links(workflow[name], workflow).values())

    def is_costly(kind: dict[str, Any]) -> bool:
        return bool(kind.get("output_node")) or any(output in COSTLY_OUTPUTS for output in kind["output"])

    needed = _needed(workflow, kinds)
    return {name for name in needed if is_costly(kinds[workflow[name]["class_type"]]) and takes_more_than_values(name)}


def loaders(workflow: Workflow, describe: Describe) -> tuple[set[str], set[str]]:
    """Those that are sure to run, and those that may."""
    kinds, named = _kinds(workflow, describe), {n for n, node in workflow.items() if "Loader" in node["class_type"]}
    return named & _needed(workflow, kinds, surely=True), named & _needed(workflow, kinds)
