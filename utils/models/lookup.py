"""From what follows --model to what is known of that model."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from veribench.core.common.errors import Skip, Unplannable, UsageError, suggestion
from veribench.core.common.files import check_is_text
from veribench.core.schema import Downloads
from veribench.utils.config import ModelInfo, registry, torchvision_models
from veribench.utils.models import hub
from veribench.utils.models.file_kinds import describe_file, file_endings, loader_by_ending
from veribench.utils.models.hub_configs import from_config
from veribench.utils.models.user_code import locate_code

ULTRALYTICS_NAME = re.compile(r"(yolov?\d+(-?[a-z]{1,5}\d?u?))(\.pt|\.yaml)?")
SENTENCE_STEPS = "modules.json"
FILE_IN_A_REPO = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(.+)", re.ASCII)
OLLAMA_NAME = re.compile(r"\w[\w./-]*:\w[\w.-]*")


def resolve(
    name: str, use_case: str | None, downloads: Downloads, frameworks: Sequence[str] = (), dry_run: bool = False
) -> list[ModelInfo]:
    """Several models for a group's name, else one. `use_case` overrides what a config says."""
    path = Path(os.path.expanduser(name))
    known = torchvision_models() | registry().models
    is_name = name in known or name in registry().groups
    if os.path.isfile(path) or (os.path.isdir(path) and (_holds_a_model(path) or not is_name)):
        return [_from_path(path.absolute(), use_case)]
    if name in registry().groups:
        return [known[member] for member in registry().groups[name]]
    if name in known and not (use_case == "forward" and known[name].repo == name):
        return [known[name]]
    if "ollama" not in frameworks and (code := locate_code(name)):
        place, _, attribute = code.rpartition(":")
        label = f"{Path(place).stem if place.endswith('.py') else place}:{attribute}"
        return [ModelInfo(label=label, source=code, use_case="forward", loader="callable")]
    if ".py:" in name:
        raise UsageError(f"no such file: {name.rpartition(':')[0]}")
    tagged = f"{name}:latest" if list(frameworks) == ["ollama"] and ":" not in name else name
    if OLLAMA_NAME.fullmatch(tagged):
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
    whole_repos = (info for info in known.values() if not registry().loaders[info.loader].borrows_weights)
    listed = next((info for info in whole_repos if info.repo == name), None)
    if listed and use_case != "forward":
        return [listed.model_copy(update={"label": name, "source": name, "use_case": use_case or listed.use_case})]
    names_a_file = name.endswith((*file_endings(), ".yaml"))
    if hub.is_repo_id(name) and not names_a_file:
        return [_from_hub(name, use_case, downloads)]
    if names_a_file and (in_a_repo := FILE_IN_A_REPO.fullmatch(name)) and not os.path.isdir(name.partition("/")[0]):
        return [_from_hub_file(in_a_repo[1], in_a_repo[2], downloads, dry_run)]
    if os.sep in name or "/" in name or names_a_file:
        raise UsageError(f"no such file or folder: {name}")
    hint = suggestion(name, [*known, *registry().groups]) or " See --list-benchmarks."
    raise UsageError(f"unknown model '{name}'.{hint}")


def _holds_a_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() or (folder / hub.PIPELINE_INDEX).is_file()


def _from_path(path: Path, use_case: str | None) -> ModelInfo:
    check_is_text(str(path), "the path")
    if not path.is_dir():
        return _from_file(path, use_case)
    try:
        config = hub.config_in(path)
    except (OSError, ValueError, TypeError) as error:
        raise Unplannable(f"{path} is not a model folder: it has no readable config.json ({error}).") from error
    size_mb = sum(file.stat().st_size for file in hub.weight_files(path)) / 1e6
    return from_config(config, use_case, size_mb, label=path.resolve().name, source=str(path), path=str(path))


def _from_file(path: Path, use_case: str | None) -> ModelInfo:
    try:
        model = describe_file(path)
    except UsageError as error:
        raise Unplannable(str(error)) from error
    is_a_classifier = use_case == "classification" and registry().loaders[model.loader].needs_architecture
    return model.model_copy(update={"use_case": use_case}) if is_a_classifier else model


def _from_hub_file(repo: str, name: str, downloads: Downloads, dry_run: bool) -> ModelInfo:
    """Only its content tells its inputs and precision, so it is downloaded as the run is planned."""
    label = f"{repo}/{name}"
    if path := hub.cached_file(repo, name):
        with contextlib.suppress(Unplannable):  # another program may have fetched it without its weights
            return _from_file(path, None).model_copy(update={"label": label})
    unread = ModelInfo(label=label, source=label, use_case="forward", loader=loader_by_ending(name))
    try:
        if dry_run:
            size_mb = sum(hub.parts_of_file(repo, name, downloads).values()) / 1e6
            return unread.model_copy(update={"is_unread": True, "download_mb": size_mb})
        return _from_file(hub.fetch_file(repo, name, downloads), None).model_copy(update={"label": label})
    except Skip as why:
        raise Unplannable(f"{label} is no file here, and {why}.") from why


def _other_files(repo: str, downloads: Downloads) -> list[str]:
    try:
        return hub.files_ending(repo, (".onnx", ".ort", ".gguf"), downloads)
    except Skip:
        return []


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
        if getattr(getattr(why.__cause__, "response", None), "status_code", None) == 404:  # it may only lack a config
            names["other_files"] = _other_files(repo, downloads)
        if repo.startswith("timm/"):
            return ModelInfo(use_case="classification", loader="timm", unavailable=str(why), **names)
        return ModelInfo(use_case=use_case or "unknown", loader="transformers", unavailable=str(why), **names)
    if not size_mb:
        names["other_files"] = _other_files(repo, downloads)
    return from_config(config, use_case, size_mb, download_mb=size_mb or None, **names)


def is_a_sentence_model(model: ModelInfo, downloads: Downloads) -> bool:
    """Return whether sentence-transformers runs steps after this model's network, such as its pooling."""
    if model.loader != "transformers":
        return False
    if not model.repo:
        return Path(model.source, SENTENCE_STEPS).is_file()
    if hub.cached_file(model.repo, SENTENCE_STEPS):
        return True
    try:
        return SENTENCE_STEPS in hub.files_ending(model.repo, (SENTENCE_STEPS,), downloads)
    except Skip:
        return False
