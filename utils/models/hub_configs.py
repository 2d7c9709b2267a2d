"""Describes a Hugging Face model from its config: its use case, its classes and its inputs."""

from typing import Any

from veribench.core.common.errors import PlanningError
from veribench.core.schema import BATCH, Input
from veribench.utils.config import ModelInfo
from veribench.utils.inputs.data_inputs import TOKENS
from veribench.utils.inputs.model_input import ModelInput

Config = dict[str, Any]

UNKNOWN = "unknown"  # stands for a use case, a loader or a backend that could not be found out
# The ending of an architecture's name shows its use case.
USE_CASE_BY_ENDING = {
    "ForImageClassification": "classification",
    "ForImageClassificationWithTeacher": "classification",
    "ForSequenceClassification": "text_classification",
    "ForCausalLM": "text_generation",
    "LMHeadModel": "text_generation",
}
# A use case needs a model that takes this kind of data. The last four are chosen only on request.
DATA_KIND_BY_USE_CASE = {
    "classification": "images",
    "text_classification": "text",
    "text_generation": "text",
    "embedding": "text",
    "speech_recognition": "audio",
    "reranking": "text",
    "detection": "images",
}
NEEDED_ENDINGS = {"reranking": "ForSequenceClassification", "detection": "ForObjectDetection"}  # of the architecture
DATA_KIND_BY_INPUT = {"input_ids": "text", "pixel_values": "images", "input_features": "audio", "input_values": "audio"}


def from_config(config: Config, use_case: str | None, size_mb: float, **facts: Any) -> ModelInfo:
    """Return the model that a config describes. Raise PlanningError if it cannot be measured as `use_case`.

    `size_mb` is the size of its weights, and `facts` are further fields of the ModelInfo.
    """
    is_16_bit = config.get("dtype", config.get("torch_dtype")) in ("float16", "bfloat16")
    facts["parameters_m"] = size_mb / (2 if is_16_bit else 4) or None
    if "_class_name" in config:
        if not str(config["_class_name"]).endswith("Pipeline"):
            raise PlanningError(
                f"{facts['label']} is one part of a pipeline. Name the whole, which has a model_index.json."
            )
        gpu_precision = "bf16" if "transformer" in config else "fp16"
        return ModelInfo(use_case="image_generation", loader="diffusers", gpu_precisions=[gpu_precision], **facts)
    if "pretrained_cfg" in config:
        return ModelInfo(use_case="classification", loader="timm", classes=class_names(config), **facts)
    inputs, chosen = _default_inputs(config), use_case or _named_use_case(config)
    if not chosen:
        facts["real_use_case"] = _real_use_case(config, inputs)
    if chosen in (None, "forward"):
        if config.get("type_vocab_size", 0) > 1 and [input_.name for input_ in inputs] == list(TOKENS[:2]):
            # They tell the two texts of a pair apart, so an export needs this input.
            types = {"name": TOKENS[2], "value": 0.0, "values_from": "data"}
            inputs.append(inputs[1].model_copy(update=types))
        return ModelInfo(use_case="forward", loader="transformers", inputs=inputs, **facts)
    if chosen not in DATA_KIND_BY_USE_CASE:
        offered = ", ".join([*DATA_KIND_BY_USE_CASE, "forward"])
        raise PlanningError(f"a transformers model cannot be measured as {chosen}. Choose --use-case from: {offered}.")
    kinds, needed = _data_kinds(inputs), DATA_KIND_BY_USE_CASE[chosen]
    if use_case and kinds and needed not in kinds:
        raise PlanningError(f"{facts['label']} takes {kinds[0]}, and {chosen} needs a model of {needed}.")
    if _architecture(config) and not _architecture(config).endswith(NEEDED_ENDINGS.get(chosen, "")):
        raise PlanningError(
            f"{facts['label']} is a {_architecture(config)}, and {chosen} needs a model {NEEDED_ENDINGS[chosen]}."
        )
    label_count = len(config.get("id2label") or range(2))
    if chosen == "reranking" and label_count > 2:
        raise PlanningError(f"{facts['label']} chooses among {label_count} classes, and reranking needs one score.")
    if not use_case and chosen == "text_classification" and label_count == 1:
        facts["real_use_case"] = "reranking"
    facts["token_mb"] = _token_mb(config.get("text_config", config))
    return ModelInfo(use_case=chosen, loader="transformers", classes=class_names(config), **facts)


def _token_mb(config: Config) -> float | None:
    """Return the size of the key-value cache for one token in fp32: a key and a value for each head of each layer."""
    try:
        heads = config["num_attention_heads"]
        width = (config.get("head_dim") or config["hidden_size"] / heads) * (config.get("num_key_value_heads") or heads)
        return float(2 * config["num_hidden_layers"] * width * 4 / 1e6)
    except (KeyError, TypeError, ZeroDivisionError):
        return None


def class_names(config: Config) -> list[str]:
    """Return the names of the classes, or an empty list if the model does not choose exactly one class."""
    names = config.get("id2label") or config.get("label_names") or []
    if isinstance(names, dict):
        names = [names.get(str(index), f"LABEL_{index}") for index in range(len(names))]
    is_a_choice = config.get("problem_type") in (None, "single_label_classification")
    return list(map(str, names)) if is_a_choice and isinstance(names, list) and len(names) > 1 else []


def _architecture(config: Config) -> str:
    return str((config.get("architectures") or [""])[0])


def _named_use_case(config: Config) -> str | None:
    """Return the use case that the name of the architecture shows, if any."""
    if _architecture(config).endswith("ForConditionalGeneration") and "text_config" in config:
        return "text_generation"  # a language model that can also see
    return next((case for end, case in USE_CASE_BY_ENDING.items() if _architecture(config).endswith(end)), None)


def _data_kinds(inputs: list[Input]) -> list[str]:
    """Return the kind of data, such as text or images, of each input that takes a sample."""
    return [DATA_KIND_BY_INPUT[input_.name] for input_ in inputs if input_.name in DATA_KIND_BY_INPUT]


def _real_use_case(config: Config, inputs: list[Input]) -> str | None:
    """Return the use case that does the whole job of a model that would otherwise get one forward pass.

    It is UNKNOWN if the job takes many passes and no use case does it.
    """
    generates = any(input_.name == "decoder_input_ids" for input_ in inputs)
    if _data_kinds(inputs) == ["audio"] and (generates or _architecture(config).endswith("ForCTC")):
        return "speech_recognition"
    if _data_kinds(inputs) == ["text"] and generates:
        return "text_generation"
    if _data_kinds(inputs) == ["images"] and _architecture(config).endswith(NEEDED_ENDINGS["detection"]):
        return "detection"
    # Some embedding models keep the name of the masked language model that they began as.
    if _data_kinds(inputs) == ["text"] and _architecture(config).endswith(("Model", "ForMaskedLM")):
        return "embedding"
    return UNKNOWN if generates else None


def _default_inputs(config: Config) -> list[Input]:
    """Return the inputs that a transformers model takes, as far as its config shows them."""
    if isinstance(config.get("encoder"), dict) and isinstance(config.get("decoder"), dict):
        return [*_default_inputs(config["encoder"]), _token_input("decoder_input_ids", config["decoder"])]
    text, inputs = config.get("text_config", config), _audio_or_image_inputs(config)
    if "vocab_size" in text:
        if not inputs or "text_config" in config:
            token_ids = _token_input("input_ids", text)
            inputs += [token_ids, token_ids.with_changes(name="attention_mask", range=None, shape_like="input_ids")]
        if config.get("is_encoder_decoder"):
            inputs.append(_token_input("decoder_input_ids", text))
    return inputs


def _token_input(name: str, config: Config) -> ModelInput:
    length = min(128, config.get("max_position_embeddings", 128))
    highest_id = min(1000, config.get("vocab_size", 2)) - 1
    return ModelInput(name=name, shape=[BATCH, length], dtype="int64", range=(0, highest_id), shape_from="guess")


def _audio_or_image_inputs(config: Config) -> list[Input]:
    vision = config.get("vision_config", config)
    if "num_mel_bins" in config:
        frames = 2 * config.get("max_source_positions", 1500)
        return [ModelInput(name="input_features", shape=[BATCH, config["num_mel_bins"], frames])]
    if "conv_dim" in config:
        return [ModelInput(name="input_values", shape=[BATCH, 16000], shape_from="guess")]
    if not vision.keys() & {"image_size", "num_channels", "backbone", "backbone_config"}:
        return []
    side = vision.get("image_size", 224)  # The model's preprocessor may correct this later.
    shape = [BATCH, vision.get("num_channels", 3), *(side if isinstance(side, list) else [side] * 2)]
    return [ModelInput(name="pixel_values", shape=shape, shape_from="graph" if "image_size" in vision else "guess")]
