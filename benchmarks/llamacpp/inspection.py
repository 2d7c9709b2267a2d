"""What a GGUF file holds, and where llama-server's log says that it went."""

import json
import re
from pathlib import Path
from typing import Any

from veribench.benchmarks.text import tensor_types
from veribench.core.cache import cached_folder, content_digest
from veribench.core.errors import Failure
from veribench.core.precision import shares

IN_HOST_MEMORY = re.compile(r"CPU.*|.*_Host|BLAS|AMX")


def parts_of(path: Path) -> list[Path]:
    if not (split := re.fullmatch(r"(.*)-\d{5}(-of-\d{5}\.gguf)", path.name)):
        return [path]
    return [p for p in sorted(path.parent.iterdir()) if p.name.startswith(split[1]) and p.name.endswith(split[2])]


def describe_gguf(path: Path) -> dict[str, Any]:
    parts = parts_of(path)
    digest = content_digest(parts)
    # Cached, because reading the header means parsing the whole vocabulary.
    folder = cached_folder(
        "gguf", digest, lambda target: (target / "tensors.json").write_text(json.dumps(_tensors(parts)))
    )
    tensors = json.loads((folder / "tensors.json").read_bytes())
    return {
        "weights_digest": digest,
        "disk_gb": sum(part.stat().st_size for part in parts) / 1e9,
        "parameters": sum(elements for *_, elements in tensors),
        "ran": tensor_types((name, kind, shape) for name, kind, shape, _ in tensors).to_dict(),
    }


def _tensors(parts: list[Path]) -> list[tuple[str, str, list[int], int]]:
    from gguf import GGUFReader

    try:
        tensors = [tensor for part in parts for tensor in GGUFReader(part).tensors]
    except (ValueError, IndexError) as error:
        raise Failure(f"{parts[0].name} is truncated, damaged or newer than the gguf package ({error})") from error
    return [(t.name, t.tensor_type.name, t.shape.tolist(), int(t.n_elements)) for t in tensors]


def placement(log: str) -> tuple[dict[str, float] | None, float]:
    """Each device's share of the layers, and the GB of weights on GPUs.

    "offloaded 31/31 layers" counts only beside a GPU's buffer: some builds say it with no GPU at all.
    """
    found = re.findall(r"(\S+) model buffer size = +([\d.]+) MiB", log)
    buffers = {name: float(size) * 2**20 / 1e9 for name, size in found if float(size)}  # a rehearsal logs zeros
    gpus: dict[str, float] = {}
    for name, size in buffers.items():
        if not IN_HOST_MEMORY.fullmatch(name):
            gpus[_device(name)] = gpus.get(_device(name), 0) + size
    if not gpus:
        return {"cpu": 1.0} if buffers else None, 0
    layers, held = re.findall(r"offloaded (\d+)/(\d+) layers", log), sum(gpus.values())
    on_gpu = int(layers[-1][0]) / int(layers[-1][1]) if layers else held / sum(buffers.values())
    return shares({device: on_gpu * size / held for device, size in gpus.items()} | {"cpu": 1 - on_gpu}), held


def _device(buffer: str) -> str:
    if numbered := re.match(r"(?:CUDA|ROCm)(\d+)", buffer):
        return f"cuda:{numbered[1]}"
    return "mps" if buffer.startswith(("Metal", "MTL")) else buffer.lower()
