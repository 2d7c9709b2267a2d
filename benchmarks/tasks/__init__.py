"""What PyTorch and ONNX Runtime share of a workload: the model, its inputs and the right answer."""
