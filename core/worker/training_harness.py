"""The harness for training steps."""

import contextlib
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

from veribench.core.worker.arrays import arrays
from veribench.core.worker.base_harness import Harness
from veribench.core.worker.checks import Validator
from veribench.core.worker.loop import Sample

SMALLEST_FALL = 0.001


def _fix_randomness() -> None:
    """The two losses that are compared see the same dropout, so only learning can tell them apart."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


class TrainingHarness(Harness):
    """`run_step` does forward, backward and the optimizer's step on a fixed batch, and returns the loss.

    The loss must be finite and must fall. `validate_result` is optional.
    """

    mode = "training"
    _first_loss: float | None = None

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        """For the forward pass. It does nothing unless the precision is a half type."""
        return self.runtime.autocast()  # type: ignore[attr-defined]

    def optimize(self, optimizer: Any, compute_loss: Callable[[], Any]) -> Any:
        """One whole step, with autocast and, for fp16, loss scaling. Returns the loss."""
        optimizer.zero_grad(set_to_none=True)
        with self.autocast():
            loss = compute_loss()
        self._scaler.scale(loss).backward()
        self._scaler.step(optimizer)
        self._scaler.update()
        return loss.detach()

    @cached_property
    def _scaler(self) -> Any:
        import torch

        # From the usual 65536, the first steps overflow and skip the optimizer, which is less work.
        return torch.GradScaler(self.spec.device_kind, init_scale=256, enabled=self.spec.precision in ("fp16", "mixed"))

    def validate_result(self, model: Any, inputs: Any, output: Any, v: Validator) -> None:
        pass

    def sample(self, model: Any, inputs: Any) -> Sample:
        if self._first_loss is None:
            _fix_randomness()
        return super().sample(model, inputs)

    def check(self, model: Any, inputs: Any, output: Any, v: Validator, final: bool) -> None:
        if v.expect_finite("loss_is_finite", output):
            if final and self._first_loss is not None:
                _fix_randomness()
                first, last = self._first_loss, float(arrays(self.run_step(model, inputs))[0].mean())
                v.expect("loss_falls", last < first - SMALLEST_FALL * abs(first), f"from {first:.4g} to {last:.4g}")
                v.record("first_loss", first)
                v.record("last_loss", last)
            else:
                self._first_loss = float(arrays(output)[0].mean())
        self.validate_result(model, inputs, output, v)
