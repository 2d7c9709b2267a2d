"""Saves the models and inputs that a caller of the Python API holds in memory, so that workers can load them."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from veribench.benchmarks.pytorch.files import LIVE_SUFFIX
from veribench.core.common.errors import UsageError
from veribench.utils.models.user_code import loaded_user_files


class LiveObjects:
    """Saves in-memory models, tensors and arrays as files in one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._count = 0
        self.models: list[str] = []  # the paths of the models that were saved

    def settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the API's settings with each in-memory model or input replaced by the path of a saved copy."""
        settings = dict(given)
        if isinstance(settings.get("models"), list | tuple):
            settings["models"] = list(map(self._model_entry, settings["models"]))
        models = settings.get("model")
        models = list(models) if isinstance(models, list | tuple) else [models]
        if any(map(_is_a_model, models)):
            del settings["model"]
            settings["models"] = [*settings.get("models", []), *map(self._model_entry, models)]
        if "inputs" in settings:
            settings["inputs"] = self._save_inputs(settings["inputs"])
        return settings

    def _model_entry(self, entry: Any) -> Any:
        """Return one item of `models` as a dict, with its model and its inputs saved."""
        entry = dict(entry) if isinstance(entry, Mapping) else {"model": entry}
        model = entry.get("model")
        if _is_a_model(model):
            model = getattr(model, "_orig_mod", model)  # unwraps torch.compile; `--variant compile` compiles it again
            entry.setdefault("name", getattr(model, "original_name", type(model).__name__))
            entry["model"] = self._save_model(model)
        if "inputs" in entry:
            entry["inputs"] = self._save_inputs(entry["inputs"])
        return entry

    def _new_path(self, suffix: str) -> Path:
        self._count += 1
        return self._folder / f"{self._count}{suffix}"

    def _save_model(self, model: Any) -> str:
        import cloudpickle
        import torch

        try:
            if isinstance(model, torch.export.ExportedProgram):
                path = self._new_path(".pt2")
                torch.export.save(model, path)
            elif isinstance(model, torch.jit.ScriptModule):
                path = self._new_path(".pt")
                torch.jit.save(model, path)
            else:
                path = self._new_path(LIVE_SUFFIX)
                with _users_code_by_value():
                    torch.save(model, path, pickle_module=cloudpickle)
        except Exception as error:  # pickling runs the object's own code
            raise UsageError(f"the {type(model).__name__} cannot be copied to a worker: {error}") from error
        self.models.append(str(path))
        return str(path)

    def _save_inputs(self, given: Any) -> Any:
        if _is_an_array(given):
            return [self._save_input(given)]
        if isinstance(given, Mapping):
            return {name: self._save_input(value) for name, value in given.items()}
        return list(map(self._save_input, given)) if isinstance(given, list | tuple) else given

    def _save_input(self, given: Any) -> Any:
        """Return the description of one input, after saving it if it is an array or a list of arrays."""
        if given is None:
            raise UsageError("None cannot be an input. Leave it out, and give the others by name in a dict.")
        if isinstance(given, int | float):
            return {"shape": [], "value": given, "dtype": {bool: "bool", int: "int64"}.get(type(given), "float32")}
        is_a_list = isinstance(given, list | tuple) and bool(given) and all(map(_is_an_array, given))
        if not is_a_list and not _is_an_array(given):
            return given
        from veribench.core.worker.arrays import to_numpy

        import numpy as np

        if is_a_list and len({tuple(item.shape) for item in given}) > 1:
            raise UsageError("the tensors of a list in `inputs` must have one shape.")
        array = np.stack(list(map(to_numpy, given))) if is_a_list else to_numpy(given)
        path = self._new_path(".npy")
        np.save(path, array, allow_pickle=False)
        # Only a tensor's floating type is kept. An array is float64 just because that is NumPy's default.
        type_name = str((given[0] if is_a_list else given).dtype)
        dtype = (
            {"dtype": type_name}
            if type_name.startswith("torch.") and "float" in type_name and type_name != "torch.float32"
            else {}
        )
        return {"file": str(path), "shape": list(array.shape), "as_list": is_a_list or None} | dtype


def _is_a_model(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.nn.Module | torch.export.ExportedProgram))


def _is_an_array(value: Any) -> bool:
    return hasattr(type(value), "__array__")


@contextlib.contextmanager
def _users_code_by_value() -> Iterator[None]:
    """Make cloudpickle store the code of the user's modules, as it always does for a notebook's classes.

    A worker could not import the modules that the caller found through its own sys.path.
    """
    import cloudpickle

    files, installed = set(map(str, loaded_user_files())), metadata.packages_distributions()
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
