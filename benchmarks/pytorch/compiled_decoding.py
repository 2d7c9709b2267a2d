"""Makes `generate` use a static cache and a compiled decode step, and checks that this is what was timed."""

from typing import Any

from veribench.core.common.errors import Skip
from veribench.core.harness import Validator
from veribench.core.schema import Spec

import torch
from transformers import CompileConfig

COMPILE_OPTIONS = ("fullgraph", "dynamic", "backend", "mode", "options")  # those that CompileConfig passes on


def compile_options(spec: Spec) -> dict[str, Any]:
    """Return the user's arguments of torch.compile. Raise Skip for one that transformers does not pass on."""
    options = dict((spec.runtime and spec.runtime.compile) or {})
    if unknown := options.keys() - COMPILE_OPTIONS:
        raise Skip(f"transformers compiles with {', '.join(COMPILE_OPTIONS)}, and takes no {min(unknown)}")
    return {"mode": None} | options if "options" in options else options  # torch takes only one of those two


def compiled_graph_count() -> int:
    """Return how many graphs this process has compiled."""
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def turn_on(model: Any, spec: Spec) -> None:
    """Set the model's generation config, so that the next call of `generate` compiles the decode step."""
    config = CompileConfig(**compile_options(spec))
    config._compile_all_devices = True  # type: ignore[assignment]  # Otherwise a CPU silently stays eager.
    model.generation_config.cache_implementation = "static"
    model.generation_config.compile_config = config


def export_lines(spec: Spec) -> list[str]:
    """Return code that does what `turn_on` does."""
    arguments = ", ".join(f"{name}={value!r}" for name, value in compile_options(spec).items())
    return [
        'model.generation_config.cache_implementation = "static"',
        f"model.generation_config.compile_config = transformers.CompileConfig({arguments})",
        *(["model.generation_config.compile_config._compile_all_devices = True"] if spec.device == "cpu" else []),
    ]


def check_tokens(eager_logits: torch.Tensor, tokens: torch.Tensor, bound: float, v: Validator) -> None:
    """Check that the tokens are those that the eager model picks after the same text, given its logits for each.

    Rounding may turn a near tie, after which two replies would differ for good. So each token is judged by how much
    less likely it is than eager's choice, and the mean of that must be within `bound`, in nats.
    """
    shortfalls = eager_logits.max(-1).values - eager_logits.gather(-1, tokens[..., None])[..., 0]
    equal, mean = int((shortfalls == 0).sum()), float(shortfalls.float().mean())
    detail = f"{equal} of {tokens.numel()} tokens are eager's choice; the mean shortfall is {mean:.2g}, limit {bound:g}"
    v.expect("tokens_match_eager", mean <= bound, detail, "parity")
