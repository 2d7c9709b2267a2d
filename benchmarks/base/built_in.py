"""The base class of every built-in harness, which finds its model and its workload's settings in the registry."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from veribench.core.common.errors import SkipModel, UsageError
from veribench.core.common.notices import WarningKind
from veribench.core.harness import Harness
from veribench.core.schema import Headline, Spec
from veribench.core.schema.replies import ExportReport
from veribench.core.schema.scores import Scores
from veribench.utils.config import ModelInfo, Workload, registry
from veribench.utils.models.lookup import resolve
from veribench.utils.options.script_args import param_combinations, parse_params

REGISTRY = registry()  # read on import, so that the fork template does it once for all its workers


def model_info(spec: Spec) -> ModelInfo:
    """Return what is known of the cell's model without loading it."""
    return resolve(spec.source, spec.use_case, spec.downloads)[0]


class BuiltInHarness(Harness):
    """A harness for a workload in the registry. It can be run alone as a script, and may be scored and exported."""

    framework: ClassVar[str]
    default_model: ClassVar[str]

    def __init__(self, spec: Spec, args: argparse.Namespace, prepared: dict[str, Any] | None = None) -> None:
        super().__init__(spec, args, prepared)
        stored = self.prepared.get("stored_as")
        if stored not in (None, "fp32", spec.precision):
            detail = f"this copy has only its {stored} files, so the weights have no more digits than that"
            self.warnings.append(WarningKind.ROUNDED_WEIGHTS.message(detail))

    @classmethod
    def _model_to_run_alone(cls, spec: Spec) -> ModelInfo:
        """Return the model for a run without the planner. Raise UsageError if this harness cannot run it."""
        model, *others = resolve(spec.source or cls.default_model, cls.use_case, spec.downloads, [cls.framework])
        if others or model.use_case != cls.use_case or cls.framework not in REGISTRY.loaders[model.loader].frameworks:
            raise UsageError(f"{spec.source} is not one {cls.use_case} model for {cls.framework}.")
        return model

    @classmethod
    def complete_spec(cls, spec: Spec, script_args: list[str]) -> Spec:
        """Return the spec with what the planner would have filled in, for a harness that is run alone."""
        model = cls._model_to_run_alone(spec)
        workload = REGISTRY.workload(model.use_case, cls.mode)
        defaults = workload.backend_params(cls.framework)
        values, rest = parse_params(script_args, defaults)
        for name in (name for name in values if len(values[name]) > 1):
            raise UsageError(f"this script measures one cell, so --{name} takes one value. benchmark.py takes several.")
        params = next(param_combinations(values, defaults))
        if model.only_precisions and spec.precision not in model.only_precisions:
            raise UsageError(f"{model.label} runs only in {', '.join(model.only_precisions)}.")
        fields: dict[str, Any] = {
            "framework": cls.framework,
            "use_case": model.use_case,
            "model": model.label,
            "source": model.source,
            "params": params,
        }
        if not workload.cpu.batch_sizes:
            fields["batch_size"] = None
        if model.precision and spec.precision == "fp32":
            fields["precision"] = model.precision
        is_made = spec.precision_info.is_gguf and spec.precision in REGISTRY.backends[cls.framework].precisions
        if cls.served and not is_made:
            fields["precision"] = "native"
        return super().complete_spec(spec.model_copy(update=fields), rest)

    @property
    def _workload(self) -> Workload:
        return REGISTRY.workload(self.use_case, self.mode)

    @property
    def params(self) -> dict[str, Any]:
        """Return the workload's parameters: its defaults, overridden by the model's own and then by the user's."""
        return (
            self._workload.backend_param_defaults(self.framework) | self.prepared.get("params", {}) | self.spec.params
        )

    def headline(self) -> Headline:
        return self._workload.headline

    def score_quality(
        self, progress: Callable[[int, int], None], files: list[str], reference: dict[str, Any] | None
    ) -> Scores:
        """Measure the cell's quality, and report how far it has got to `progress`. By default there is no measure.

        `files` are the digests of the user's files. `reference` is the prepared state of the cell's reference, and is
        None for the reference itself.
        """
        return Scores(why_unscored=f"{REGISTRY.backends[self.framework].title} has no measure of quality for this work")

    def export_model(self, folder: Path) -> ExportReport:
        """Write the model's files into the folder, check them, and return what the model card says.

        By default there are no files.
        """
        return ExportReport()

    def export_if_unchanged(self, folder: str, weights_digest: str | None) -> ExportReport:
        """Export the model. Raise SkipModel if its weights are no longer those that were measured."""
        if weights_digest != self.weights_digest:
            raise SkipModel("its weights have changed since they were measured. Start a new run")
        return self.export_model(Path(folder))
