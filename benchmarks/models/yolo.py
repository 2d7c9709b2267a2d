"""An Ultralytics detector as a plain torch module, and the NMS that both runtimes share."""

from typing import Any

from veribench.core.common.errors import Skip

import torch
from torchvision.ops import batched_nms, box_convert

MIN_CONFIDENCE = 0.25
NMS_IOU = 0.7


class Detector(torch.nn.Module):
    """Returns every candidate's box, confidence and class."""

    WRAPS = "network"
    only_passes_on = False

    def __init__(self, network: Any) -> None:
        super().__init__()
        head = network.model[-1]
        if type(head).__name__ not in ("Detect", "v10Detect"):
            raise Skip(f"this is no YOLO detector: its head is {type(head).__name__}")
        self.needs_nms = not getattr(head, "end2end", False)
        self.network = network.float().eval()
        head.export, head.format, head.shape = True, "onnx", None  # the decoded tensor alone, without feature maps

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        if torch.compiler.is_exporting():
            self.network.model[-1].shape = None  # or the head's cached anchors would fix the batch size
        raw = self.network(pixels)
        if not self.needs_nms:
            return raw[..., :4], raw[..., 4], raw[..., 5].long()
        confidence, classes = raw[:, 4:].max(dim=1)
        return box_convert(raw[:, :4].transpose(1, 2), "cxcywh", "xyxy"), confidence, classes


def detections(boxes: torch.Tensor, confidence: torch.Tensor, classes: torch.Tensor, needs_nms: bool) -> torch.Tensor:
    """One row for each object found: picture, class, confidence, left, top, right, bottom."""
    picture, candidate = (confidence > MIN_CONFIDENCE).nonzero(as_tuple=True)
    kind, score, box = (
        classes[picture, candidate],
        confidence[picture, candidate].float(),
        boxes[picture, candidate].float(),
    )
    found = torch.column_stack([picture, kind, score, box])
    if not needs_nms:
        return found
    return found[batched_nms(box, score, kind * len(boxes) + picture, NMS_IOU)]
