"""Models from Hugging Face. A complete copy in its cache is used without asking the network."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from veribench.core.common.cache import cached_folder
from veribench.core.common.errors import MachineTrouble, Skip, UsageError, suggestion
from veribench.core.schema import Downloads
from veribench.utils.models.hub_files import PIPELINE_INDEX as PIPELINE_INDEX
from veribench.utils.models.hub_files import WEIGHTS, is_whole, truncated, wanted
from veribench.utils.models.hub_files import config_in as config_in
from veribench.utils.models.hub_files import is_as_long_as_it_says as is_as_long_as_it_says
from veribench.utils.models.hub_files import pipeline_parts as pipeline_parts
from veribench.utils.models.hub_files import weight_files as weight_files

PATIENCE_S = 10
TOKENIZER = "tokenizer*"  # as a need, it stands for the files of any tokenizer
OLDER_TOKENIZERS = ("vocab*", "*.model", "*.spm", "*.tokenizer")


def is_repo_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII))


def gated_message(repo: str) -> str:
    return f"{repo} is gated: request access at https://huggingface.co/{repo}, then run `hf auth login`"


def has_token() -> bool:
    from huggingface_hub import get_token

    return get_token() is not None


def _cached_folder(repo: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(repo, name) for name in ("config.json", PIPELINE_INDEX))
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def cached(repo: str, needs: Sequence[str] = (), weights: bool = True) -> Path | None:
    """The cached copy, if it has its weights and a file for each pattern in `needs`."""
    folder = _cached_folder(repo)
    if folder and all(_has(folder, pattern) for pattern in needs) and (not weights or is_whole(folder)):
        return folder
    return None


def _has(folder: Path, pattern: str) -> bool:
    return any(any(folder.glob(each)) for each in (pattern, *(OLDER_TOKENIZERS if pattern == TOKENIZER else ())))


def check_allowed(repo: str, downloads: Downloads) -> None:
    """For a model that is not in the cache."""
    if downloads == "none":
        raise Skip(f"{repo} is not in the cache, and downloads are off (--downloads none)")


@contextmanager
def _reaching(repo: str, downloads: Downloads) -> Iterator[None]:
    """Turns the many ways of not getting a model into one SKIP."""
    check_allowed(repo, downloads)
    from huggingface_hub import constants, errors

    # For our own requests only: the environment is the caller's.
    earlier, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
    try:
        yield
    except Skip:
        raise
    except errors.GatedRepoError as error:
        raise Skip(gated_message(repo)) from error
    except errors.RepositoryNotFoundError as error:
        raise Skip(f"{repo} does not exist on Hugging Face, or is private (`hf auth login`)") from error
    except Exception as error:  # the hub's HTTP library, and so its exceptions, vary by version
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"HTTP {status}" if status else getattr(error, "strerror", None) or type(error).__name__
        raise Skip(f"{repo} could not be downloaded ({cause})") from error
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = earlier


def _listing(repo: str, folder: str | None = None) -> dict[str, int]:
    """Each file's size: in the whole repository, or directly in one folder."""
    from huggingface_hub import HfApi

    api = HfApi()
    api.model_info(repo, timeout=PATIENCE_S)  # fails at once where the calls below would retry for minutes
    entries = api.list_repo_tree(repo, folder or None, recursive=folder is None)
    return {entry.path: entry.size for entry in entries if hasattr(entry, "size")}


def files_ending(repo: str, endings: tuple[str, ...], downloads: Downloads) -> list[str]:
    with _reaching(repo, downloads):
        return sorted((name for name in _listing(repo) if name.endswith(endings)), key=lambda name: (len(name), name))


def repo_of(path: Path) -> str | None:
    """The repository that a file in the hub's cache came from."""
    found = re.search(r"/models--([^/]+?)--([^/]+)/snapshots/", path.as_posix())
    return f"{found[1]}/{found[2]}" if found else None


def cached_file(repo: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    return Path(found) if isinstance(found := try_to_load_from_cache(repo, name), str) else None


def parts_of_file(repo: str, name: str, downloads: Downloads) -> dict[str, int]:
    """One file and those beside it that hold its weights, each with its size."""
    with _reaching(repo, downloads):
        sizes = _listing(repo, name.rpartition("/")[0])
    if name not in sizes:
        raise UsageError(f"{repo} has no file {name}.{suggestion(name, sizes)}")
    stem = name.rpartition(".")[0]
    return {
        each: size for each, size in sizes.items() if each.startswith(name) or each in (f"{stem}.bin", f"{stem}.data")
    }


def fetch_file(repo: str, name: str, downloads: Downloads) -> Path:
    # The model comes last, so that finding it in the cache means that its weights are there too.
    names = sorted(parts_of_file(repo, name, downloads), key=name.__eq__)
    with _reaching(repo, downloads):
        from huggingface_hub import hf_hub_download

        return Path([hf_hub_download(repo, each, etag_timeout=PATIENCE_S) for each in names][-1])


def _files(repo: str, needs: Sequence[str] = ()) -> dict[str, int]:
    sizes = _listing(repo)
    if PIPELINE_INDEX in sizes:  # some repositories also hold folders for other programs
        parts = {PIPELINE_INDEX, *pipeline_parts(_remote_json(repo, PIPELINE_INDEX))}
        sizes = {name: size for name, size in sizes.items() if name.partition("/")[0] in parts}
    names = wanted(list(sizes)) + [name for name in sizes if any("/" in n and fnmatch(name, n) for n in needs)]
    return {name: sizes[name] for name in names}


def _remote_json(repo: str, name: str) -> dict[str, Any]:
    import requests
    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    response = requests.get(hf_hub_url(repo, name), headers=build_hf_headers(), timeout=PATIENCE_S)
    if response.headers.get("X-Error-Code") == "GatedRepo":
        raise Skip(gated_message(repo))
    response.raise_for_status()
    return dict(response.json())


def download_mb(repo: str, downloads: Downloads) -> float:
    """0 for a repository without weights for torch."""
    with _reaching(repo, downloads):
        sizes = _files(repo)
    return sum(sizes.values()) / 1e6 if any(name.endswith(WEIGHTS) for name in sizes) else 0


def read_config(repo: str, downloads: Downloads) -> dict[str, Any]:
    """config.json, or a pipeline's index. Writes nothing, so a dry run may call it."""
    if folder := _cached_folder(repo):
        return config_in(folder)
    with _reaching(repo, downloads):
        return _remote_json(repo, PIPELINE_INDEX if PIPELINE_INDEX in _files(repo) else "config.json")


def fetch(repo: str, downloads: Downloads, needs: Sequence[str] = (), weights: bool = True) -> Path:
    if not (folder := cached(repo, needs, weights)):
        return _download(repo, downloads, needs, weights)
    # Without a tokenizer.json, only the hub can tell which files a tokenizer has. It is asked once for each copy.
    if TOKENIZER in needs and not (folder / "tokenizer.json").exists():
        with suppress(Skip, MachineTrouble):
            cached_folder("hub", folder, lambda _: _download(repo, downloads, needs, weights))
    return cached(repo, needs, weights) or folder


def _download(repo: str, downloads: Downloads, needs: Sequence[str], weights: bool) -> Path:
    with _reaching(repo, downloads):
        from huggingface_hub import hf_hub_download, snapshot_download

        names = [name for name in _files(repo, needs) if weights or not name.endswith(WEIGHTS)]
        folder = Path(str(snapshot_download(repo, allow_patterns=names, etag_timeout=PATIENCE_S)))
        for file in truncated(folder) if weights else []:
            hf_hub_download(repo, file.relative_to(folder).as_posix(), force_download=True, etag_timeout=PATIENCE_S)
        return folder
