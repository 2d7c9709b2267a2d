"""Reads what a GGUF file holds, and from llama-server's log the devices and the settings that it really used."""

import hashlib
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from veribench.benchmarks.base.gguf_work import GgufSizes
from veribench.benchmarks.base.text_harness import precision_from_tensors
from veribench.core.common.cache import cached_folder, content_digest
from veribench.core.common.errors import Failure
from veribench.core.common.precision import shares

IN_HOST_MEMORY = re.compile(r"CPU.*|.*_Host|BLAS|AMX")
FULL_SHARE_AFTER_ROUNDING = 0.998
FACTS_FILE = "facts.json"
FACTS_VERSION = 3  # raise it when `_read_header` returns other facts


class WeightSizes(NamedTuple):
    """The sizes of a model's weights, by whether they are multiplied or only looked up."""

    multiplied_gb: float
    looked_up_gb: float  # The embeddings, which always stay on the CPU.


def gguf_shards(path: Path) -> list[Path]:
    """Return all the files of a GGUF model that is split into shards, or else the one file."""
    if not (split := re.fullmatch(r"(.*)-\d{5}(-of-\d{5}\.gguf)", path.name)):
        return [path]
    return [p for p in sorted(path.parent.iterdir()) if p.name.startswith(split[1]) and p.name.endswith(split[2])]


def describe_gguf(path: Path) -> dict[str, Any]:
    """Return a GGUF model's digest, sizes, parameter count, tensor types, context length and vocabulary."""
    parts = gguf_shards(path)
    digest = content_digest(parts)
    # Cached, because reading the header means parsing the whole vocabulary.
    folder = cached_folder(
        "gguf", [digest, FACTS_VERSION], lambda to: (to / FACTS_FILE).write_text(json.dumps(_read_header(parts)))
    )
    sizes = {"weights_digest": digest, "disk_gb": sum(part.stat().st_size for part in parts) / 1e9}
    return sizes | dict(json.loads((folder / FACTS_FILE).read_bytes()))


def _read_header(parts: list[Path]) -> dict[str, Any]:
    from gguf import GGUFReader

    try:
        readers = list(map(GGUFReader, parts))
    except (ValueError, IndexError) as error:
        raise Failure(f"{parts[0].name} is truncated, damaged or newer than the gguf package ({error})") from error
    tensors = [tensor for reader in readers for tensor in reader.tensors]
    gb = {tensor.name: int(tensor.n_bytes) / 1e9 for tensor in tensors}
    looked_up = sum(size for name, size in gb.items() if name.endswith("token_embd.weight"))
    also_multiplied = 0 if "output.weight" in gb else gb.get("token_embd.weight", 0)
    fields = readers[0].fields
    lengths = (field for name, field in fields.items() if re.fullmatch(r"[^.]+\.context_length", name))
    tokens = fields.get("tokenizer.ggml.tokens")
    vocabulary = [bytes(tokens.parts[index]) for index in tokens.data] if tokens else []
    shapes = [(tensor.name, tensor.tensor_type.name, tensor.shape.tolist()) for tensor in tensors]
    metadata = {name: field.contents() for name, field in fields.items() if not name.startswith("tokenizer.")}
    sizes = GgufSizes.of(shapes, metadata)
    return {
        "sizes": sizes and vars(sizes),
        "vocabulary_size": len(vocabulary),
        "vocabulary_digest": hashlib.sha256(b"\0".join(vocabulary)).hexdigest(),
        "parameters": sum(int(tensor.n_elements) for tensor in tensors),
        "ran": precision_from_tensors(shapes).to_dict(),
        "context_tokens": next((int(field.parts[-1][0]) for field in lengths), None),
        "weights": WeightSizes(sum(gb.values()) - looked_up + also_multiplied, looked_up),
    }


def without_draft_model(log: str) -> str:
    """Return llama-server's log without the part on loading a draft model, which reads like that on the main one."""
    return log.partition("loading draft model")[0]


def settings_in_log(log: str) -> dict[str, Any]:
    """Return the cache type, flash attention and micro-batch of llama-server, as fields of `Ran`.

    The last mention counts, since the server first logs a dry run. A setting that the log lacks is None.
    """

    def last(pattern: str) -> Any:
        return next(reversed(re.findall(pattern, log)), None)

    cache_types = last(r"K \((\w+)\):.*V \((\w+)\):") or ()
    flash_attention = last(r"(?:flash_attn += |Flash Attention was auto, set to )(\w+)")
    micro_batch = last(r"n_ubatch += (\d+)")
    return {
        "kv_cache": "/".join(dict.fromkeys(cache_types)) or None,
        "flash_attention": {"enabled": "on", "1": "on", "disabled": "off", "0": "off"}.get(flash_attention),
        "micro_batch": micro_batch and int(micro_batch),
    }


def weight_placement(log: str, weights: WeightSizes | None = None) -> tuple[dict[str, float] | None, float]:
    """Return each device's share of the model, and the GB of weights on GPUs, from llama-server's log.

    "offloaded 31/31 layers" is not enough: some builds log it with no GPU at all, and --fit logs it for a mixture of
    experts whose experts stay on the CPU.
    """
    buffers = re.findall(r"(\S+) model buffer size = +([\d.]+) MiB", log)
    gpus: defaultdict[str, float] = defaultdict(float)
    host_gb = 0.0
    for name, mebibytes in buffers:
        if IN_HOST_MEMORY.fullmatch(name):
            host_gb += float(mebibytes) * 2**20 / 1e9
        elif float(mebibytes):  # The server's dry run logs zeros.
            gpus[_device(name)] += float(mebibytes) * 2**20 / 1e9
    if not gpus:
        return {"cpu": 1.0} if host_gb else None, 0
    layers, gpu_gb = re.findall(r"offloaded (\d+)/(\d+) layers", log), sum(gpus.values())
    on_gpu = int(layers[-1][0]) / int(layers[-1][1]) if layers else 1
    if weights:
        on_gpu = min(on_gpu, _share_by_bytes(gpu_gb, host_gb, weights))
    elif on_gpu == 1 and (host_gb > gpu_gb or not layers):  # That is too much for embeddings alone.
        on_gpu = gpu_gb / (gpu_gb + host_gb)
    return shares({device: on_gpu * size / gpu_gb for device, size in gpus.items()} | {"cpu": 1 - on_gpu}), gpu_gb


def _share_by_bytes(gpu_gb: float, host_gb: float, weights: WeightSizes) -> float:
    """Return the share of the multiplied weights that is on GPUs.

    A memory-mapped buffer also spans the gaps between its tensors, so the file's own sizes cap what is left on the CPU.
    """
    left = max(0, host_gb - weights.looked_up_gb)
    if gpu_gb < weights.multiplied_gb:
        left = min(left, weights.multiplied_gb - gpu_gb)
    share = gpu_gb / (gpu_gb + left)
    return 1 if share > FULL_SHARE_AFTER_ROUNDING else share


def _device(buffer: str) -> str:
    """Return our name for the device that holds a buffer such as `CUDA0`."""
    if numbered := re.match(r"(?:CUDA|ROCm)(\d+)", buffer):
        return f"cuda:{numbered[1]}"
    return "mps" if buffer.startswith(("Metal", "MTL")) else buffer.lower()
