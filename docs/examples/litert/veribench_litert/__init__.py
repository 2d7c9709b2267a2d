"""Declares LiteRT as a Veribench backend. The parent process imports this module, so it must not import the runtime."""

from veribench.benchmarks.plugin import Backend, FileKind, ModelInfo, Spec, System


class LiteRtBackend(Backend):
    """Runs a user's .tflite file as it is, on LiteRT's own kernels or on an external delegate."""

    title = "LiteRT"
    packages = ("ai-edge-litert",)
    workloads = {"forward": "veribench_litert.harness"}
    file_kinds = (FileKind("tflite", (".tflite",), b"....TFL3", "veribench_litert.graph:describe"),)
    precisions = ()  # a file runs as it is
    axes = frozenset({"precision", "batch_size", "device", "threads", "provider", "provider_options"})
    emulates_half = False

    def adapt(self, spec: Spec, model: ModelInfo, system: System, device_named: bool) -> Spec:
        """Return the spec with its device set by --provider: a delegate's library, or XNNPACK for LiteRT's own."""
        spec = super().adapt(spec, model, system, device_named)
        if not spec.provider or spec.provider.lower() == "xnnpack":
            return spec.model_copy(update={"provider": None})
        return spec.model_copy(update={"device": "delegate"})  # A delegate does not name its hardware.

    def skip_reason(self, spec: Spec, model: ModelInfo, system: System) -> str | None:
        has_options = spec.runtime and spec.runtime.provider_options
        return "XNNPACK takes no options here" if has_options and not spec.provider else None
