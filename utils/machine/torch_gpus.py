"""The GPUs on which PyTorch really computes, and those of the system on which it does not. The probe imports this."""

import re
import subprocess
import sys
from importlib import metadata
from typing import Any

from veribench.utils.machine.gpu_remedies import diagnosis, reinstall
from veribench.utils.machine.gpus import Card, cards, driver, has_device_nodes

# The card is sound, and somebody else is using it.
TAKEN = re.compile(r"out of memory|busy or unavailable|ALLOC_FAILED", re.IGNORECASE)


def gpu_facts(apart: bool = False) -> dict[str, Any]:
    """`apart`: each card computes in a process of its own, since a library may abort on one that it does not know."""
    if not (present := cards()) and not has_device_nodes() and "rocm" not in metadata.version("torch"):
        return {}  # which spares the seconds that importing torch takes
    import torch

    gpus, unused, kind = [], [], "rocm" if torch.version.hip else "cuda"
    own = [card for card in present if card.backend == kind]
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        name = ""
        try:
            name = (gpu := _describe(torch, index))["name"]
            if apart:
                _survives(gpu["device"])
            compute_on(gpu["device"], may_be_taken=True)
            gpus.append(gpu)
        except Exception as error:
            card = next((each for each in own if each.name == name), Card(name or f"GPU {index}", kind))
            unused.append(diagnosis(card, torch, _first_line(error)))
    if torch.backends.mps.is_available():
        try:
            compute_on("mps")
            gpus.append(_apple(torch))
        except Exception as error:
            unused.append(diagnosis(Card("Apple GPU", "mps"), torch, _first_line(error)))
    if not gpus and not unused:  # one build of PyTorch serves one maker, so the first stands for the system
        unused = [diagnosis(card, torch, None) for card in present if card.backend == present[0].backend]
    elif all(gpu["is_integrated"] for gpu in gpus):
        unused += [diagnosis(card, torch, None) for card in present if card.backend not in (kind, "mps")]
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda and f"CUDA {torch.version.cuda}"
    facts = {"gpus": gpus, "unused_gpus": [each for n, each in enumerate(unused) if each not in unused[:n]]}
    return facts | ({"driver": driver(), "gpu_toolkit": toolkit} if gpus else {"driver": driver()})


def without_pytorch() -> dict[str, Any]:
    cause = "this environment has no PyTorch, through which Veribench finds a GPU"
    return {"unused_gpus": [{"name": card.name, "cause": cause, "remedy": reinstall("auto")} for card in cards()[:1]]}


def _survives(device: str) -> None:
    code = f"import torch; ones = torch.ones(64, 64, device='{device}'); (ones @ ones + 1).sum().item()"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, errors="replace")
    if ended.returncode not in (0, 1):  # 1 is an exception, which this process will meet too
        raise RuntimeError(f"computing on it crashes. {''.join(ended.stderr.strip().splitlines()[:1])}")


def compute_on(device: str, may_be_taken: bool = False) -> None:
    """One of PyTorch's own kernels, and one of the maker's library."""
    import torch

    try:
        ones = torch.ones(64, 64, device=device)
        total = (ones @ ones + 1).sum().item()
    except RuntimeError as error:
        if may_be_taken and TAKEN.search(str(error)):
            return
        raise
    if total != 64 * 64 * 65:
        raise RuntimeError(f"its arithmetic is wrong: {total} instead of {64 * 64 * 65}")


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200].rstrip(".")


def _describe(torch: Any, index: int) -> dict[str, Any]:
    from veribench.core.worker.gpu_properties import has_bf16, has_tf32, locator

    card = torch.cuda.get_device_properties(index)
    return {
        "device": f"cuda:{index}",
        "name": card.name,
        "backend": "rocm" if torch.version.hip else "cuda",
        "locator": locator(card),
        "memory_gb": round(card.total_memory / 1e9, 2),
        "capability": card.gcnArchName if torch.version.hip else f"{card.major}.{card.minor}",
        "precisions": _precisions(bf16=has_bf16(card), tf32=has_tf32(card)),
        "is_integrated": bool(getattr(card, "is_integrated", False)) or None,
    }


def _apple(torch: Any) -> dict[str, Any]:
    return {
        "device": "mps",
        "name": "Apple GPU",
        "backend": "mps",
        "memory_gb": round(torch.mps.recommended_max_memory() / 1e9, 2),
        "precisions": _precisions(bf16=torch.backends.mps.is_macos_or_newer(14, 0)),
        "is_integrated": True,
    }


def _precisions(**native: bool) -> list[str]:
    return ["fp32", "fp16", *(name for name, is_native in native.items() if is_native)]
