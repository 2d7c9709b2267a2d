"""int8 on PyTorch's CPU engines."""

import warnings
from collections.abc import Iterable
from typing import Any

from veribench.core.errors import Skip

import torch


def quantized(model: Any, precision: str, calibration: Iterable[list[torch.Tensor]]) -> Any:
    try:
        from torch.ao import quantization
        from torch.ao.quantization import quantize_fx
    except ImportError as error:
        raise Skip(f"torch {torch.__version__} has no torch.ao.quantization; use --framework onnx") from error
    engines = torch.backends.quantized
    engines.engine = "x86" if "x86" in engines.supported_engines else "qnnpack"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # deprecation notices
        if precision == "int8_dynamic":  # it has no convolutions, and `ran` will say how little it covered
            return quantization.quantize_dynamic(model, {torch.nn.Linear, torch.nn.LSTM, torch.nn.GRU}, inplace=True)
        batches = list(calibration)
        inner = getattr(model, "traceable", model)
        try:
            observed = quantize_fx.prepare_fx(
                inner, quantization.get_default_qconfig_mapping(engines.engine), tuple(batches[0])
            )
        except Exception as error:  # tracing raises whatever the model's own code does on a proxy
            cause = f"{type(error).__name__}: {str(error)[:120]}"
            raise Skip(
                f"static int8 needs a model that torch.fx can trace ({cause}); use int8_dynamic or --framework onnx"
            ) from error
        with torch.no_grad():
            for batch in batches:
                observed(*batch)
        return quantize_fx.convert_fx(observed)
