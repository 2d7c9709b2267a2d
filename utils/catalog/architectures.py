"""What --architecture says of a file of weights, without importing torch."""

from veribench.core.errors import Unplannable, UsageError
from veribench.core.schema import BATCH
from veribench.utils.catalog.model_input import ModelInput
from veribench.utils.catalog.user_code import locate_code
from veribench.utils.config import ModelInfo, registry, torchvision_models
from veribench.utils.machine.system import call_in_child

NEEDS_AN_ARCHITECTURE = (
    "Add --architecture with a torchvision or timm name, or with my_module:my_function, which builds the model"
)


def with_architecture(model: ModelInfo, name: str | None) -> ModelInfo:
    if not registry().loaders[model.loader].needs_architecture:
        return model
    if not name:
        raise Unplannable(f"{model.source} is {model.holds}, not a model. {NEEDS_AN_ARCHITECTURE}.")
    if ":" in name:
        if not (code := locate_code(name)):
            raise UsageError(f"cannot find the architecture {name}. Give it as file.py:function or module:function.")
        if model.use_case != "forward":
            raise Unplannable(f"{name} tells no preprocessing, so it cannot be measured as {model.use_case}.")
        return model.model_copy(update={"architecture": code})
    if name not in torchvision_models():  # the others are known only to their libraries
        call_in_child(None, "veribench.benchmarks.tasks.architectures:check_name", name)
    return model.model_copy(update={"architecture": name, "inputs": [picture(3, 224, 224)]})


def picture(*sizes: int) -> ModelInput:
    return ModelInput(name="input", shape=[BATCH, *sizes], shape_from="preprocessor")
