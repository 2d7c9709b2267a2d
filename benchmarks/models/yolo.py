"""An Ultralytics detector as a plain torch module, and the NMS that every runtime shares."""

from typing import Any

from veribench.core.common.errors import Skip

import torch
from torchvision.ops import batched_nms, box_convert

NMS_IOU = 0.7


class Detector(torch.nn.Module):
    """Wraps an Ultralytics network so that it returns every candidate's box, confidence and class."""

    WRAPPED_ATTRIBUTE = "network"  # the attribute that holds the module which a user's variant is given
    is_passthrough = False  # the wrapper does work of its own, so it must stay around that module

    def __init__(self, network: Any) -> None:
        super().__init__()
        head = network.model[-1]
        if type(head).__name__ not in ("Detect", "v10Detect"):
            raise Skip(f"this is not a YOLO detector: its head is {type(head).__name__}")
        self.needs_nms = not getattr(head, "end2end", False)
        self.network = network.float().eval()
        head.export, head.format, head.shape = True, "onnx", None  # the decoded tensor alone, without feature maps

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        if torch.compiler.is_exporting():
            self.network.model[-1].shape = None  # The head's cached anchors would fix the batch size
        raw = self.network(pixels)
        if not self.needs_nms:
            return raw[..., :4], raw[..., 4], raw[..., 5].long()
        confidence, classes = raw[:, 4:].max(dim=1)
        return box_convert(raw[:, :4].transpose(1, 2), "cxcywh", "xyxy"), confidence, classes


def detections(
    boxes: torch.Tensor, confidence: torch.Tensor, classes: torch.Tensor, needs_nms: bool, min_confidence: float
) -> torch.Tensor:
    """Return the confident candidates after any NMS, as rows of image, class, confidence, left, top, right, bottom."""
    image, candidate = (confidence > min_confidence).nonzero(as_tuple=True)
    label, score, box = (
        classes[image, candidate],
        confidence[image, candidate].float(),
        boxes[image, candidate].float(),
    )
    rows = torch.column_stack([image, label, score, box])
    if not needs_nms:
        return rows
    return rows[batched_nms(box, score, label * len(boxes) + image, NMS_IOU)]
