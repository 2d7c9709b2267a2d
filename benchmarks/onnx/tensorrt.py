"""Loads TensorRT from its pip package, and caches its engines, which take minutes to build."""

import contextlib
import ctypes
import importlib
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from veribench.benchmarks.onnx.files import onnx_files
from veribench.core.common.cache import cache_dir, content_digest, package_versions, record_model_name
from veribench.core.common.errors import Skip
from veribench.core.common.files import digest

import onnxruntime as ort

PROVIDER = "TensorrtExecutionProvider"
PACKAGES = ("tensorrt", "tensorrt-cu12-libs", "tensorrt-cu13-libs", "onnxruntime-gpu")
LINKED_LIBRARY = re.compile(rb"libnvinfer\.so\.(\d+)|nvinfer_(\d+)\.dll")


@cache
def preload() -> None:
    """Load TensorRT's libraries. Raise Skip if the version that ONNX Runtime was built for is missing.

    The pip package keeps them where the system's loader does not look, and importing it loads them.
    """
    with contextlib.suppress(ImportError, OSError):
        importlib.import_module("tensorrt_libs")
    provider_library = next(Path(ort.__file__).parent.glob("capi/*onnxruntime_providers_tensorrt.*"), None)
    linked = LINKED_LIBRARY.search(provider_library.read_bytes()) if provider_library else None
    if not linked:
        return
    try:
        ctypes.CDLL(linked[0].decode(), winmode=0)
    except OSError as error:
        major = (linked[1] or linked[2]).decode()
        cuda = getattr(ort, "cuda_version", "").partition(".")[0]
        package = f"tensorrt-cu{cuda}" if cuda else "tensorrt"
        raise Skip(
            f'ONNX Runtime {ort.__version__} needs TensorRT {major}. Run `pip install "{package}=={major}.*"`'
        ) from error


def cache_options(model: str, settings: Mapping[str, object]) -> dict[str, str]:
    """Return the provider options that cache engines in a folder for this model's content and these settings.

    TensorRT names an engine for the graph's nodes alone, so in a shared folder other weights would find a stale one.
    """
    folder = (
        cache_dir()
        / "tensorrt"
        / digest(content_digest(onnx_files(Path(model))), dict(settings), package_versions(*PACKAGES))
    )
    folder.mkdir(parents=True, exist_ok=True)
    record_model_name(folder)
    return {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(folder)}
