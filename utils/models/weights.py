"""Whether a cell's weights are at hand, would be downloaded, or cannot be had."""

from functools import cache
from pathlib import Path

from veribench.core.common.errors import Skip
from veribench.core.schema import Download, Downloads, Spec
from veribench.utils.config import ModelInfo, registry
from veribench.utils.models import hub
from veribench.utils.models.downloads import RANDOM_WEIGHTS_HINT, local_dog, refusal, weights_path

MOST_FILES_LISTED = 12
USES_THE_PHOTO = ("classification", "detection")


def downloads_for(spec: Spec, model: ModelInfo) -> list[Download]:
    """Raises Skip where the weights cannot be had."""
    wanted, loader = [], registry().loaders[model.loader]
    needs_only_code = spec.weights == "random" and loader.builds_from_code
    if model.other_files and (spec.weights == "pretrained" or model.unavailable):
        names = [f"{model.repo}/{name}" for name in model.other_files[:MOST_FILES_LISTED]]
        more = f", and {len(model.other_files) - len(names)} more" if len(names) < len(model.other_files) else ""
        raise Skip(f"{model.repo} has no weights for PyTorch. Give --model one of its files: {', '.join(names)}{more}")
    if model.is_unread:
        return [Download(name=model.source, size_gb=model.download_mb and model.download_mb / 1000)]
    if model.unavailable and not loader.has_weights:
        raise Skip(model.unavailable)
    if model.unavailable and not needs_only_code:
        hint = f", given {loader.random_weights_need}" if loader.random_weights_need else ""
        raise Skip(f"{model.unavailable}. For weights that cannot be had, {RANDOM_WEIGHTS_HINT}{hint}")
    if spec.weights == "pretrained" and loader.has_weights and not model.path:
        try:
            name = _missing(model.repo, weights_path(model) if model.file else None, model.gated, spec.downloads)
        except Skip as why:
            raise Skip(f"{why}. {RANDOM_WEIGHTS_HINT}") from why
        if name:
            wanted.append(Download(name=name, size_gb=model.download_mb and model.download_mb / 1000))
    elif model.repo and not needs_only_code and not hub.cached(model.repo, weights=False):
        _missing(model.repo, None, model.gated, spec.downloads)
        wanted.append(Download(name=f"the settings of {model.repo}", size_gb=0.001))
    if spec.use_case in USES_THE_PHOTO and spec.downloads == "all" and not _has_the_dog():
        wanted.append(Download(name="dog.jpg", size_gb=0.0007))
    return wanted


def forget() -> None:
    """Look at the disk afresh for the next plan."""
    _missing.cache_clear()
    _has_the_dog.cache_clear()


@cache
def _has_the_dog() -> bool:
    return local_dog() is not None


@cache
def _missing(repo: str | None, file: Path | None, gated: bool, downloads: Downloads) -> str | None:
    if repo and not hub.cached(repo):
        hub.check_allowed(repo, downloads)
        if gated and not hub.has_token():
            raise Skip(hub.gated_message(repo))
        return repo
    if file and not file.is_file():
        if why := refusal(file.name, downloads):
            raise Skip(why)
        return file.name
    return None
