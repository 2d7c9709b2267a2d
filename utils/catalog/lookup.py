"""From what follows --model to what is known of that model."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from veribench.core.errors import Skip, UsageError, suggestion
from veribench.core.files import check_is_text
from veribench.core.schema import BATCH, Downloads, Input
from veribench.utils.catalog import hub
from veribench.utils.catalog.file_kinds import describe_file, file_endings
from veribench.utils.catalog.user_code import locate_code
from veribench.utils.config import ModelInfo, registry, torchvision_models

# The ending of a Hugging Face architecture's name tells its task.
USE_CASES = {
    "ForImageClassification": "classification",
    "ForImageClassificationWithTeacher": "classification",
    "ForSequenceClassification": "text_classification",
    "ForCausalLM": "text_generation",
    "LMHeadModel": "text_generation",
}
ULTRALYTICS_NAME = re.compile(r"(yolov?\d+(-?[a-z]{1,5}\d?u?))(\.pt|\.yaml)?")
OLLAMA_NAME = re.compile(r"\w[\w./-]*:\w[\w.-]*")


def resolve(name: str, use_case: str | None, downloads: Downloads, frameworks: Sequence[str] = ()) -> list[ModelInfo]:
    """Several models for a group's name, else one. `use_case` overrides what a config says."""
    path = Path(os.path.expanduser(name))
    known = torchvision_models() | registry().models
    is_name = name in known or name in registry().groups
    if os.path.isfile(path) or (os.path.isdir(path) and (_holds_a_model(path) or not is_name)):
        return [_from_path(path.absolute(), use_case)]
    if name in registry().groups:
        return [known[member] for member in registry().groups[name]]
    if name in known and not (use_case == "forward" and known[name].repo == name):
        return [known[name]]
    if "ollama" not in frameworks and (code := locate_code(name)):
        place, _, attribute = code.rpartition(":")
        label = f"{Path(place).stem if place.endswith('.py') else place}:{attribute}"
        return [ModelInfo(label=label, source=code, use_case="forward", loader="callable")]
    if ".py:" in name:
        raise UsageError(f"no such file: {name.rpartition(':')[0]}")
    tagged = f"{name}:latest" if list(frameworks) == ["ollama"] and ":" not in name else name
    if OLLAMA_NAME.fullmatch(tagged):
        return [ModelInfo(label=tagged, source=tagged, use_case="text_generation", loader="ollama")]
    if yolo := ULTRALYTICS_NAME.fullmatch(name):
        file = None if yolo[3] == ".yaml" else f"{yolo[1]}.pt"
        unavailable = None if file else f"{name} is an architecture without weights"
        return [
            ModelInfo(
                label=yolo[1],
                source=name,
                use_case="detection",
                loader="ultralytics",
                file=file,
                unavailable=unavailable,
            )
        ]
    whole_repos = (info for info in known.values() if not registry().loaders[info.loader].borrows_weights)
    listed = next((info for info in whole_repos if info.repo == name), None)
    if listed and use_case != "forward":
        return [listed.model_copy(update={"label": name, "source": name, "use_case": use_case or listed.use_case})]
    names_a_file = name.endswith((*file_endings(), ".yaml"))
    if hub.is_repo_id(name) and not names_a_file:
        return [_from_hub(name, use_case, downloads)]
    if os.sep in name or "/" in name or names_a_file:
        raise UsageError(f"no such file or folder: {name}")
    hint = suggestion(name, [*known, *registry().groups]) or " See --list-benchmarks."
    raise UsageError(f"unknown model '{name}'.{hint}")


def _holds_a_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() or (folder / hub.PIPELINE_INDEX).is_file()


def _from_path(path: Path, use_case: str | None) -> ModelInfo:
    check_is_text(str(path), "the path")
    if not path.is_dir():
        return describe_file(path)
    try:
        config = hub.config_in(path)
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{path} is not a model folder: it has no readable config.json ({error}).") from error
    size_mb = sum(file.stat().st_size for file in hub.weight_files(path)) / 1e6
    return _from_config(config, use_case, size_mb, label=path.resolve().name, source=str(path), path=str(path))


def _from_hub(repo: str, use_case: str | None, downloads: Downloads) -> ModelInfo:
    names: dict[str, Any] = {"label": repo, "source": repo, "repo": repo}
    try:
        config = hub.read_config(repo, downloads)
        folder = hub.cached(repo)
        if folder:
            size_mb = sum(file.stat().st_size for file in hub.weight_files(folder)) / 1e6
        else:
            size_mb = 0 if downloads == "none" else hub.download_mb(repo, downloads)
    except Skip as why:
        if repo.startswith("timm/"):
            return ModelInfo(use_case="classification", loader="timm", unavailable=str(why), **names)
        return ModelInfo(use_case=use_case or "unknown", loader="transformers", unavailable=str(why), **names)
    return _from_config(config, use_case, size_mb, download_mb=size_mb or None, **names)


def _from_config(config: dict[str, Any], use_case: str | None, size_mb: float, **facts: Any) -> ModelInfo:
    half = config.get("dtype", config.get("torch_dtype")) in ("float16", "bfloat16")
    facts["parameters_m"] = size_mb / (2 if half else 4) or None
    if "_class_name" in config:
        if not str(config["_class_name"]).endswith("Pipeline"):
            raise UsageError(
                f"{facts['label']} is one part of a pipeline. Name the whole, which has a model_index.json."
            )
        half_type = "bf16" if "transformer" in config else "fp16"
        return ModelInfo(use_case="image_generation", loader="diffusers", gpu_precisions=[half_type], **facts)
    if "pretrained_cfg" in config:
        return ModelInfo(use_case="classification", loader="timm", **facts)
    architecture = (config.get("architectures") or ["a model of no stated architecture"])[0]
    use_case = use_case or next((case for end, case in USE_CASES.items() if architecture.endswith(end)), None)
    if not use_case and architecture.endswith("ForConditionalGeneration") and "text_config" in config:
        use_case = "text_generation"  # a language model that can also see
    if use_case not in (None, "forward", *USE_CASES.values()):
        offered = ", ".join(dict.fromkeys([*USE_CASES.values(), "forward"]))
        raise UsageError(f"a transformers model cannot be measured as {use_case}. Choose --use-case from: {offered}.")
    if use_case in (None, "forward"):
        return ModelInfo(use_case="forward", loader="transformers", inputs=_usual_inputs(config), **facts)
    return ModelInfo(use_case=use_case, loader="transformers", **facts)


def _usual_inputs(config: dict[str, Any]) -> list[Input]:
    """What a transformers model of this config takes, as far as the config shows it."""
    text, vision = config.get("text_config", config), config.get("vision_config", config)
    inputs = []
    if "num_mel_bins" in config:
        inputs = [
            Input(
                name="input_features",
                shape=[BATCH, config["num_mel_bins"], 2 * config.get("max_source_positions", 1500)],
            )
        ]
    elif "conv_dim" in config:
        inputs = [Input(name="input_values", shape=[BATCH, 16000])]
    elif vision.keys() & {"image_size", "num_channels", "backbone", "backbone_config"}:
        side = vision.get("image_size", 224)
        inputs = [
            Input(
                name="pixel_values",
                shape=[BATCH, vision.get("num_channels", 3), *(side if isinstance(side, list) else [side] * 2)],
            )
        ]
    if "vocab_size" in text:
        tokens: dict[str, Any] = {
            "shape": [BATCH, min(128, text.get("max_position_embeddings", 128))],
            "dtype": "int64",
        }
        words: dict[str, Any] = tokens | {"range": (0, min(1000, text["vocab_size"]) - 1)}
        if not inputs or "text_config" in config:
            inputs += [Input(name="input_ids", **words), Input(name="attention_mask", **tokens)]
        if config.get("is_encoder_decoder"):
            inputs.append(Input(name="decoder_input_ids", **words))
    return inputs
