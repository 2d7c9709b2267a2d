"""The worker that runs a .tflite file on LiteRT."""

import os
from typing import Any

from veribench.benchmarks.array_harness import ArrayHarness, Ran, Skip, build_base_parser, run_main, shares
from veribench_litert.graph import placement, work_by_type

from ai_edge_litert.interpreter import Interpreter, load_delegate


class LiteRtHarness(ArrayHarness):
    """Loads and calls an interpreter, and reports which nodes a delegate took."""

    framework = "litert"

    def load(self) -> Any:
        library = self.spec.provider
        try:
            delegates = [load_delegate(_library_path(library), self.provider_options)] if library else []
            interpreter = Interpreter(str(self.model_path), experimental_delegates=delegates, num_threads=self.threads)
        except (OSError, ValueError, AttributeError, RuntimeError) as error:
            if not library:
                raise
            raise Skip(f"the delegate {library} did not load: {error}") from error
        self._placement = placement(interpreter)  # now, since XNNPACK takes what is left as tensors are allocated
        if library and not self._placement[1]:
            raise Skip(f"the delegate {library} took none of the graph's nodes, so they would all run on the CPU")
        self._inputs = interpreter.get_input_details()
        self._outputs = [each["index"] for each in interpreter.get_output_details()]
        for each, rows in zip(self._inputs, self.task.inputs().values(), strict=True):
            interpreter.resize_tensor_input(each["index"], rows.shape)
        try:
            interpreter.allocate_tensors()
        except RuntimeError as error:  # as for a custom operator
            raise Skip(f"LiteRT cannot run this graph: {error}") from error
        return interpreter

    def infer(self, model: Any, inputs: Any) -> list[Any]:
        for each, rows in zip(self._inputs, inputs.values(), strict=True):
            model.set_tensor(each["index"], rows)  # every time, since the graph may reuse an input's memory
        model.invoke()
        return [model.get_tensor(index) for index in self._outputs]

    def observe(self, model: Any, inputs: Any) -> Ran:
        # The types are the graph's. What a delegate computes in, XNNPACK included, cannot be seen.
        ran = Ran(precision_shares=shares(work_by_type(model)), device="cpu", evidence="configured")
        if self.spec.provider:
            ran.partitions, taken, left = self._placement
            ran.provider, ran.cpu_operators = os.path.basename(self.spec.provider), dict(left) or None
            ran.device_shares = shares({"delegate": taken, "cpu": left.total()})
            ran.device = "delegate" if taken >= left.total() else "cpu"
        return ran


def _library_path(library: str) -> str:
    """Return the path to load. The system's loader would not look for a bare name in the working folder."""
    return os.path.abspath(library) if os.path.isfile(library) else os.path.expanduser(library)


if __name__ == "__main__":
    run_main(LiteRtHarness, build_base_parser(__doc__))
