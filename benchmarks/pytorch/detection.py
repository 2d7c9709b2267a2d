"""Object detection on PyTorch: the network and NMS, on a batch that is already on the device."""

from typing import Any

from veribench.benchmarks.models.yolo import detections
from veribench.benchmarks.pytorch.harness import TorchHarness
from veribench.benchmarks.workloads.detection import Detection
from veribench.core.harness import build_base_parser, run_main


class ObjectDetection(TorchHarness):
    use_case = "detection"
    task_class = Detection
    default_model = "yolo11s"

    def run_step(self, model: Any, inputs: Any) -> Any:
        boxes, confidence, classes = model(*inputs)
        return boxes, confidence, classes, detections(boxes, confidence, classes, self.task.state["needs_nms"])


if __name__ == "__main__":
    run_main(ObjectDetection, build_base_parser(__doc__))
