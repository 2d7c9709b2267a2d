"""An int8 recipe, and the data to calibrate on, belong only to the cells that are quantized here."""

from veribench.core.schema import RECIPE_KEYS, Spec
from veribench.utils.config import ModelInfo


def without_idle_recipe(spec: Spec, model: ModelInfo) -> Spec:
    """A cell that is left with an empty set of options is the plain cell, and has its id."""
    quantizes = spec.is_int8 and spec.precision != model.precision
    if quantizes and spec.precision == "int8":
        return spec
    update: dict[str, object] = {"calibration": None} if spec.calibration else {}
    idle = ["calibration_method"] if quantizes else RECIPE_KEYS
    if spec.runtime and any(getattr(spec.runtime, name) is not None for name in idle):
        runtime = spec.runtime.model_copy(update=dict.fromkeys(idle))
        update |= {"runtime": runtime} if runtime.to_dict() else {"runtime": None, "options_name": None}
    return spec.model_copy(update=update) if update else spec
