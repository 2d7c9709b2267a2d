"""Finds the user's files that a cell depends on, without running any of them."""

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
from veribench.utils.models import hub_files
from veribench.utils.models.file_kinds import file_endings
from veribench.utils.models.scripts import MAX_FILES
from veribench.utils.options.script_args import split_words

OTHER_MODEL_ENDINGS = (".bin", ".ckpt", ".engine", ".h5", ".keras", ".npy", ".npz", ".ort", ".pkl", ".tflite")
MAX_FOLDER_DEPTH = 2  # how many strings may be joined as folders before a file's name


@dataclass(frozen=True)
class UserFiles:
    """The user's files that one cell depends on."""

    read: list[str]  # the model, the code and the data
    mentioned: list[str]  # model files that the code or its arguments mention


def user_files_of(spec: Spec, model: ModelInfo) -> UserFiles:
    """Return the files that a cell reads, and the model files that the user's code or its arguments mention."""
    code: dict[Path, ast.Module] = {}
    if spec.script:
        code |= _with_imports(Path(spec.script), Path(spec.script).parent)
    for source in (spec.variant_source, spec.architecture, None if spec.script or model.path else spec.source):
        location = (source or "").rpartition(":")[0]
        if location.endswith(".py"):
            code |= _with_imports(Path(location), Path(location).parent)
        elif location:
            for file in _module_files(Path.cwd(), location.split(".")):
                code |= _with_imports(file, Path.cwd())
    read = [*_model_files(model), *code, *(Path(input_.file) for input_ in spec.inputs if input_.file)]
    read += files_in_server_args(spec)
    strings = [*spec.script_args, *map(str, spec.kwargs.values()), spec.source if spec.script else ""]
    strings += [
        node.value
        for tree in code.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    base_folders = [Path.cwd(), *(folder for file in code for folder in file.parents[:2])]
    mentioned = _mentioned_models(strings, base_folders) if code else []
    return UserFiles(
        list(map(str, dict.fromkeys(read))), [str(file) for file in dict.fromkeys(mentioned) if file not in read]
    )


def files_in_server_args(spec: Spec) -> list[Path]:
    """Return the files that --server-args names, such as a draft model or adapters in `a.gguf:0.5,b.gguf:1`."""
    words = split_words(spec.server_args or "", "--server-args")
    return [Path(name).absolute() for name in dict.fromkeys(name for word in words for name in files_in_word(word))]


def files_in_word(word: str) -> list[str]:
    """Return the files that one argument of a server names, as they are written in it."""
    names = (re.sub(r":-?[\d.]+$", "", part) for part in word.split(","))
    return [word] if os.path.isfile(word) else list(filter(os.path.isfile, names))


def paths_read(specs: Iterable[Spec]) -> Iterator[Path]:
    """Yield the user's files and folders that these cells read: models, code, inputs and data."""
    fields = {"source", "reference", "script", "script_args", "variant_source", "architecture", "inputs", "kwargs"}
    for spec in {
        spec.model_dump_json(include={*fields, "server_args", "data", "calibration"}): spec for spec in specs
    }.values():
        path = spec.source if os.path.isabs(spec.source) and os.path.exists(spec.source) else None
        files = user_files_of(spec, ModelInfo(label=spec.model, source=spec.source, use_case="", loader="", path=path))
        data = [data_set.path for data_set in (spec.data, spec.calibration) if data_set]
        for name in [path, spec.reference, *data, *files.read, *files.mentioned]:
            if name and os.path.isabs(name):
                yield Path(name)


def _model_files(model: ModelInfo) -> list[Path]:
    if not model.path:
        return []
    if not (path := Path(model.path)).is_dir():
        return [path, *map(Path, model.sidecars)]
    return [*hub_files.weight_files(path), *path.glob("*config.json"), *path.glob("*/config.json")]


def _mentioned_models(strings: Iterable[str], base_folders: Iterable[Path]) -> list[Path]:
    """Return the model files that these strings name, relative to any of the folders.

    Code builds a path from pieces, as in `HERE / "models" / f"{name}.onnx"`, so the strings are also tried in
    combination.
    """
    endings = tuple({*file_endings(), *OTHER_MODEL_ENDINGS} - {".json", ".xml"})  # Those are as likely to be reports.
    whole = {os.path.expanduser(text.rpartition("=")[2]) for text in strings if len(text) < 1000 and text.isprintable()}
    pieces = sorted(filter(None, whole | {text.strip("/") for text in whole}))
    names = [piece for piece in pieces if piece.lower().endswith(endings)]
    names += [piece + name for name in names if name in endings for piece in pieces]
    folders = dict.fromkeys(base_folders) if names else {}
    for _ in range(MAX_FOLDER_DEPTH):
        folders |= dict.fromkeys(map(Path, _existing_paths(folders, pieces, os.path.isdir)))
    return list(map(Path, _existing_paths(folders, names, os.path.isfile)))


def _existing_paths(folders: Iterable[Path], names: list[str], exists: Callable[[str], bool]) -> Iterator[str]:
    """Yield each path of a folder and a name for which `exists` is true.

    Large code has thousands of strings, so only names that begin with one of the folder's entries are tried.
    """
    by_start = defaultdict(list)
    for name in names:
        by_start["" if os.path.isabs(name) else re.split(r"[/\\]", name)[0]].append(name)
    for folder in folders:
        with contextlib.suppress(OSError):
            for start in sorted(by_start.keys() & {"", ".", "..", *os.listdir(folder)}):
                yield from filter(exists, (os.path.normpath(os.path.join(folder, name)) for name in by_start[start]))


def _with_imports(file: Path, root: Path) -> dict[Path, ast.Module]:
    """Return the syntax trees of a file and of whatever it imports from under `root`."""
    trees: dict[Path, ast.Module] = {}
    pending = [file]
    while pending and len(trees) < MAX_FILES:
        if (current := pending.pop()) not in trees:
            try:
                trees[current] = ast.parse(current.read_bytes())
            except (OSError, SyntaxError, ValueError):
                continue  # The worker will report it, with a traceback.
            pending += _imported_files(trees[current], current, root)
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
    """Yield the file of a dotted module name, and those of the packages on the way to it."""
    for part in parts:
        yield from filter(os.path.isfile, [folder / f"{part}.py", folder / part / "__init__.py"])
        folder /= part
