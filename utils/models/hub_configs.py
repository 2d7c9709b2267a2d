"""What a Hugging Face model's config tells of it: its task, and its inputs."""

from typing import Any

from veribench.core.common.errors import Unplannable
from veribench.core.schema import BATCH, Input
from veribench.utils.config import ModelInfo
from veribench.utils.inputs.data_inputs import TOKENS
from veribench.utils.inputs.model_input import ModelInput

Config = dict[str, Any]

# The ending of an architecture's name tells its task.
USE_CASES = {
    "ForImageClassification": "classification",
    "ForImageClassificationWithTeacher": "classification",
    "ForSequenceClassification": "text_classification",
    "ForCausalLM": "text_generation",
    "LMHeadModel": "text_generation",
}
# What the first input of a model must be for a use case. The last two are never chosen unasked.
TAKES = {
    "classification": "images",
    "text_classification": "text",
    "text_generation": "text",
    "embedding": "text",
    "speech_recognition": "audio",
}
MEDIA = {"input_ids": "text", "pixel_values": "images", "input_features": "audio", "input_values": "audio"}


def from_config(config: Config, use_case: str | None, size_mb: float, **facts: Any) -> ModelInfo:
    half = config.get("dtype", config.get("torch_dtype")) in ("float16", "bfloat16")
    facts["parameters_m"] = size_mb / (2 if half else 4) or None
    if "_class_name" in config:
        if not str(config["_class_name"]).endswith("Pipeline"):
            raise Unplannable(
                f"{facts['label']} is one part of a pipeline. Name the whole, which has a model_index.json."
            )
        half_type = "bf16" if "transformer" in config else "fp16"
        return ModelInfo(use_case="image_generation", loader="diffusers", gpu_precisions=[half_type], **facts)
    if "pretrained_cfg" in config:
        return ModelInfo(use_case="classification", loader="timm", classes=class_names(config), **facts)
    inputs, chosen = usual_inputs(config), use_case or _named_use_case(config)
    if not chosen:
        facts["real_use_case"] = _real_use_case(config, inputs)
    if chosen in (None, "forward"):
        if config.get("type_vocab_size", 0) > 1 and [each.name for each in inputs] == list(TOKENS[:2]):
            # They tell the two texts of a pair apart, so an export needs this input.
            types = {"name": TOKENS[2], "value": 0.0, "values_from": "data"}
            inputs.append(inputs[1].model_copy(update=types))
        return ModelInfo(use_case="forward", loader="transformers", inputs=inputs, **facts)
    if chosen not in TAKES:
        offered = ", ".join([*TAKES, "forward"])
        raise Unplannable(f"a transformers model cannot be measured as {chosen}. Choose --use-case from: {offered}.")
    if use_case and _media(inputs) and TAKES[chosen] not in _media(inputs):
        raise Unplannable(f"{facts['label']} takes {_media(inputs)[0]}, and {chosen} needs a model of {TAKES[chosen]}.")
    facts["token_mb"] = _token_mb(config.get("text_config", config))
    return ModelInfo(use_case=chosen, loader="transformers", classes=class_names(config), **facts)


def _token_mb(config: Config) -> float | None:
    """A key and a value, for each head of each layer."""
    try:
        heads = config["num_attention_heads"]
        width = (config.get("head_dim") or config["hidden_size"] / heads) * (config.get("num_key_value_heads") or heads)
        return float(2 * config["num_hidden_layers"] * width * 4 / 1e6)
    except (KeyError, TypeError, ZeroDivisionError):
        return None


def class_names(config: Config) -> list[str]:
    """None for a model whose outputs are no choice of one class."""
    names = config.get("id2label") or config.get("label_names") or []
    if isinstance(names, dict):
        names = [names.get(str(index), f"LABEL_{index}") for index in range(len(names))]
    is_a_choice = config.get("problem_type") in (None, "single_label_classification")
    return list(map(str, names)) if is_a_choice and isinstance(names, list) and len(names) > 1 else []


def _architecture(config: Config) -> str:
    return str((config.get("architectures") or [""])[0])


def _named_use_case(config: Config) -> str | None:
    if _architecture(config).endswith("ForConditionalGeneration") and "text_config" in config:
        return "text_generation"  # a language model that can also see
    return next((case for end, case in USE_CASES.items() if _architecture(config).endswith(end)), None)


def _media(inputs: list[Input]) -> list[str]:
    return [MEDIA[each.name] for each in inputs if each.name in MEDIA]


def _real_use_case(config: Config, inputs: list[Input]) -> str | None:
    """`unknown` where the job takes many passes, but no use case does it."""
    generates = any(each.name == "decoder_input_ids" for each in inputs)
    if _media(inputs) == ["audio"] and (generates or _architecture(config).endswith("ForCTC")):
        return "speech_recognition"
    if _media(inputs) == ["text"] and generates:
        return "text_generation"
    # Some embedding models keep the name of the masked language model that they began as.
    if _media(inputs) == ["text"] and _architecture(config).endswith(("Model", "ForMaskedLM")):
        return "embedding"
    return "unknown" if generates else None


def usual_inputs(config: Config) -> list[Input]:
    """What a transformers model of this config takes, as far as the config shows it."""
    if isinstance(config.get("encoder"), dict) and isinstance(config.get("decoder"), dict):
        return [*usual_inputs(config["encoder"]), _tokens("decoder_input_ids", config["decoder"])]
    text, inputs = config.get("text_config", config), _sound_or_pictures(config)
    if "vocab_size" in text:
        if not inputs or "text_config" in config:
            words = _tokens("input_ids", text)
            inputs += [words, words.but(name="attention_mask", range=None, shape_like="input_ids")]
        if config.get("is_encoder_decoder"):
            inputs.append(_tokens("decoder_input_ids", text))
    return inputs


def _tokens(name: str, config: Config) -> ModelInput:
    length = min(128, config.get("max_position_embeddings", 128))
    most = min(1000, config.get("vocab_size", 2)) - 1
    return ModelInput(name=name, shape=[BATCH, length], dtype="int64", range=(0, most), shape_from="guess")


def _sound_or_pictures(config: Config) -> list[Input]:
    vision = config.get("vision_config", config)
    if "num_mel_bins" in config:
        frames = 2 * config.get("max_source_positions", 1500)
        return [ModelInput(name="input_features", shape=[BATCH, config["num_mel_bins"], frames])]
    if "conv_dim" in config:
        return [ModelInput(name="input_values", shape=[BATCH, 16000], shape_from="guess")]
    if not vision.keys() & {"image_size", "num_channels", "backbone", "backbone_config"}:
        return []
    side = vision.get("image_size", 224)  # until its preprocessor is asked
    shape = [BATCH, vision.get("num_channels", 3), *(side if isinstance(side, list) else [side] * 2)]
    return [ModelInput(name="pixel_values", shape=shape, shape_from="graph" if "image_size" in vision else "guess")]
