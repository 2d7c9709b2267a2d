"""What the workloads of every back end have in common: they find their model through the registry."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from veribench.core.common.errors import Unavailable, UsageError
from veribench.core.common.notices import Caution
from veribench.core.harness import Harness
from veribench.core.schema import Headline, Spec
from veribench.core.schema.replies import Shipment
from veribench.core.schema.scores import Scores
from veribench.utils.config import ModelInfo, Workload, registry
from veribench.utils.models.lookup import resolve
from veribench.utils.options.script_args import parse_params

REGISTRY = registry()  # read on import, so that a template does it once for all its workers


def model_info(spec: Spec) -> ModelInfo:
    return resolve(spec.source, spec.use_case, spec.downloads)[0]


class BuiltIn(Harness):
    framework: ClassVar[str]
    default_model: ClassVar[str]

    def __init__(self, spec: Spec, args: argparse.Namespace, prepared: dict[str, Any] | None = None) -> None:
        super().__init__(spec, args, prepared)
        if (stored := self.prepared.get("stored_as")) not in (None, "fp32", spec.precision):
            detail = f"this copy has only its {stored} files, so the weights have no more digits than that"
            self.warnings.append(Caution.ROUNDED_WEIGHTS.saying(detail))

    @classmethod
    def _model_to_run_alone(cls, spec: Spec) -> ModelInfo:
        model, *others = resolve(spec.source or cls.default_model, cls.use_case, spec.downloads, [cls.framework])
        if others or model.use_case != cls.use_case or cls.framework not in REGISTRY.loaders[model.loader].frameworks:
            raise UsageError(f"{spec.source} is not one {cls.use_case} model for {cls.framework}.")
        return model

    @classmethod
    def complete(cls, spec: Spec, script_args: list[str]) -> Spec:
        model = cls._model_to_run_alone(spec)
        workload = REGISTRY.workload(model.use_case, cls.mode)
        params, rest = parse_params(script_args, workload.params_on(cls.framework))
        if model.only_precisions and spec.precision not in model.only_precisions:
            raise UsageError(f"{model.label} runs only in {', '.join(model.only_precisions)}.")
        known: dict[str, Any] = {
            "framework": cls.framework,
            "use_case": model.use_case,
            "model": model.label,
            "source": model.source,
            "params": params,
        }
        if not workload.cpu.batch_sizes:
            known["batch_size"] = None
        if model.precision and spec.precision == "fp32":
            known["precision"] = model.precision
        if cls.served:
            known["precision"] = "native"
        return super().complete(spec.model_copy(update=known), rest)

    @property
    def _workload(self) -> Workload:
        return REGISTRY.workload(self.use_case, self.mode)

    @property
    def params(self) -> dict[str, Any]:
        """The workload's defaults, then the model's own, then the user's."""
        return self._workload.defaults_on(self.framework) | self.prepared.get("params", {}) | self.spec.params

    def headline(self) -> Headline:
        return self._workload.headline

    def score_quality(
        self, tell: Callable[[int, int], None], files: list[str], reference: dict[str, Any] | None
    ) -> Scores:
        """`files`: digests of the user's own. `reference`: what was prepared for the reference."""
        return Scores(why_not=f"{REGISTRY.backends[self.framework].title} has no measure of quality for this work")

    def ship(self, folder: Path) -> Shipment:
        """Writes the model's files there, if it has any, and checks them."""
        return Shipment()

    def ship_to(self, folder: str, weights_digest: str | None) -> Shipment:
        if weights_digest != self.weights_digest:
            raise Unavailable("its weights have changed since they were measured. Start a new run")
        return self.ship(Path(folder))
