"""The ONNX Runtime backend, and the handling of ONNX files that other runtimes share."""
