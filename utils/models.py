"""From what follows --model to what is known of that model."""

import os
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from veribench.core.errors import Skip, UsageError, suggestion
from veribench.core.schema import Downloads
from veribench.utils import hub
from veribench.utils.config import ModelInfo, registry, torchvision_models
from veribench.utils.workflows import read_workflow

# The ending of a Hugging Face architecture's name tells its task.
USE_CASES = {
    "ForImageClassification": "classification",
    "ForImageClassificationWithTeacher": "classification",
    "ForSequenceClassification": "text_classification",
    "ForCausalLM": "text_generation",
    "LMHeadModel": "text_generation",
}
ULTRALYTICS_NAME = re.compile(r"(yolov?\d+(-?[a-z]{1,5}\d?u?))(\.pt|\.yaml)?")
OLLAMA_NAME = re.compile(r"\w[\w./-]*:\w[\w.-]*")
FILE_ENDINGS = (".onnx", ".pt", ".pth", ".pt2", ".gguf", ".json", ".safetensors", ".yaml")


def resolve(name: str, use_case: str | None, downloads: Downloads, frameworks: Sequence[str] = ()) -> list[ModelInfo]:
    """Several models for a group's name, else one. `use_case` overrides what a config says."""
    path = Path(os.path.expanduser(name))
    known = torchvision_models() | registry().models
    is_name = name in known or name in registry().groups
    if os.path.isfile(path) or (os.path.isdir(path) and (_holds_a_model(path) or not is_name)):
        return [_from_path(path.absolute(), use_case)]
    if name in registry().groups:
        return [known[member] for member in registry().groups[name]]
    if name in known:
        return [known[name]]
    if OLLAMA_NAME.fullmatch(tagged := name + ":latest" * (list(frameworks) == ["ollama"] and ":" not in name)):
        return [ModelInfo(label=tagged, source=tagged, use_case="text_generation", loader="ollama")]
    if yolo := ULTRALYTICS_NAME.fullmatch(name):
        file = None if yolo[3] == ".yaml" else f"{yolo[1]}.pt"
        unavailable = None if file else f"{name} is an architecture without weights"
        return [
            ModelInfo(
                label=yolo[1],
                source=name,
                use_case="detection",
                loader="ultralytics",
                file=file,
                unavailable=unavailable,
            )
        ]
    if listed := next((info for info in known.values() if info.repo == name and info.loader != "torchvision"), None):
        return [listed.model_copy(update={"label": name, "source": name, "use_case": use_case or listed.use_case})]
    if hub.is_repo_id(name) and not name.endswith(FILE_ENDINGS):
        return [_from_hub(name, use_case, downloads)]
    if os.sep in name or "/" in name or name.endswith(FILE_ENDINGS):
        raise UsageError(f"no such file or folder: {name}")
    hint = suggestion(name, [*known, *registry().groups]) or " See --list-benchmarks."
    raise UsageError(f"unknown model '{name}'.{hint}")


def _holds_a_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() or (folder / hub.PIPELINE_INDEX).is_file()


def _from_path(path: Path, use_case: str | None) -> ModelInfo:
    if not path.is_dir():
        return _from_file(path)
    try:
        config = hub.config_in(path)
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{path} is not a model folder: it has no readable config.json ({error}).") from error
    size_mb = sum(file.stat().st_size for file in hub.weight_files(path)) / 1e6
    return _from_config(config, use_case, size_mb, label=path.resolve().name, source=str(path), path=str(path))


def _from_file(path: Path) -> ModelInfo:
    names: dict[str, Any] = {"label": path.name, "source": str(path), "path": str(path)}
    try:
        with path.open("rb") as file:
            start = file.read(64)
        if b"ultralytics.nn." in _pickle_in(path):
            return ModelInfo(
                use_case="detection", loader="ultralytics", parameters_m=path.stat().st_size / 2e6, **names
            )
    except (OSError, zipfile.BadZipFile) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}.") from error
    if not start:
        raise UsageError(f"{path} is empty.")
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if start.startswith(b"GGUF"):  # a parameter takes about a byte
        return ModelInfo(use_case="text_generation", loader="gguf", parameters_m=path.stat().st_size / 1e6, **names)
    if path.suffix.lower() == ".json":
        read_workflow(path)
        return ModelInfo(use_case="image_generation", loader="comfyui", **names)
    if start.startswith(b"PK") and not zipfile.is_zipfile(path):
        raise UsageError(f"{path} is truncated: the end of its archive is missing. Copy or download it again.")
    raise UsageError(f"{path} is not a kind of model file that Veribench reads. Wrap it in a --script.")


def _pickle_in(path: Path) -> bytes:
    """The structure of a torch.save archive, unexecuted."""
    if not zipfile.is_zipfile(path):
        return b""
    with zipfile.ZipFile(path) as archive:
        return b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))


def _from_hub(repo: str, use_case: str | None, downloads: Downloads) -> ModelInfo:
    names: dict[str, Any] = {"label": repo, "source": repo, "repo": repo}
    try:
        config = hub.read_config(repo, downloads)
        folder = hub.cached(repo)
        if folder:
            size_mb = sum(file.stat().st_size for file in hub.weight_files(folder)) / 1e6
        else:
            size_mb = 0 if downloads == "none" else hub.download_mb(repo, downloads)
    except Skip as why:
        if repo.startswith("timm/"):
            return ModelInfo(use_case="classification", loader="timm", unavailable=str(why), **names)
        return ModelInfo(use_case=use_case or "unknown", loader="transformers", unavailable=str(why), **names)
    return _from_config(config, use_case, size_mb, download_mb=size_mb or None, **names)


def _from_config(config: dict[str, Any], use_case: str | None, size_mb: float, **facts: Any) -> ModelInfo:
    half = config.get("dtype", config.get("torch_dtype")) in ("float16", "bfloat16")
    facts["parameters_m"] = size_mb / (2 if half else 4) or None
    if "_class_name" in config:
        if not str(config["_class_name"]).endswith("Pipeline"):
            raise UsageError(
                f"{facts['label']} is one part of a pipeline. Name the whole, which has a model_index.json."
            )
        half_type = "bf16" if "transformer" in config else "fp16"
        return ModelInfo(use_case="image_generation", loader="diffusers", gpu_precisions=[half_type], **facts)
    if "pretrained_cfg" in config:
        return ModelInfo(use_case="classification", loader="timm", **facts)
    architecture = (config.get("architectures") or ["a model of no stated architecture"])[0]
    use_case = use_case or next((case for end, case in USE_CASES.items() if architecture.endswith(end)), None)
    if not use_case and architecture.endswith("ForConditionalGeneration") and "text_config" in config:
        use_case = "text_generation"  # a language model that can also see
    if not use_case:
        raise UsageError(
            f"{facts['label']} is {architecture}, which fits no workload. "
            f"Choose one with --use-case: {', '.join(dict.fromkeys(USE_CASES.values()))}."
        )
    return ModelInfo(use_case=use_case, loader="transformers", **facts)
