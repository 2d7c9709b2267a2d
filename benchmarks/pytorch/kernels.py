"""GEMM, convolution, copy, elementwise and reduction kernels on PyTorch, checked against fp64."""

import math
from typing import Any

from veribench.benchmarks.base.built_in import BuiltInHarness
from veribench.benchmarks.pytorch.operations import (
    DECODING_MATRICES,
    LARGE_TENSOR_ROWS,
    Operation,
    Operations,
    sample_rows,
)
from veribench.core.harness import KernelHarness, Shape, Validator, build_base_parser, run_main

# The relative error that each precision may have. Rounding the operands to TF32 gives 3e-4, far outside the fp32 bound.
PARITY_BOUNDS = {"fp32": 3e-5, "tf32": 2e-3, "fp16": 5e-3, "bf16": 2e-2}
WINOGRAD_BOUND = 1e-4  # cuDNN's fast fp32 convolutions trade away a little accuracy


class Kernels(KernelHarness, BuiltInHarness):
    """Times each shape of one group of operations. The model's name, such as gemm_ops, is a method of `Operations`."""

    framework = "pytorch"
    default_model = "gemm_ops"
    device_events = True

    def prepare_inputs(self) -> list[Shape]:
        return list(getattr(Operations(self.device, self.dtype, self.params.get("peer")), self.spec.source)())

    def run_step(self, model: Any, inputs: Operation) -> Any:
        return inputs.call()

    def keep(self, inputs: Operation, output: Any) -> Any:
        kept = sample_rows(output)
        output[(0,) * output.dim()] = math.nan  # so that a later call that does nothing cannot pass on this answer
        return kept

    def validate_result(self, model: Any, inputs: Operation, output: Any, v: Validator) -> None:
        v.expect_close("fp64", output, inputs.exact())

    def parity_bound(self) -> float:
        floor = WINOGRAD_BOUND if self.spec.source == "conv_ops" else 0
        return self.spec.parity_bound or max(PARITY_BOUNDS[self.spec.precision], floor)

    def workload(self, inputs: list[Shape]) -> Any:
        rotates_matrices = self.spec.source == "gemm_ops" and self.spec.device != "cpu"
        return [super().workload(inputs), LARGE_TENSOR_ROWS, *([DECODING_MATRICES] if rotates_matrices else [])]


if __name__ == "__main__":
    run_main(Kernels, build_base_parser(__doc__))
