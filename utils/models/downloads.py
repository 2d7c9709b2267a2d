"""Files that do not come from the hub: the reference photo, and weights from their makers' sites."""

import os
import tomllib
import uuid
from dataclasses import dataclass
from pathlib import Path

from veribench.core.common.cache import cache_dir
from veribench.core.common.errors import Skip, Unavailable
from veribench.core.common.files import sha256, user_path
from veribench.core.schema import Downloads
from veribench.utils.config import DATA, ModelInfo, registry

RANDOM_WEIGHTS_HINT = "--weights random measures the architecture without them"


def download(url: str, target: Path, digest_prefix: str = "") -> None:
    """`target` appears only once it is whole and its SHA-256 starts with `digest_prefix`."""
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
    except OSError as error:  # requests' exceptions are among these
        raise Skip(f"{url} could not be downloaded ({error.strerror or type(error).__name__})") from error
    finally:
        partial.unlink(missing_ok=True)


def search_path(name: str) -> list[Path]:
    """Where an asset may lie. Downloads go to the last."""
    chosen = os.environ.get("VERIBENCH_DATA")
    folders = [user_path(chosen).absolute()] if chosen else []
    return [folder / name for folder in [*folders, DATA, cache_dir() / "assets"]]


def torch_checkpoint(name: str) -> Path:
    """Where torchvision keeps its weights, worked out without importing torch."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "torch"
    return user_path(os.environ.get("TORCH_HOME") or default) / "hub" / "checkpoints" / name


def refusal(name: str, downloads: Downloads) -> str | None:
    """Why a file from outside the hub may not be downloaded, if it may not."""
    return (
        None if downloads == "all" else f"{name} is not in the cache, and --downloads {downloads} rules out its source"
    )


def weights_path(model: ModelInfo) -> Path:
    """Where the file of a model from outside the hub is, or will be."""
    assert model.file
    if registry().loaders[model.loader].keeps_weights_in_torch_hub:
        return torch_checkpoint(model.file)
    places = search_path(model.file)
    return next((path for path in places if path.is_file()), places[-1])


def fetch_weights(url: str, path: Path, downloads: Downloads) -> None:
    try:
        if not path.is_file():
            if why := refusal(path.name, downloads):
                raise Skip(why)
            download(url, path)
    except Skip as why:
        raise Unavailable(f"{why}. {RANDOM_WEIGHTS_HINT}") from why


@dataclass(frozen=True)
class Photo:
    path: Path
    sha256: str
    imagenet_names: list[str]
    animal: str
    box: list[float]  # left, top, right, bottom, as fractions of the photo


def _photo(name: str, path: Path) -> Photo:
    facts = _manifest()[name]
    return Photo(path, **{key: facts[key] for key in Photo.__annotations__ if key != "path"})


def reference_clip() -> tuple[Path, str]:
    """A few seconds of English speech, and its words."""
    facts = _manifest()["speech"]
    return DATA / facts["file"], facts["transcript"]


def _manifest() -> dict[str, dict]:  # type: ignore[type-arg]
    return tomllib.loads((DATA / "assets.toml").read_text(encoding="utf-8"))


def local_dog() -> Path | None:
    wanted = _manifest()["dog"]["sha256"]
    return next((path for path in search_path("dog.jpg") if path.is_file() and sha256(path) == wanted), None)


def reference_photo(downloads: Downloads) -> Photo:
    """The dog, or else the cat that comes with Veribench."""
    if downloads == "all" and not local_dog():
        dog = _manifest()["dog"]
        try:
            download(dog["url"], search_path("dog.jpg")[-1], dog["sha256"])
        except Skip as why:
            print(f"Using the cat photo: {why}")
    if path := local_dog():
        return _photo("dog", path)
    return _photo("cat", DATA / _manifest()["cat"]["file"])
