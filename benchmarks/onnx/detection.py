"""Object detection on ONNX Runtime: the network, then the same NMS as on PyTorch, on the same device."""

from typing import Any

from veribench.benchmarks.models.yolo import detections
from veribench.benchmarks.onnx.harness import OnnxHarness
from veribench.benchmarks.onnx.session import memory_of
from veribench.benchmarks.workloads.detection import Detection
from veribench.core.harness import build_base_parser, run_main
from veribench.core.worker.arrays import arrays
from veribench.core.worker.runtime import Clock, SynchronisedClock

import torch


class ObjectDetection(OnnxHarness):
    use_case = "detection"
    task_class = Detection
    default_model = "yolo11s"

    def feed(self, model: Any, rows: Any) -> Any:
        """The network writes straight into torch's tensors."""
        torch.set_num_threads(1)  # NMS is too small to share out, and a second pool would fight the first
        binding, (kind, index) = super().feed(model, rows), memory_of(self.spec)
        model.run_with_iobinding(binding)
        tensors = []
        for output, example in zip(model.get_outputs(), binding.copy_outputs_to_cpu(), strict=True):
            tensors.append(torch.from_numpy(example).to(torch.device(kind, index), copy=True))
            binding.bind_output(output.name, kind, index, example.dtype.type, example.shape, tensors[-1].data_ptr())
        return binding, tensors

    def make_clock(self) -> Clock:
        kind, index = memory_of(self.spec)
        return SynchronisedClock(lambda: torch.cuda.synchronize(index)) if kind == "cuda" else super().make_clock()

    def run_step(self, model: Any, inputs: Any) -> Any:
        binding, (boxes, confidence, classes) = inputs
        model.run_with_iobinding(binding)
        return boxes, confidence, classes, detections(boxes, confidence, classes, self.task.state["needs_nms"])

    def to_arrays(self, output: Any) -> Any:
        return arrays(output)


if __name__ == "__main__":
    run_main(ObjectDetection, build_base_parser(__doc__))
