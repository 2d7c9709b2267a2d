"""A benchmark on a fake clock, which notes each sample that it takes and whether its rival was running."""

import os
from pathlib import Path

from veribench.core.harness import InferenceHarness, build_base_parser, run_main

import psutil


def other_workers():
    pids = [int(line.split()[1]) for line in Path("events").read_text().splitlines() if line.startswith("load")]
    return [psutil.Process(pid) for pid in pids if pid != os.getpid() and psutil.pid_exists(pid)]


def note(*words):
    with Path("events").open("a") as events:
        print(*words, file=events)


class Scripted(InferenceHarness):
    def load_model(self):
        note("load", os.getpid(), self.spec.model)
        if self.args.needs_all_memory and other_workers():
            raise MemoryError

    def prepare_inputs(self):
        return None

    def sample(self, model, inputs):
        note("sample", self.spec.model, *(process.status() for process in other_workers()))
        return self.args.ms, self.args.answer, None

    def validate_result(self, model, inputs, output, v):
        v.expect_equal("answer", output, 42)


if __name__ == "__main__":
    parser = build_base_parser("scripted")
    parser.add_argument("--ms", type=float, default=300)
    parser.add_argument("--answer", type=int, default=42)
    parser.add_argument("--needs-all-memory", action="store_true")
    run_main(Scripted, parser)
