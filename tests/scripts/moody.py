"""A benchmark on a fake clock. Alone, its rounds are all over the place; in live pairs, its threads decide."""

import os
from pathlib import Path

from veribench.core.harness import InferenceHarness, build_base_parser, run_main

IN_PAIRS_MS = {1: 330, 2: 300, 3: 360}


class Moody(InferenceHarness):
    def load_model(self):
        self.is_paired = self.round_number > self.spec.rounds or Path("resumed").exists()

    def prepare_inputs(self):
        return None

    def sample(self, model, inputs):
        is_wrong = self.is_paired and os.environ.get("WRONG_IN_PAIRS") == str(self.threads)
        alone_ms = [200, 500][self.round_number % 2] + self.threads
        return IN_PAIRS_MS[self.threads] if self.is_paired else alone_ms, 41 if is_wrong else 42, None

    def validate_result(self, model, inputs, output, v):
        v.expect_equal("answer", output, 42)


if __name__ == "__main__":
    run_main(Moody, build_base_parser("moody"))
