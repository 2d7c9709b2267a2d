"""A benchmark without a runtime, which misbehaves as it is told to."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

from veribench.core.harness import InferenceHarness, Skip, build_base_parser, run_main
from veribench.core.worker import main

import psutil


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def daemon():
    """Only forks, so the system still shows the environment that the worker started with."""
    ours, theirs = os.pipe()
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            os.write(theirs, str(os.getpid()).encode())
            time.sleep(600)
        os._exit(0)
    return int(os.read(ours, 20))


def hang():
    """With one child in the worker's group, and one that has left it and lost its parent."""
    sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
    orphan = (
        "import subprocess, sys; "
        "print(subprocess.Popen(sys.argv[1:], start_new_session=True, stdout=subprocess.DEVNULL).pid)"
    )
    pids = [os.getpid(), subprocess.Popen(sleep).pid]
    pids.append(int(subprocess.check_output([sys.executable, "-c", orphan, *sleep])))
    if hasattr(os, "fork"):
        pids.append(daemon())
    Path("pids.partial").write_text(" ".join(map(str, pids)))
    Path("pids.partial").replace("pids")
    time.sleep(600)


def flood():
    while True:
        print("x" * 100_000)


def die_behind_a_child():
    if os.fork() == 0:
        time.sleep(600)  # holds the pipe to the parent open
    os._exit(7)


def throw(error):
    raise error


FAULTS = {
    "raise": lambda: throw(ValueError("the model is upset")),
    "markup": lambda: throw(ValueError("=cmd() | [bold]x[/nope] <script>\n\x1b[31m`a`")),
    "oom": lambda: bytearray(2**60),
    "segfault": lambda: ctypes.string_at(0),
    "exit": lambda: sys.exit(0),
    "hard_exit": lambda: os._exit(5),
    "die_behind_a_child": die_behind_a_child,
    "rubbish": lambda: main.parent.send_bytes(b"{not json"),
    "skip": lambda: throw(Skip("no widget here")),
    "flood": flood,
    "hang": hang,
}


class Toy(InferenceHarness):
    use_case = "toy"

    def load_model(self):
        if os.environ.get("TOY_NOTES_LOADS"):  # set by the tests, which run in a folder of their own
            with Path("loads").open("a") as loads:
                print(self.batch_size, file=loads)
        print('{"status": "PASS"} is only a line in the log')
        args = self.args
        due = not args.from_load or len(Path("loads").read_text().split()) >= args.from_load
        if args.fault in FAULTS and args.at in (None, self.batch_size) and due and not Path("mended").exists():
            FAULTS[args.fault]()
        self.calls = 0
        return bytearray(b"x") * (args.megabytes * 10**6)

    def prepare_inputs(self):
        return [1.0] * self.batch_size

    def run_step(self, model, inputs):
        self.calls += 1
        time.sleep(self.args.ms / 1000)
        wrong = self.args.fault == "nan" or (self.args.fault == "late_nan" and self.calls > 2)
        return float("nan") if wrong else sum(inputs)

    def validate_result(self, model, inputs, output, v):
        bytearray(b"x") * (self.args.megabytes * 3 * 10**6)  # a check's memory is not the model's
        if Path("pids").exists():
            alive = [pid for pid in map(int, Path("pids").read_text().split()) if not is_gone(pid)]
            v.expect_equal("nothing_left_over", alive, [])
        if self.args.fault != "no_check":
            v.expect_finite("sum", output)


if __name__ == "__main__":
    parser = build_base_parser("toy")
    parser.add_argument("--fault")
    parser.add_argument("--at", type=int, help="the batch size at which the fault strikes")
    parser.add_argument("--from-load", type=int, default=0)
    parser.add_argument("--megabytes", type=int, default=0)
    parser.add_argument("--ms", type=float, default=os.environ.get("TOY_MS", 0.1))
    run_main(Toy, parser)
