"""Finds and downloads files that do not come from the hub: the reference photo and clip, and some models' weights."""

import os
import tomllib
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from veribench.core.common.cache import cache_dir
from veribench.core.common.errors import Skip, SkipModel
from veribench.core.common.files import sha256, user_path
from veribench.core.schema import Downloads
from veribench.utils.config import DATA, ModelInfo, registry

RANDOM_WEIGHTS_HINT = "--weights random measures the architecture without them"


def download(url: str, target: Path, digest_prefix: str = "") -> None:
    """Download a URL to `target`, or raise Skip.

    The file appears only once it is complete and its SHA-256 starts with `digest_prefix`.
    """
    import requests

    partial = target.with_name(f"{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with requests.get(url, stream=True, timeout=(5, 60)) as response, partial.open("wb") as file:
            response.raise_for_status()
            for chunk in response.iter_content(1 << 20):
                file.write(chunk)
        if not sha256(partial).startswith(digest_prefix):
            raise Skip(f"{url} arrived with the wrong checksum")
        partial.replace(target)
    except OSError as error:  # The exceptions of `requests` are OSErrors too.
        raise Skip(f"{url} could not be downloaded ({error.strerror or type(error).__name__})") from error
    finally:
        partial.unlink(missing_ok=True)


def _asset_paths(name: str) -> list[Path]:
    """Return the paths at which an asset may be. A download goes to the last of them."""
    chosen = os.environ.get("VERIBENCH_DATA")
    folders = [user_path(chosen).absolute()] if chosen else []
    return [folder / name for folder in [*folders, DATA, cache_dir() / "assets"]]


def torch_checkpoint(name: str) -> Path:
    """Return the path at which torchvision keeps a weights file, without importing torch."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "torch"
    return user_path(os.environ.get("TORCH_HOME") or default) / "hub" / "checkpoints" / name


def download_refusal(name: str, downloads: Downloads) -> str | None:
    """Return why --downloads forbids a file from outside the hub, or None if it is allowed."""
    if downloads == "all":
        return None
    return f"{name} is not in the cache, and --downloads {downloads} rules out its source"


def weights_path(model: ModelInfo) -> Path:
    """Return where the weights of a model from outside the hub are, or will be downloaded to."""
    assert model.file
    if registry().loaders[model.loader].keeps_weights_in_torch_hub:
        return torch_checkpoint(model.file)
    places = _asset_paths(model.file)
    return next((path for path in places if path.is_file()), places[-1])


def fetch_weights(url: str, path: Path, downloads: Downloads) -> None:
    """Download the weights unless they are at `path` already. Raise SkipModel if that is not possible."""
    try:
        if not path.is_file():
            if why := download_refusal(path.name, downloads):
                raise Skip(why)
            download(url, path)
    except Skip as why:
        raise SkipModel(f"{why}. {RANDOM_WEIGHTS_HINT}") from why


@dataclass(frozen=True)
class ReferencePhoto:
    """A reference photo, with the answers that a correct model gives for it."""

    path: Path
    sha256: str
    imagenet_names: list[str]
    animal: str
    box: list[float]  # left, top, right, bottom, as fractions of the photo


def _photo(name: str, path: Path) -> ReferencePhoto:
    facts = _manifest()[name]
    return ReferencePhoto(path, **{key: facts[key] for key in ReferencePhoto.__annotations__ if key != "path"})


def reference_clip() -> tuple[Path, str]:
    """Return the path of a few seconds of English speech, and its transcript."""
    facts = _manifest()["speech"]
    return DATA / facts["file"], facts["transcript"]


def _manifest() -> dict[str, dict[str, Any]]:
    return tomllib.loads((DATA / "assets.toml").read_text(encoding="utf-8"))


def find_dog_photo() -> Path | None:
    """Return the path of the dog photo, if a copy with the right checksum is on this machine."""
    checksum = _manifest()["dog"]["sha256"]
    return next((path for path in _asset_paths("dog.jpg") if path.is_file() and sha256(path) == checksum), None)


def reference_photo(downloads: Downloads) -> ReferencePhoto:
    """Return the dog photo, downloading it if that is allowed, or else the cat photo that Veribench includes."""
    if downloads == "all" and not find_dog_photo():
        dog = _manifest()["dog"]
        try:
            download(dog["url"], _asset_paths("dog.jpg")[-1], dog["sha256"])
        except Skip as why:
            print(f"Using the cat photo: {why}")
    if path := find_dog_photo():
        return _photo("dog", path)
    return _photo("cat", DATA / _manifest()["cat"]["file"])
