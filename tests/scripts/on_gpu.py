"""A matrix product that records what the GPU tests need to know."""

from veribench.core.harness import InferenceHarness, build_base_parser, run_main

import torch


class Product(InferenceHarness):
    @property
    def device_events(self):
        return self.args.events

    def load_model(self):
        return torch.randn(4096, 4096, device=self.device, dtype=self.dtype)

    def prepare_inputs(self):
        return torch.empty(self.batch_size, 4096, device=self.device, dtype=self.dtype).normal_()

    def run_step(self, model, inputs):
        for _ in range(self.args.repeat):
            output = inputs @ model
        return output

    def validate_result(self, model, inputs, output, v):
        v.expect_close("fp64", output[:16], inputs[:16].cpu().double() @ model.cpu().double())


if __name__ == "__main__":
    parser = build_base_parser(__doc__)
    parser.add_argument("--events", action="store_true")
    parser.add_argument("--repeat", type=int, default=1)
    run_main(Product, parser)
