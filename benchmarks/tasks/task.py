"""A task is a model, its inputs and the right answer, apart from the runtime that executes it.

`prepare` runs once and may use torch. What it returns is all that a round needs, so a round on
ONNX Runtime imports no torch.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

from veribench.core.cache import cached_folder, content_digest, versions
from veribench.core.errors import Skip, Unavailable
from veribench.core.harness import Validator
from veribench.core.measure.arrays import arrays
from veribench.core.precision import PRECISIONS
from veribench.core.schema import Spec
from veribench.utils import hub
from veribench.utils.config import ModelInfo
from veribench.utils.downloads import RANDOM_WEIGHTS_HINT

import numpy as np

# Larger batches repeat their rows, which bounds the cost of the reference.
DISTINCT_ROWS = 64
REFERENCE_CHUNK = 8
CALIBRATION_ROWS = 16
LIBRARIES = ("torch", "torchvision", "timm", "transformers", "ultralytics", "pillow")

Arrays = dict[str, np.ndarray]
# The outputs for a batch that starts at another row.
Rerun = Callable[[int], list[np.ndarray]]
_last_built: dict[str, Any] = {}


def model_folder(model: ModelInfo, spec: Spec, needs: tuple[str, ...] = ()) -> Path:
    """The user's own folder, or the hub's copy. For random weights, only the settings."""
    if model.path:
        return Path(model.path)
    assert model.repo
    try:
        return hub.fetch(model.repo, spec.downloads, needs, weights=spec.weights == "pretrained")
    except Skip as why:
        raise Unavailable(f"{why}. {RANDOM_WEIGHTS_HINT}" if spec.weights == "pretrained" else str(why)) from why


def describe_folder(folder: Path, spec: Spec) -> dict[str, Any]:
    settings = [path for path in folder.glob("*") if path.suffix in (".json", ".txt", ".model")]
    facts = {"folder": str(folder), "settings_digest": content_digest(settings)}
    if spec.weights == "random":
        return facts
    files = hub.weight_files(folder)
    if not files:
        raise Skip(f"{folder} holds no weights. {RANDOM_WEIGHTS_HINT}")
    return facts | describe_files(files)


def describe_files(files: list[Path]) -> dict[str, Any]:
    return {
        "weights_digest": content_digest(files),
        "disk_gb": sum(file.stat().st_size for file in files) / 1e9,
    }


class Task:
    version: ClassVar[int] = 1  # raise it when the inputs or the model's wrapping change
    fewest_rows: ClassVar[int] = 1  # that the check needs, whatever the batch size
    by_rows: ClassVar[bool] = True  # every input and output has the batch first, and its rows are independent
    changes_weights = False  # the cell's variant makes another model, as pruning does

    def __init__(self, spec: Spec, params: dict[str, Any], state: dict[str, Any]) -> None:
        self.spec = spec
        self.params = params
        self.state = dict(state)
        self.batch_size = spec.batch_size or 1

    # What a task defines.

    def fetch(self, model: ModelInfo) -> dict[str, Any]:
        """Download what is needed. The JSON returned becomes part of `self.state`."""
        raise NotImplementedError

    def build(self) -> Any:
        """The fp32 torch module. It takes the inputs in order and returns tensors."""
        raise NotImplementedError

    def make_inputs(self, module: Any, rows: int) -> tuple[Arrays, dict[str, Any]]:
        """Inputs with `rows` distinct rows, and facts for `check`, which finds them in `self.state`."""
        raise NotImplementedError

    def check(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        """The known answer. It is not called for random weights."""
        raise NotImplementedError

    # What it may override.

    def finish(self, module: Any) -> Any:
        """Whatever must wait until the weights are in place."""
        return module

    def on_device(self, device: Any, dtype: Any) -> Any:
        return self.module().to(device, dtype)

    def calibration(self) -> Iterator[Arrays]:
        """Batches from which static int8 learns the range of each activation."""
        with np.load(Path(self.state["calibration"]) / "rows.npz") as stored:
            rows = dict(stored)
        for start in range(0, CALIBRATION_ROWS, 4):
            yield {name: array[start : start + 4] for name, array in rows.items()}

    def warnings(self) -> list[str]:
        return []

    def for_parity(self, outputs: list[np.ndarray]) -> list[np.ndarray]:
        return outputs

    # What it gets.

    @property
    def converts(self) -> bool:
        """False for a file that already has the cell's precision."""
        return bool(self.spec.precision != self.state.get("own_precision"))

    def prepare(self, model: ModelInfo) -> dict[str, Any]:
        self.state = {"loader": model.loader} | self.fetch(model)
        self.params = self.params | self.state.get("params", {}) | self.spec.params
        if self.spec.weights == "random":
            folder = cached_folder("random", self.identity(), self._save_random_weights)
            self.state |= {"random": str(folder / "weights.pt")} | describe_files([folder / "weights.pt"])
        key = [self.identity(), self.state.get("inputs_digest"), self._rows()]
        folder = cached_folder("references", key, self._save_reference)
        self.state |= {"reference": str(folder)} | json.loads((folder / "facts.json").read_bytes())
        if self.spec.precision == "int8" and self.by_rows:
            self.state["calibration"] = str(cached_folder("calibration", key[:2], self._save_calibration))
        return self.state

    def identity(self) -> list[Any]:
        """All that decides what the module computes."""
        keys = ("loader", "architecture", "weights_digest", "settings_digest")
        return [
            type(self).__name__,
            self.version,
            [self.state.get(k) for k in keys],
            self.params,
            versions(*LIBRARIES),
        ]

    def module(self) -> Any:
        module = self.build()
        if path := self.state.get("random"):
            import torch

            module.load_state_dict(torch.load(path, weights_only=True, mmap=True), assign=True)
        return self.finish(module.eval())

    def shared_module(self) -> Any:
        """Built once for all the cells that one child prepares. Callers must leave it unchanged."""
        key = json.dumps(self.identity())
        if key not in _last_built:
            _last_built.clear()
            _last_built[key] = self.module()
        return _last_built[key]

    def inputs(self, batch_size: int | None = None, first_row: int = 0) -> Arrays:
        rows = self._load("inputs.npz", batch_size or self.batch_size, first_row)
        return dict(zip(self.state["input_names"], rows, strict=True))

    def validate(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        v.expect_finite("finite", outputs)
        if self.spec.weights == "pretrained":
            self.check(outputs, v, rerun)
        got, wanted = self.for_parity(outputs), self.for_parity(self._load("outputs.npz", self.batch_size))
        # A pruned model is another model: its parity is reported, and the known answer judges it.
        reported_only = self.changes_weights and any(check.level == "known_answer" for check in v.checks)
        loose = self.spec.parity_bound or (PRECISIONS["int8"].parity_bound if self.changes_weights else None)
        v.expect_close("parity", got, wanted, loose)
        if reported_only:
            v.checks.pop()

    def _rows(self) -> int:
        return max(self.fewest_rows, min(self.batch_size, DISTINCT_ROWS))

    def _load(self, name: str, batch_size: int, first_row: int = 0) -> list[np.ndarray]:
        with np.load(Path(self.state["reference"]) / name) as stored:
            found = list(stored.values())
        return [np.resize(rows[first_row:], (batch_size, *rows.shape[1:])) for rows in found] if self.by_rows else found

    def _save_calibration(self, folder: Path) -> None:
        # Not row 0, the one that the known answer is checked on.
        inputs, _ = self.make_inputs(self.shared_module(), CALIBRATION_ROWS + 1)
        np.savez(folder / "rows.npz", **{name: rows[1:] for name, rows in inputs.items()})  # type: ignore[arg-type]

    def _save_reference(self, folder: Path) -> None:
        import torch

        module = self.shared_module()
        inputs, facts = self.make_inputs(module, self._rows())
        chunks = zip(*(torch.from_numpy(rows).split(REFERENCE_CHUNK) for rows in inputs.values()), strict=True)
        with torch.no_grad():
            outputs = [arrays(module(*chunk)) for chunk in chunks]
        np.savez(folder / "inputs.npz", *inputs.values())
        facts["input_names"] = list(inputs)
        np.savez(folder / "outputs.npz", *map(np.concatenate, zip(*outputs, strict=True)))
        facts["parameters"] = sum(parameter.numel() for parameter in module.parameters())
        (folder / "facts.json").write_text(json.dumps(facts))

    def _save_random_weights(self, folder: Path) -> None:
        from veribench.benchmarks.tasks.random_weights import give_signal

        import torch

        torch.manual_seed(0)
        module = self.build().eval()
        inputs, _ = self.make_inputs(module, REFERENCE_CHUNK)
        give_signal(module, [torch.from_numpy(rows) for rows in inputs.values()])
        torch.save(module.state_dict(), folder / "weights.pt")
