"""Checks for the tools that PyTorch's compilers need, looking in the same places as PyTorch does."""

import os
import shutil
import sys
from pathlib import Path

from veribench.core.schema import Spec, System

COMPILER, HEADERS, CUDA_TOOLKIT, ROCM_TOOLKIT = "C++ compiler", "Python headers", "CUDA toolkit", "ROCm toolkit"
OLDEST_FOR_TRITON = 7.0  # a CUDA compute capability
REMEDIES = {
    COMPILER: {
        "linux": "Run `sudo apt install g++`, or set CXX",
        "darwin": "Run `xcode-select --install`",
        "win32": "Install Visual Studio's Build Tools, and start from their x64 Native Tools prompt",
    },
    HEADERS: {"linux": "Run `sudo apt install python3-dev`"},
}
# Each toolkit's compiler, its usual folder, and the environment variables that may name another folder.
TOOLKITS = {
    CUDA_TOOLKIT: ("nvcc", "/usr/local/cuda", "CUDA_HOME", "CUDA_PATH"),
    ROCM_TOOLKIT: ("hipcc", "/opt/rocm", "ROCM_HOME", "ROCM_PATH"),
}


def missing_tools(headers: str, backends: set[str | None]) -> list[str]:
    """Return the names of the tools that compiling needs and this machine lacks.

    `headers` is the interpreter's include folder, and `backends` are those of its GPUs, such as `cuda`.
    """
    compiler = os.environ.get("CXX") or {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    is_installed = {COMPILER: bool(shutil.which(compiler)), HEADERS: Path(headers, "Python.h").is_file()}
    for name, (program, folder, *variables) in TOOLKITS.items():
        if name.split()[0].lower() in backends:
            folders = [folder, *filter(None, map(os.environ.get, variables))]
            is_installed[name] = bool(shutil.which(program)) or any(Path(root, "include").is_dir() for root in folders)
    return [name for name, is_present in is_installed.items() if not is_present]


def compile_refusal(spec: Spec, system: System) -> str | None:
    """Return why the spec's `compile` or `aot` variant cannot be built here, and the fix. Return None if it can."""
    backend = ((spec.runtime and spec.runtime.compile) or {}).get("backend", "inductor")
    if spec.variant not in ("compile", "aot") or spec.variant_source or backend != "inductor":
        return None
    gpu = next((gpu for gpu in system.gpus if gpu.device == spec.device and gpu.backend != "mps"), None)
    if gpu and not any("triton" in name for name in system.libraries):
        package = "triton-windows" if "Windows" in (system.os or "") else "triton"
        remedy = (
            "Install PyTorch for ROCm again, which brings it"
            if gpu.backend == "rocm"
            else f"Run `pip install {package}`"
        )
        return f"{spec.variant} on a GPU needs Triton. {remedy}"
    if gpu and gpu.backend == "cuda" and float(gpu.capability or OLDEST_FOR_TRITON) < OLDEST_FOR_TRITON:
        return f"{spec.variant} needs Triton, which does not run on {gpu.name}. Try --variant cuda_graph"
    # Triton for Windows brings a compiler of its own.
    has_bundled_compiler = gpu and spec.variant == "compile" and "triton-windows" in system.libraries
    for tool in system.missing_tools:
        if tool in REMEDIES and not has_bundled_compiler:
            return f"{spec.variant} finds no {tool}. {REMEDIES[tool].get(sys.platform, 'Install Python with them')}"
        if tool in TOOLKITS and gpu and spec.variant == "aot":
            variable, version = TOOLKITS[tool][2], system.gpu_toolkit or "its version"
            return f"aot needs the {tool}, for {version}. Install it and set {variable}, or use --variant compile"
    return None
