"""Resolves what follows --model, such as a name, a path or a hub id, to a description of that model."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from veribench.core.common.errors import PlanningError, Skip, UsageError, did_you_mean
from veribench.core.common.files import check_valid_utf8
from veribench.core.schema import Downloads
from veribench.utils.config import ModelInfo, registry, torchvision_models
from veribench.utils.models import hub, hub_files
from veribench.utils.models.file_kinds import describe_file, file_endings, loader_by_ending
from veribench.utils.models.hub_configs import UNKNOWN, from_config
from veribench.utils.models.user_code import locate_code

ULTRALYTICS_NAME = re.compile(r"(yolov?\d+(-?[a-z]{1,5}\d?u?))(\.pt|\.yaml)?")
SENTENCE_MODULES_FILE = "modules.json"
FILE_IN_A_REPO = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(.+)", re.ASCII)
OLLAMA_NAME = re.compile(r"\w[\w./-]*:\w[\w.-]*")


def resolve(
    name: str, use_case: str | None, downloads: Downloads, frameworks: Sequence[str] = (), dry_run: bool = False
) -> list[ModelInfo]:
    """Return the models that a name stands for: several for a group, and otherwise one.

    `use_case` overrides the one that the model's config shows. Raise UsageError if there is no such model.
    """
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
        return [_from_code(code)]
    if ".py:" in name:
        raise UsageError(f"no such file: {name.rpartition(':')[0]}")
    tagged = f"{name}:latest" if list(frameworks) == ["ollama"] and ":" not in name else name
    if OLLAMA_NAME.fullmatch(tagged):
        return [ModelInfo(label=tagged, source=tagged, use_case="text_generation", loader="ollama")]
    if yolo := ULTRALYTICS_NAME.fullmatch(name):
        return [_from_ultralytics(name, stem=yolo[1], has_weights=yolo[3] != ".yaml")]
    whole_repos = (info for info in known.values() if not registry().loaders[info.loader].borrows_weights)
    listed = next((info for info in whole_repos if info.repo == name), None)
    if listed and use_case != "forward":
        return [listed.model_copy(update={"label": name, "source": name, "use_case": use_case or listed.use_case})]
    names_a_file = name.endswith((*file_endings(), ".yaml"))
    if hub.is_repo_id(name) and not names_a_file:
        return [_from_hub(name, use_case, downloads)]
    in_a_repo = FILE_IN_A_REPO.fullmatch(name)
    if names_a_file and in_a_repo and not os.path.isdir(name.partition("/")[0]):
        return [_from_hub_file(in_a_repo[1], in_a_repo[2], downloads, dry_run)]
    if os.sep in name or "/" in name or names_a_file:
        raise UsageError(f"no such file or folder: {name}")
    hint = did_you_mean(name, [*known, *registry().groups]) or " See --list-benchmarks."
    raise UsageError(f"unknown model '{name}'.{hint}")


def _holds_a_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() or (folder / hub_files.PIPELINE_INDEX).is_file()


def _from_code(code: str) -> ModelInfo:
    module, _, attribute = code.rpartition(":")
    label = f"{Path(module).stem if module.endswith('.py') else module}:{attribute}"
    return ModelInfo(label=label, source=code, use_case="forward", loader="callable")


def _from_ultralytics(name: str, stem: str, has_weights: bool) -> ModelInfo:
    return ModelInfo(
        label=stem,
        source=name,
        use_case="detection",
        loader="ultralytics",
        file=f"{stem}.pt" if has_weights else None,
        unavailable=None if has_weights else f"{name} is an architecture without weights",
    )


def _from_path(path: Path, use_case: str | None) -> ModelInfo:
    check_valid_utf8(str(path), "the path")
    if not path.is_dir():
        return _from_file(path, use_case)
    try:
        config = hub_files.read_model_config(path)
    except (OSError, ValueError, TypeError) as error:
        raise PlanningError(f"{path} is not a model folder: it has no readable config.json ({error}).") from error
    size_mb = sum(file.stat().st_size for file in hub_files.weight_files(path)) / 1e6
    return from_config(config, use_case, size_mb, label=path.resolve().name, source=str(path), path=str(path))


def _from_file(path: Path, use_case: str | None) -> ModelInfo:
    try:
        model = describe_file(path)
    except UsageError as error:
        raise PlanningError(str(error)) from error
    is_a_classifier = use_case == "classification" and registry().loaders[model.loader].needs_architecture
    return model.model_copy(update={"use_case": use_case}) if is_a_classifier else model


def _from_hub_file(repo: str, name: str, downloads: Downloads, dry_run: bool) -> ModelInfo:
    """Return the model in one file of a hub repository.

    Only its content shows its inputs and precision, so it is downloaded during planning, except in a dry run.
    """
    label = f"{repo}/{name}"
    if path := hub.cached_file(repo, name):
        with contextlib.suppress(PlanningError):  # Another program may have fetched it without its weights.
            return _from_file(path, None).model_copy(update={"label": label})
    unread = ModelInfo(label=label, source=label, use_case="forward", loader=loader_by_ending(name))
    try:
        if dry_run:
            size_mb = sum(hub.model_file_sizes(repo, name, downloads).values()) / 1e6
            return unread.model_copy(update={"is_not_downloaded": True, "download_mb": size_mb})
        return _from_file(hub.fetch_file(repo, name, downloads), None).model_copy(update={"label": label})
    except Skip as why:
        raise PlanningError(f"{label} is no file here, and {why}.") from why


def _other_files(repo: str, downloads: Downloads) -> list[str]:
    """Return the model files for other runtimes in a repository that has no weights for PyTorch."""
    try:
        return hub.files_with_endings(repo, (".onnx", ".ort", ".gguf"), downloads)
    except Skip:
        return []


def _from_hub(repo: str, use_case: str | None, downloads: Downloads) -> ModelInfo:
    """Return the model in a hub repository. If it cannot be reached, `unavailable` says why."""
    fields: dict[str, Any] = {"label": repo, "source": repo, "repo": repo}
    try:
        config = hub.read_config(repo, downloads)
        folder = hub.cached_snapshot(repo)
        if folder:
            size_mb = sum(file.stat().st_size for file in hub_files.weight_files(folder)) / 1e6
        else:
            size_mb = 0 if downloads == "none" else hub.download_mb(repo, downloads)
    except Skip as why:
        if getattr(getattr(why.__cause__, "response", None), "status_code", None) == 404:  # It may only lack a config.
            fields["other_files"] = _other_files(repo, downloads)
        if repo.startswith("timm/"):
            return ModelInfo(use_case="classification", loader="timm", unavailable=str(why), **fields)
        return ModelInfo(use_case=use_case or UNKNOWN, loader="transformers", unavailable=str(why), **fields)
    if not size_mb:
        fields["other_files"] = _other_files(repo, downloads)
    return from_config(config, use_case, size_mb, download_mb=size_mb or None, **fields)


def likely_use_case(model: ModelInfo, architecture: str | None) -> str | None:
    """Return the use case that a model with a plain forward pass was probably made for, if anything shows it.

    An --architecture that is a torchvision or timm name is an image classifier.
    """
    if registry().loaders[model.loader].needs_architecture and ":" not in (architecture or ""):
        return "classification"
    return model.real_use_case


def use_case_for_export(model: ModelInfo, downloads: Downloads) -> str | None:
    """Return the use case to measure a model in, if an export of its plain forward pass would lack its last steps."""
    return "embedding" if model.real_use_case == "embedding" and is_sentence_transformer(model, downloads) else None


def is_sentence_transformer(model: ModelInfo, downloads: Downloads) -> bool:
    """Return whether sentence-transformers runs steps after this model's network, such as its pooling."""
    if model.loader != "transformers":
        return False
    if not model.repo:
        return Path(model.source, SENTENCE_MODULES_FILE).is_file()
    if hub.cached_file(model.repo, SENTENCE_MODULES_FILE):
        return True
    try:
        return SENTENCE_MODULES_FILE in hub.files_with_endings(model.repo, (SENTENCE_MODULES_FILE,), downloads)
    except Skip:
        return False
