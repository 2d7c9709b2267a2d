"""Works out whether a cell's weights are on this machine, must be downloaded, or are not available."""

from functools import cache
from pathlib import Path

from veribench.core.common.errors import Skip
from veribench.core.schema import Download, Downloads, Spec
from veribench.utils.config import ModelInfo, registry
from veribench.utils.models import hub
from veribench.utils.models.downloads import RANDOM_WEIGHTS_HINT, download_refusal, find_dog_photo, weights_path

MAX_FILES_LISTED = 12


def downloads_for(spec: Spec, model: ModelInfo) -> list[Download]:
    """Return what a cell must download. Raise Skip if its weights are not available."""
    needed, loader = [], registry().loaders[model.loader]
    needs_only_code = spec.weights == "random" and loader.builds_from_code
    if model.other_files and (spec.weights == "pretrained" or model.unavailable):
        names = [f"{model.repo}/{name}" for name in model.other_files[:MAX_FILES_LISTED]]
        more = f", and {len(model.other_files) - len(names)} more" if len(names) < len(model.other_files) else ""
        raise Skip(f"{model.repo} has no weights for PyTorch. Give --model one of its files: {', '.join(names)}{more}")
    if model.is_not_downloaded:
        return [Download(name=model.source, size_gb=model.download_mb and model.download_mb / 1000)]
    if model.unavailable and not loader.has_weights:
        raise Skip(model.unavailable)
    if model.unavailable and not needs_only_code:
        hint = f", given {loader.random_weights_need}" if loader.random_weights_need else ""
        raise Skip(f"{model.unavailable}. For weights that cannot be had, {RANDOM_WEIGHTS_HINT}{hint}")
    if spec.weights == "pretrained" and loader.has_weights and not model.path:
        try:
            name = _name_to_download(
                model.repo, weights_path(model) if model.file else None, model.gated, spec.downloads
            )
        except Skip as why:
            raise Skip(f"{why}. {RANDOM_WEIGHTS_HINT}") from why
        if name:
            needed.append(Download(name=name, size_gb=model.download_mb and model.download_mb / 1000))
    elif model.repo and not needs_only_code and not hub.cached_snapshot(model.repo, weights=False):
        _name_to_download(model.repo, None, model.gated, spec.downloads)
        needed.append(Download(name=f"the settings of {model.repo}", size_gb=0.001))
    uses_photo = registry().workload(spec.use_case, "inference").uses_reference_photo
    if uses_photo and spec.downloads == "all" and not _has_dog_photo():
        needed.append(Download(name="dog.jpg", size_gb=0.0007))
    return needed


def forget_cached_lookups() -> None:
    """Forget which files were found, so that the next plan looks at the disk again."""
    _name_to_download.cache_clear()
    _has_dog_photo.cache_clear()


@cache
def _has_dog_photo() -> bool:
    return find_dog_photo() is not None


@cache
def _name_to_download(repo: str | None, file: Path | None, gated: bool, downloads: Downloads) -> str | None:
    """Return the name of the repository or file that must be downloaded, if any. Raise Skip if it may not be."""
    if repo and not hub.cached_snapshot(repo):
        hub.check_download_allowed(repo, downloads)
        if gated and not hub.has_token():
            raise Skip(hub.gated_message(repo))
        return repo
    if file and not file.is_file():
        if why := download_refusal(file.name, downloads):
            raise Skip(why)
        return file.name
    return None
