"""A benchmark of your own: python benchmark.py --script docs/examples/mlp.py --batch_size 1 64"""

from typing import Any

from veribench.core.harness import InferenceHarness, Validator, build_base_parser, run_main

import torch


class Mlp(InferenceHarness):
    """Times a two-layer perceptron on random inputs."""

    use_case = "mlp"

    def load_model(self) -> torch.nn.Module:
        width = self.args.width
        layers = [torch.nn.Linear(width, width), torch.nn.GELU(), torch.nn.Linear(width, 10)]
        return torch.nn.Sequential(*layers).eval().to(self.device, self.dtype)

    def prepare_inputs(self) -> torch.Tensor:
        return torch.randn(self.batch_size, self.args.width, device=self.device, dtype=self.dtype)

    def run_step(self, model: Any, inputs: Any) -> Any:
        return model(inputs)

    def validate_result(self, model: Any, inputs: Any, output: Any, v: Validator) -> None:
        v.expect_finite("logits", output)
        v.expect_shape("shape", output, (self.batch_size, 10))


if __name__ == "__main__":
    parser = build_base_parser("A two-layer perceptron")
    parser.add_argument("--width", type=int, default=1024)
    run_main(Mlp, parser)
