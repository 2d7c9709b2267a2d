"""Models and inputs that a program holds in memory, written to files for the workers."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from veribench.benchmarks.pytorch.files import LIVE_SUFFIX
from veribench.core.common.errors import UsageError
from veribench.utils.models.user_code import users_files


class LiveObjects:
    """Turns them into the settings that name their files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._count = 0
        self.models: list[str] = []

    def settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        found = dict(given)
        if isinstance(found.get("models"), list | tuple):
            found["models"] = list(map(self._entry, found["models"]))
        models = found.get("model")
        models = list(models) if isinstance(models, list | tuple) else [models]
        if any(map(_is_a_model, models)):
            del found["model"]
            found["models"] = [*found.get("models", []), *map(self._entry, models)]
        if "inputs" in found:
            found["inputs"] = self._inputs(found["inputs"])
        return found

    def _entry(self, entry: Any) -> Any:
        entry = dict(entry) if isinstance(entry, Mapping) else {"model": entry}
        if _is_a_model(model := entry.get("model")):
            model = getattr(model, "_orig_mod", model)  # `--variant compile` compiles it again
            entry = (
                {"name": getattr(model, "original_name", type(model).__name__)} | entry | {"model": self._saved(model)}
            )
        return entry | ({"inputs": self._inputs(entry["inputs"])} if "inputs" in entry else {})

    def _path(self, suffix: str) -> Path:
        self._count += 1
        return self._folder / f"{self._count}{suffix}"

    def _saved(self, model: Any) -> str:
        import cloudpickle
        import torch

        try:
            if isinstance(model, torch.export.ExportedProgram):
                torch.export.save(model, path := self._path(".pt2"))
            elif isinstance(model, torch.jit.ScriptModule):
                torch.jit.save(model, path := self._path(".pt"))
            else:
                with _users_code_by_value():
                    torch.save(model, path := self._path(LIVE_SUFFIX), pickle_module=cloudpickle)
        except Exception as error:  # pickling runs the object's own code
            raise UsageError(f"the {type(model).__name__} cannot be copied to a worker: {error}") from error
        self.models.append(str(path))
        return str(path)

    def _inputs(self, given: Any) -> Any:
        if _is_an_array(given):
            return [self._input(given)]
        if isinstance(given, Mapping):
            return {name: self._input(each) for name, each in given.items()}
        return list(map(self._input, given)) if isinstance(given, list | tuple) else given

    def _input(self, given: Any) -> Any:
        if given is None:
            raise UsageError("None cannot be an input. Leave it out, and give the others by name in a dict.")
        if isinstance(given, int | float):
            return {"shape": [], "value": given, "dtype": {bool: "bool", int: "int64"}.get(type(given), "float32")}
        is_a_list = isinstance(given, list | tuple) and bool(given) and all(map(_is_an_array, given))
        if not is_a_list and not _is_an_array(given):
            return given
        from veribench.core.worker.arrays import to_numpy

        import numpy as np

        if is_a_list and len({tuple(each.shape) for each in given}) > 1:
            raise UsageError("the tensors of a list in `inputs` must have one shape.")
        array = np.stack(list(map(to_numpy, given))) if is_a_list else to_numpy(given)
        np.save(path := self._path(".npy"), array, allow_pickle=False)
        # NumPy's float64 is only its default, where a tensor's type is meant.
        kind = str((given[0] if is_a_list else given).dtype)
        dtype = {"dtype": kind} if kind.startswith("torch.") and "float" in kind and kind != "torch.float32" else {}
        return {"file": str(path), "shape": list(array.shape), "as_list": is_a_list or None} | dtype


def _is_a_model(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.nn.Module | torch.export.ExportedProgram))


def _is_an_array(value: Any) -> bool:
    return hasattr(type(value), "__array__")


@contextlib.contextmanager
def _users_code_by_value() -> Iterator[None]:
    """A notebook's classes always are. Nor could a worker import what the caller found through its own sys.path."""
    import cloudpickle

    files, installed = set(map(str, users_files())), metadata.packages_distributions()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if getattr(module, "__dict__", {}).get("__file__") in files
        and name == module.__name__
        and name.partition(".")[0] not in {*installed, "veribench", *cloudpickle.list_registry_pickle_by_value()}
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
