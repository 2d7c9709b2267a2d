"""Reads the names of a model's classes, which training tools write beside its file or into it."""

import json
from pathlib import Path
from typing import Any

from veribench.core.common.files import read_text
from veribench.utils.config import ModelInfo
from veribench.utils.datasets.class_lists import MAX_LABELS_BYTES, names_by_index, parse_label_file
from veribench.utils.models.hub_configs import class_names

LABELS_FILE = "labels.txt"


def model_class_names(model: ModelInfo) -> list[str]:
    """Return the names that are known before the model is loaded. A labels.txt beside its file takes priority."""
    if not model.path or not (file := Path(model.path)).is_file():
        return model.classes
    return (
        read_class_names(file.parent) if (file.parent / LABELS_FILE).is_file() or not model.classes else model.classes
    )


def read_class_names(folder: Path) -> list[str]:
    """Return the names in a folder's labels.txt, or in the settings that transformers, timm or Ultralytics wrote."""
    if (folder / LABELS_FILE).is_file():
        return parse_label_file(read_text(folder / LABELS_FILE, MAX_LABELS_BYTES))
    if (folder / "metadata.yaml").is_file():
        import yaml

        try:
            return names_by_index(yaml.safe_load(read_text(folder / "metadata.yaml", MAX_LABELS_BYTES))["names"])
        except (yaml.YAMLError, KeyError, TypeError):  # Some other tool wrote this file.
            pass
    return class_names(read_optional_config(folder))


def read_optional_config(folder: Path) -> dict[str, Any]:
    """Return the folder's config.json, or an empty dict if it has none that can be read."""
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
