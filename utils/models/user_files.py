"""The user's files that a cell rests on, found without running any of them."""

import ast
import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from veribench.core.schema import Spec
from veribench.utils.config import ModelInfo
from veribench.utils.models import hub
from veribench.utils.models.file_kinds import file_endings
from veribench.utils.models.scripts import MAX_FILES

OTHER_WEIGHTS = (".bin", ".ckpt", ".engine", ".h5", ".keras", ".npy", ".npz", ".ort", ".pkl", ".tflite")
FOLDER_PIECES = 2


@dataclass(frozen=True)
class OwnFiles:
    read: list[str]  # the model, the code and the data
    named: list[str]  # model files that the code or its arguments mention


def own_files(spec: Spec, model: ModelInfo) -> OwnFiles:
    code: dict[Path, ast.Module] = {}
    if spec.script:
        code |= _with_imports(Path(spec.script), Path(spec.script).parent)
    for source in (spec.variant_source, spec.architecture, None if spec.script or model.path else spec.source):
        place = (source or "").rpartition(":")[0]
        if place.endswith(".py"):
            code |= _with_imports(Path(place), Path(place).parent)
        elif place:
            for file in _module_files(Path.cwd(), place.split(".")):
                code |= _with_imports(file, Path.cwd())
    read = [*_model_files(model), *code, *(Path(each.file) for each in spec.inputs if each.file)]
    mentioned = [*spec.script_args, *map(str, spec.kwargs.values()), spec.source if spec.script else ""]
    mentioned += [
        node.value
        for tree in code.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    homes = [Path.cwd(), *(folder for file in code for folder in file.parents[:2])]
    named = _models_among(mentioned, homes) if code else []
    return OwnFiles(
        list(map(str, dict.fromkeys(read))), [str(file) for file in dict.fromkeys(named) if file not in read]
    )


def paths_read(specs: Iterable[Spec]) -> Iterator[Path]:
    """Yield the user's files and folders that these cells read: models, code, inputs and data."""
    fields = {"source", "reference", "script", "script_args", "variant_source", "architecture", "inputs", "kwargs"}
    for spec in {spec.model_dump_json(include={*fields, "data", "calibration"}): spec for spec in specs}.values():
        path = spec.source if os.path.isabs(spec.source) and os.path.exists(spec.source) else None
        files = own_files(spec, ModelInfo(label=spec.model, source=spec.source, use_case="", loader="", path=path))
        data = [each.path for each in (spec.data, spec.calibration) if each]
        for name in [path, spec.reference, *data, *files.read, *files.named]:
            if name and os.path.isabs(name):
                yield Path(name)


def _model_files(model: ModelInfo) -> list[Path]:
    if not model.path:
        return []
    if not (path := Path(model.path)).is_dir():
        return [path, *map(Path, model.sidecars)]
    return [*hub.weight_files(path), *path.glob("*config.json"), *path.glob("*/config.json")]


def _models_among(words: Iterable[str], homes: Iterable[Path]) -> list[Path]:
    """Code builds a path from pieces, as in `HERE / "models" / f"{name}.onnx"`, so the words are tried together."""
    endings = tuple({*file_endings(), *OTHER_WEIGHTS} - {".json", ".xml"})  # those are as likely to be a report
    whole = {os.path.expanduser(word.rpartition("=")[2]) for word in words if len(word) < 1000 and word.isprintable()}
    pieces = sorted(filter(None, whole | {word.strip("/") for word in whole}))
    names = [piece for piece in pieces if piece.lower().endswith(endings)]
    names += [piece + name for name in names if name in endings for piece in pieces]
    folders = dict.fromkeys(homes) if names else {}
    for _ in range(FOLDER_PIECES):
        folders |= dict.fromkeys(map(Path, _existing(folders, pieces, os.path.isdir)))
    return list(map(Path, _existing(folders, names, os.path.isfile)))


def _existing(folders: Iterable[Path], names: list[str], exists: Callable[[str], bool]) -> Iterator[str]:
    """Large code has thousands of strings, so only those that begin with one of a folder's entries are tried."""
    by_start = defaultdict(list)
    for name in names:
        by_start["" if os.path.isabs(name) else re.split(r"[/\\]", name)[0]].append(name)
    for folder in folders:
        with contextlib.suppress(OSError):
            for start in sorted(by_start.keys() & {"", ".", "..", *os.listdir(folder)}):
                yield from filter(exists, (os.path.normpath(os.path.join(folder, name)) for name in by_start[start]))


def _with_imports(file: Path, root: Path) -> dict[Path, ast.Module]:
    """The file, and whatever it imports from under `root`."""
    trees: dict[Path, ast.Module] = {}
    wanted = [file]
    while wanted and len(trees) < MAX_FILES:
        if (current := wanted.pop()) not in trees:
            try:
                trees[current] = ast.parse(current.read_bytes())
            except (OSError, SyntaxError, ValueError):
                continue  # the worker will report it, with a traceback
            wanted += _imported_files(trees[current], current, root)
    return trees


def _imported_files(tree: ast.Module, file: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(root, alias.name.split("."))
        elif isinstance(node, ast.ImportFrom) and node.level <= len(file.parents):
            start = file.parents[node.level - 1] if node.level else root
            for alias in node.names:
                yield from _module_files(start, [*filter(None, (node.module or "").split(".")), alias.name])


def _module_files(folder: Path, parts: list[str]) -> Iterator[Path]:
    """Those of a dotted name, and of the packages on the way to it."""
    for part in parts:
        yield from filter(os.path.isfile, [folder / f"{part}.py", folder / part / "__init__.py"])
        folder /= part
