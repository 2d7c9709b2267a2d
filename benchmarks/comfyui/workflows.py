"""Reads and builds ComfyUI workflows, and varies them so that the server cannot answer from its cache."""

import copy
import json
import re
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from veribench.core.common.errors import UsageError
from veribench.core.common.files import read_text

MAX_BYTES = 100_000_000

Workflow = dict[str, dict[str, Any]]


def read_workflow(path: Path) -> Workflow:
    """Return the workflow in a file that was exported in API format. Raise UsageError for any other file."""
    try:
        document = json.loads(read_text(path, MAX_BYTES))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from error
    if isinstance(document, dict) and isinstance(document.get("nodes"), list):
        raise UsageError(
            f"{path} is in the editor's format. Open it in ComfyUI, choose Export (API) in the File or "
            "Workflow menu, and name that file."
        )
    if isinstance(document, dict) and isinstance(document.get("prompt"), dict):  # The file is the body of a request.
        document = document["prompt"]
    nodes = list(document.values()) if isinstance(document, dict) else []
    if not nodes or not all(
        isinstance(n, dict) and "class_type" in n and isinstance(n.get("inputs"), dict) for n in nodes
    ):
        raise UsageError(f"{path} is not a ComfyUI workflow in API format, where each node has class_type and inputs.")
    return {name: {"class_type": node["class_type"], "inputs": node["inputs"]} for name, node in document.items()}


SEED_INPUTS = ("seed", "noise_seed")
TEXT_INPUTS = (
    *("text", "prompt", "user_prompt", "negative_prompt", "text_g", "text_l"),
    *("clip_l", "clip_g", "t5xxl", "llama", "bert", "mt5xl", "qwen25_7b"),
)
# The inputs from which a node makes a seed or a text. Its other inputs, such as a delimiter, are settings.
SOURCE_INPUTS = {
    int: re.compile(r"value|(noise_)?seed|on_(true|false)"),
    str: re.compile(r"value|source|on_(true|false)|(string|text|prompt)(_?\w)?"),
}
CONCATENATE_NODE = "StringConcatenate"
ANY_TYPE = (["*"], ["COMFY_MATCHTYPE_V3"])
PLAIN_VALUES = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")
COSTLY_OUTPUTS = ("IMAGE", "LATENT", "CONDITIONING")

# Returns the server's description of a type of node, from /object_info.
DescribeNode = Callable[[str], dict[str, Any]]


def _node(kind: str, **inputs: Any) -> dict[str, Any]:
    return {"class_type": kind, "inputs": inputs}


def flux_workflow(params: dict[str, Any], text: str, batch_size: int) -> Workflow:
    """Return a FLUX text-to-image workflow. It loads the split files, since the single-file checkpoints are fp8."""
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
        "output": _node("PreviewImage", images=["decode", 0]),  # A preview leaves the user's output folder alone.
    }


def _links(node: dict[str, Any], workflow: Workflow) -> dict[str, tuple[str, int]]:
    """Return each input that comes from another node, with that node and the number of its output."""
    pairs = {name: value for name, value in node["inputs"].items() if isinstance(value, list) and len(value) == 2}
    return {name: (str(source), slot) for name, (source, slot) in pairs.items() if str(source) in workflow}


def _literal_sources(workflow: Workflow, name: str, key: str, kind: type) -> set[tuple[str, str]]:
    """Return the node and input of each literal of this type that feeds an input. A switch may choose any of them."""
    sources, seen, pending = set(), set(), [(name, key)]
    while pending:
        name, key = place = pending.pop()
        if place in seen:
            continue
        seen.add(place)
        if link := _links(workflow[name], workflow).get(key):
            inputs = workflow[link[0]]["inputs"]
            pending += [(link[0], source_key) for source_key in inputs if SOURCE_INPUTS[kind].fullmatch(source_key)]
        elif type(workflow[name]["inputs"][key]) is kind:
            sources.add(place)
    return sources


def linked_texts(workflow: Workflow, describe: DescribeNode) -> set[tuple[str, str]]:
    """Return the node and input of each prompt that another node produces."""
    describe(CONCATENATE_NODE)
    return {
        (name, key)
        for name, node in workflow.items()
        for key, (source, slot) in _links(node, workflow).items()
        if key in TEXT_INPUTS and describe(workflow[source]["class_type"])["output"][slot : slot + 1] == ["STRING"]
    }


def with_new_seeds_and_texts(workflow: Workflow, nonce: int, joined: Container[tuple[str, str]] = ()) -> Workflow:
    """Return the workflow with new seeds and texts, since a new seed alone would leave the text encoder cached.

    A text in `joined` gets its suffix from an added node, since a change further up may be lost or break a format.
    """
    changed = copy.deepcopy(workflow)
    for name, node in workflow.items():
        for key, value in node["inputs"].items():
            if (name, key) in joined:
                changed[added := f"{name} {key}"] = _node(
                    CONCATENATE_NODE, string_a=value, string_b=str(nonce), delimiter=" "
                )
                changed[name]["inputs"][key] = [added, 0]
                continue
            for source, source_key in _literal_sources(workflow, name, key, int) if key in SEED_INPUTS else ():
                changed[source]["inputs"][source_key] = nonce
            for source, source_key in _literal_sources(workflow, name, key, str) if key in TEXT_INPUTS else ():
                changed[source]["inputs"][source_key] = f"{workflow[source]['inputs'][source_key]} {nonce}"
    return changed


def _nodes_that_run(workflow: Workflow, kinds: dict[str, dict[str, Any]], only_certain: bool = False) -> set[str]:
    """Return the nodes that an output depends on.

    `only_certain` leaves out those behind a lazy input, as of a switch.
    """
    needed: set[str] = set()
    pending = [name for name, node in workflow.items() if kinds[node["class_type"]].get("output_node")]
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            kind = kinds[workflow[name]["class_type"]]
            links = _links(workflow[name], workflow).items()
            pending += [source for key, (source, _) in links if not (only_certain and _is_lazy(kind, key))]
    return needed


def _is_lazy(kind: dict[str, Any], key: str) -> bool:
    declared = [group[key] for group in (kind.get("input") or {}).values() if key in group]
    return any(isinstance(part, dict) and part.get("lazy") for parts in declared for part in parts)


def _node_descriptions(workflow: Workflow, describe: DescribeNode) -> dict[str, dict[str, Any]]:
    return {kind: describe(kind) for kind in {node["class_type"] for node in workflow.values()}}


def nodes_that_must_run(workflow: Workflow, describe: DescribeNode) -> set[str]:
    """Return the nodes that must run for every sample: those that compute images, latents or conditioning.

    A node that gets only numbers and texts, such as an empty latent, does no real work.
    """
    kinds = _node_descriptions(workflow, describe)

    def is_plain(source: str, slot: int) -> bool:
        outputs = kinds[workflow[source]["class_type"]]["output"]
        if any(output in PLAIN_VALUES or isinstance(output, list) for output in outputs[slot : slot + 1]):
            return True
        # A switch or a formula gives whatever type it gets.
        return outputs[slot : slot + 1] in ANY_TYPE and not takes_more_than_values(source)

    def takes_more_than_values(name: str) -> bool:
        return not all(is_plain(*link) for link in _links(workflow[name], workflow).values())

    def is_costly(kind: dict[str, Any]) -> bool:
        return bool(kind.get("output_node")) or any(output in COSTLY_OUTPUTS for output in kind["output"])

    needed = _nodes_that_run(workflow, kinds)
    return {name for name in needed if is_costly(kinds[workflow[name]["class_type"]]) and takes_more_than_values(name)}


def loader_nodes(workflow: Workflow, describe: DescribeNode) -> tuple[set[str], set[str]]:
    """Return the loader nodes that are certain to run, and those that may run."""
    kinds, named = (
        _node_descriptions(workflow, describe),
        {n for n, node in workflow.items() if "Loader" in node["class_type"]},
    )
    return named & _nodes_that_run(workflow, kinds, only_certain=True), named & _nodes_that_run(workflow, kinds)
