"""Models from Hugging Face. A complete copy in its cache is used without asking the network."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from veribench.core.errors import Skip, UsageError, suggestion
from veribench.core.schema import Downloads

PATIENCE_S = 10
MAX_HEADER_BYTES = 100_000_000  # of a safetensors file, as its format says
PIPELINE_INDEX = "model_index.json"
_WEIGHTS = (".safetensors", ".bin")
_SETTINGS = (".json", ".txt", ".model", ".jinja", ".tiktoken")
# Second copies of the weights, and what training left behind.
_SURPLUS = re.compile(r"consolidated|training_args|openvino|\.(fp16|bf16|fp32|non_ema|ema)[.-]")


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


def weight_files(folder: Path) -> list[Path]:
    names = [path.relative_to(folder).as_posix() for path in [*folder.glob("*"), *folder.glob("*/*")]]
    return [folder / name for name in _wanted(names) if name.endswith(_WEIGHTS) and (folder / name).is_file()]


def pipeline_parts(index: dict[str, Any]) -> dict[str, list[str]]:
    """Each part's folder, with its library and class. The safety checker is never loaded."""
    parts = {name: part for name, part in index.items() if isinstance(part, list) and part and part[0]}
    return {name: part for name, part in parts.items() if name != "safety_checker"}


def _has_all_weights(folder: Path) -> bool:
    if (folder / PIPELINE_INDEX).is_file():
        folders = [folder / name for name in pipeline_parts(config_in(folder))]
        return all(f.is_dir() and (_has_all_weights(f) or not (f / "config.json").exists()) for f in folders)
    present = {path.name for path in weight_files(folder)}
    shards = [re.search(r"-\d+-of-(\d+)\.", name) for name in present]
    return bool(present) and all(len(present) >= int(shard[1]) for shard in shards if shard)


def _is_whole(folder: Path) -> bool:
    return _has_all_weights(folder) and not _truncated(folder)


def _truncated(folder: Path) -> list[Path]:
    return [file for file in weight_files(folder) if file.suffix == ".safetensors" and not is_as_long_as_it_says(file)]


def is_as_long_as_it_says(file: Path) -> bool:
    with file.open("rb") as opened:
        header_bytes = int.from_bytes(opened.read(8), "little")
        try:
            header = json.loads(opened.read(min(header_bytes, MAX_HEADER_BYTES)))
            data_bytes = max((each["data_offsets"][1] for each in header.values() if "data_offsets" in each), default=0)
        except (ValueError, TypeError, AttributeError):
            return False
    return file.stat().st_size >= 8 + header_bytes + data_bytes


def cached(repo: str, needs: Sequence[str] = (), weights: bool = True) -> Path | None:
    """The cached copy, if it has its weights and a file for each pattern in `needs`."""
    folder = _cached_folder(repo)
    if folder and all(any(folder.glob(pattern)) for pattern in needs) and (not weights or _is_whole(folder)):
        return folder
    return None


def _wanted(names: Sequence[str]) -> list[str]:
    """Settings, and one copy of the weights: safetensors where there are any."""
    depth = int(PIPELINE_INDEX in names)  # a pipeline keeps each part in a folder
    names = [n for n in names if n == PIPELINE_INDEX or (n.count("/") == depth and not _SURPLUS.search(n))]
    safe = {Path(name).parent for name in names if name.endswith(".safetensors")}
    return [n for n in names if n.endswith(_SETTINGS + _WEIGHTS) and not (".bin" in n and Path(n).parent in safe)]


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
    names = _wanted(list(sizes)) + [name for name in sizes if any("/" in n and fnmatch(name, n) for n in needs)]
    if PIPELINE_INDEX in names:  # some repositories also hold folders for other programs
        parts = pipeline_parts(_remote_json(repo, PIPELINE_INDEX))
        names = [name for name in names if name == PIPELINE_INDEX or name.partition("/")[0] in parts]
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
    return sum(sizes.values()) / 1e6 if any(name.endswith(_WEIGHTS) for name in sizes) else 0


def read_config(repo: str, downloads: Downloads) -> dict[str, Any]:
    """config.json, or a pipeline's index. Writes nothing, so a dry run may call it."""
    if folder := _cached_folder(repo):
        return config_in(folder)
    with _reaching(repo, downloads):
        return _remote_json(repo, PIPELINE_INDEX if PIPELINE_INDEX in _files(repo) else "config.json")


def config_in(folder: Path) -> dict[str, Any]:
    index = folder / PIPELINE_INDEX
    return dict(json.loads((index if index.is_file() else folder / "config.json").read_bytes()))


def fetch(repo: str, downloads: Downloads, needs: Sequence[str] = (), weights: bool = True) -> Path:
    if folder := cached(repo, needs, weights):
        return folder
    with _reaching(repo, downloads):
        from huggingface_hub import hf_hub_download, snapshot_download

        names = [name for name in _files(repo, needs) if weights or not name.endswith(_WEIGHTS)]
        folder = Path(str(snapshot_download(repo, allow_patterns=names, etag_timeout=PATIENCE_S)))
        for file in _truncated(folder) if weights else []:
            hf_hub_download(repo, file.relative_to(folder).as_posix(), force_download=True, etag_timeout=PATIENCE_S)
        return folder
