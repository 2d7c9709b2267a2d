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

MIN_RELATIVE_LOSS_DROP = 0.001


def _reset_seed() -> None:
    """Seed PyTorch, so that the first and last loss see the same dropout, and differ only through learning."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


class TrainingHarness(Harness):
    """A harness whose `run_step` does the forward pass, the backward pass and the optimizer's step, and returns the
    loss.

    Every step uses the same batch, and the loss must be finite and must fall. `validate_result` is optional.
    """

    mode = "training"
    _first_loss: float | None = None

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        """Return the autocast context for the forward pass. It does nothing unless the arithmetic is fp16 or bf16."""
        return self.runtime.autocast()  # type: ignore[attr-defined]

    def optimize(self, optimizer: Any, compute_loss: Callable[[], Any]) -> Any:
        """Do one whole training step and return the loss. It applies autocast, and loss scaling for fp16."""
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

        # At the usual scale of 65536, the first steps would overflow and skip the optimizer, and so do less work.
        return torch.GradScaler(
            self.spec.device_kind, init_scale=256, enabled=self.spec.precision_info.compute == "fp16"
        )

    def validate_result(self, model: Any, inputs: Any, output: Any, v: Validator) -> None:
        """Do nothing, since the loss is already checked. Override it to add checks."""

    def sample(self, model: Any, inputs: Any) -> Sample:
        if self._first_loss is None:
            _reset_seed()
        return super().sample(model, inputs)

    def check(self, model: Any, inputs: Any, output: Any, v: Validator, final: bool) -> None:
        """Check that the loss is finite and, on the final call, that it fell. Then call `validate_result`."""
        if v.expect_finite("loss_is_finite", output):
            if final and self._first_loss is not None:
                _reset_seed()
                first, last = self._first_loss, float(arrays(self.run_step(model, inputs))[0].mean())
                v.expect(
                    "loss_falls", last < first - MIN_RELATIVE_LOSS_DROP * abs(first), f"from {first:.4g} to {last:.4g}"
                )
                v.record("first_loss", first)
                v.record("last_loss", last)
            else:
                self._first_loss = float(arrays(output)[0].mean())
        self.validate_result(model, inputs, output, v)
