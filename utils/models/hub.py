"""Finds and downloads models on Hugging Face. A complete copy in its cache is used without asking the network."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from veribench.core.common.cache import cached_folder
from veribench.core.common.errors import MachineError, Skip, UsageError, did_you_mean
from veribench.core.schema import Downloads
from veribench.utils.models.hub_files import (
    PIPELINE_INDEX,
    WEIGHTS,
    has_complete_weights,
    pipeline_parts,
    read_model_config,
    required_files,
    truncated_files,
)

TIMEOUT_S = 10
TOKENIZER = "tokenizer*"  # In `needs`, this stands for the files of any tokenizer.
OLDER_TOKENIZERS = ("vocab*", "*.model", "*.spm", "*.tokenizer")


def is_repo_id(name: str) -> bool:
    """Return whether a name has the form `owner/repository`."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII))


def gated_message(repo: str) -> str:
    """Return the message that tells the user how to get access to a gated repository."""
    return f"{repo} is gated: request access at https://huggingface.co/{repo}, then run `hf auth login`"


def has_token() -> bool:
    """Return whether the user is logged in to Hugging Face."""
    from huggingface_hub import get_token

    return get_token() is not None


def _cached_folder(repo: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    paths = (try_to_load_from_cache(repo, name) for name in ("config.json", PIPELINE_INDEX))
    return next((Path(path).parent for path in paths if isinstance(path, str)), None)


def cached_snapshot(repo: str, needs: Sequence[str] = (), weights: bool = True) -> Path | None:
    """Return the folder of the cached copy, or None if it is incomplete.

    It must have a file for each pattern in `needs`, and all its weights unless `weights` is False.
    """
    folder = _cached_folder(repo)
    if (
        folder
        and all(_has_file(folder, pattern) for pattern in needs)
        and (not weights or has_complete_weights(folder))
    ):
        return folder
    return None


def _has_file(folder: Path, pattern: str) -> bool:
    return any(any(folder.glob(option)) for option in (pattern, *(OLDER_TOKENIZERS if pattern == TOKENIZER else ())))


def check_download_allowed(repo: str, downloads: Downloads) -> None:
    """Raise Skip if downloads are off. Call it only for a model that is not in the cache."""
    if downloads == "none":
        raise Skip(f"{repo} is not in the cache, and downloads are off (--downloads none)")


@contextmanager
def _hub_access(repo: str, downloads: Downloads) -> Iterator[None]:
    """Allow requests to the hub, with telemetry off, and turn any failure among them into a Skip that says why."""
    check_download_allowed(repo, downloads)
    from huggingface_hub import constants, errors

    # This covers only Veribench's requests. The environment variable is left alone, since it belongs to the caller.
    earlier, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
    try:
        yield
    except Skip:
        raise
    except errors.GatedRepoError as error:
        raise Skip(gated_message(repo)) from error
    except errors.RepositoryNotFoundError as error:
        raise Skip(f"{repo} does not exist on Hugging Face, or is private (`hf auth login`)") from error
    except Exception as error:  # The hub's HTTP library, and so its exceptions, vary by version.
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"HTTP {status}" if status else getattr(error, "strerror", None) or type(error).__name__
        raise Skip(f"{repo} could not be downloaded ({cause})") from error
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = earlier


def _file_sizes(repo: str, folder: str | None = None) -> dict[str, int]:
    """Return the size of each file in the whole repository, or directly in one folder of it."""
    from huggingface_hub import HfApi

    api = HfApi()
    api.model_info(repo, timeout=TIMEOUT_S)  # This fails at once where the call below would retry for minutes.
    entries = api.list_repo_tree(repo, folder or None, recursive=folder is None)
    return {entry.path: entry.size for entry in entries if hasattr(entry, "size")}


def files_with_endings(repo: str, endings: tuple[str, ...], downloads: Downloads) -> list[str]:
    """Return the repository's files that have one of these endings, the shortest name first."""
    with _hub_access(repo, downloads):
        return sorted(
            (name for name in _file_sizes(repo) if name.endswith(endings)), key=lambda name: (len(name), name)
        )


def repo_of(path: Path) -> str | None:
    """Return the repository that a file in the hub's cache came from, or None for any other path."""
    match = re.search(r"/models--([^/]+?)--([^/]+)/snapshots/", path.as_posix())
    return f"{match[1]}/{match[2]}" if match else None


def cached_file(repo: str, name: str) -> Path | None:
    """Return the path of one file of a repository, if it is in the cache."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repo, name)
    return Path(path) if isinstance(path, str) else None


def model_file_sizes(repo: str, name: str, downloads: Downloads) -> dict[str, int]:
    """Return the sizes of a model file and of the files beside it that hold its weights."""
    with _hub_access(repo, downloads):
        sizes = _file_sizes(repo, name.rpartition("/")[0])
    if name not in sizes:
        raise UsageError(f"{repo} has no file {name}.{did_you_mean(name, sizes)}")
    stem = name.rpartition(".")[0]
    return {
        file: size for file, size in sizes.items() if file.startswith(name) or file in (f"{stem}.bin", f"{stem}.data")
    }


def fetch_file(repo: str, name: str, downloads: Downloads) -> Path:
    """Download a model file with its weights, and return its path."""
    # The model comes last, so that finding it in the cache means that its weights are there too.
    names = sorted(model_file_sizes(repo, name, downloads), key=name.__eq__)
    with _hub_access(repo, downloads):
        from huggingface_hub import hf_hub_download

        return Path([hf_hub_download(repo, file, etag_timeout=TIMEOUT_S) for file in names][-1])


def _files_to_download(repo: str, needs: Sequence[str] = ()) -> dict[str, int]:
    """Return the sizes of the files to download: the settings, one copy of the weights, and what `needs` adds."""
    sizes = _file_sizes(repo)
    if PIPELINE_INDEX in sizes:  # Some repositories also hold folders for other programs.
        parts = {PIPELINE_INDEX, *pipeline_parts(_remote_json(repo, PIPELINE_INDEX))}
        sizes = {name: size for name, size in sizes.items() if name.partition("/")[0] in parts}
    names = required_files(list(sizes)) + [name for name in sizes if any("/" in n and fnmatch(name, n) for n in needs)]
    return {name: sizes[name] for name in names}


def _remote_json(repo: str, name: str) -> dict[str, Any]:
    import requests
    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    response = requests.get(hf_hub_url(repo, name), headers=build_hf_headers(), timeout=TIMEOUT_S)
    if response.headers.get("X-Error-Code") == "GatedRepo":
        raise Skip(gated_message(repo))
    response.raise_for_status()
    return dict(response.json())


def download_mb(repo: str, downloads: Downloads) -> float:
    """Return the size of the model's download, or 0 if the repository has no weights for PyTorch."""
    with _hub_access(repo, downloads):
        sizes = _files_to_download(repo)
    return sum(sizes.values()) / 1e6 if any(name.endswith(WEIGHTS) for name in sizes) else 0


def read_config(repo: str, downloads: Downloads) -> dict[str, Any]:
    """Return config.json, or a pipeline's index. It writes nothing, so a dry run may call it."""
    if folder := _cached_folder(repo):
        return read_model_config(folder)
    with _hub_access(repo, downloads):
        return _remote_json(repo, PIPELINE_INDEX if PIPELINE_INDEX in _files_to_download(repo) else "config.json")


def fetch(repo: str, downloads: Downloads, needs: Sequence[str] = (), weights: bool = True) -> Path:
    """Return the model's folder, downloading what the cache lacks. See `cached_snapshot` for the last two arguments."""
    if not (folder := cached_snapshot(repo, needs, weights)):
        return _download(repo, downloads, needs, weights)
    # Without a tokenizer.json, only the hub can tell which files a tokenizer has. It is asked once for each copy.
    if TOKENIZER in needs and not (folder / "tokenizer.json").exists():
        with suppress(Skip, MachineError):
            cached_folder("hub", folder, lambda _: _download(repo, downloads, needs, weights))
    return cached_snapshot(repo, needs, weights) or folder


def _download(repo: str, downloads: Downloads, needs: Sequence[str], weights: bool) -> Path:
    with _hub_access(repo, downloads):
        from huggingface_hub import hf_hub_download, snapshot_download

        names = [name for name in _files_to_download(repo, needs) if weights or not name.endswith(WEIGHTS)]
        folder = Path(str(snapshot_download(repo, allow_patterns=names, etag_timeout=TIMEOUT_S)))
        for file in truncated_files(folder) if weights else []:
            hf_hub_download(repo, file.relative_to(folder).as_posix(), force_download=True, etag_timeout=TIMEOUT_S)
        return folder
