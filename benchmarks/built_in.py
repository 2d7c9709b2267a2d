"""What the built-in workloads have in common: they find their model through the registry."""

from typing import Any, ClassVar

from veribench.core.errors import UsageError
from veribench.core.harness import Harness
from veribench.core.schema import Headline, Spec
from veribench.utils.config import ModelInfo, Workload, registry, workload_name
from veribench.utils.models import resolve
from veribench.utils.params import parse_params


def model_info(spec: Spec) -> ModelInfo:
    return resolve(spec.source, spec.use_case, spec.downloads)[0]


class BuiltIn(Harness):
    framework: ClassVar[str]
    default_model: ClassVar[str]

    @classmethod
    def _registered(cls) -> Workload:
        return registry().workloads[workload_name(cls.use_case, cls.mode)]

    @classmethod
    def complete(cls, spec: Spec, script_args: list[str]) -> Spec:
        params, rest = parse_params(script_args, cls._registered().params_on(cls.framework))
        model, *others = resolve(spec.source or cls.default_model, cls.use_case, spec.downloads, [cls.framework])
        if others or model.use_case != cls.use_case or cls.framework not in registry().loaders[model.loader].frameworks:
            raise UsageError(f"{spec.source} is not one {cls.use_case} model for {cls.framework}.")
        if model.only_precisions and spec.precision not in model.only_precisions:
            raise UsageError(f"{model.label} runs only in {', '.join(model.only_precisions)}.")
        known: dict[str, Any] = {
            "framework": cls.framework,
            "model": model.label,
            "source": model.source,
            "params": params,
        }
        if not cls._registered().cpu.batch_sizes:
            known["batch_size"] = None
        if model.precision and spec.precision == "fp32":
            known["precision"] = model.precision
        if cls.served:
            known["precision"] = "native"
        return super().complete(spec.model_copy(update=known), rest)

    @property
    def params(self) -> dict[str, Any]:
        """The workload's defaults, then the model's own, then the user's."""
        return self._registered().defaults_on(self.framework) | self.prepared.get("params", {}) | self.spec.params

    def headline(self) -> Headline:
        return self._registered().headline
