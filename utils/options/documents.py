"""Reading a YAML, TOML or JSON file as people save it, within bounds."""

import json
import os
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from veribench.core.common.errors import UsageError
from veribench.core.common.files import read_text

# MERGED: Keeps `tag: 1.10` from becoming 1.1: a config's scalar is a number only where a number is wanted.


MAX_DEPTH = 32
TOO_DEEP = f"it is nested over {MAX_DEPTH} levels deep."
# What these keys hold is text, however much it looks like a number or a truth value.
TEXT_KEYS = {
    *("model", "models", "name", "script", "script_args", "tag", "preset", "python", "llama_server", "comfyui"),
    *("data", "calibration", "reference", "export", "exclude_operators", "server", "machine_name"),
    *(
        "framework",
        "use_case",
        "variant",
        "precision",
        "device",
        "provider",
        "provider_library",
        "shape",
        "architecture",
    ),
    *("file", "key", "unit", "partition", "constraint", "mem", "account", "qos"),
}
FREE_FORM_KEYS = ("kwargs", "compile")  # the keys inside these are not ours
NAMING_KEYS = (
    "runtime_options",
    "rates",
    "inputs",
    "variants",
    "provider_options",
    "budget",
)  # nor are those directly inside


@dataclass(frozen=True)
class Written:
    """A number, a truth value or null, with the text that it was written as."""

    value: Any
    text: str


def settled(value: Any, keys: Sequence[str]) -> Any:
    """With each `Written` as text or as its value, by the keys that lead to it."""
    if len(keys) > MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if isinstance(value, Written) and value.value is None and keys and keys[-1]:
        return None  # `tag: null` is no tag; in a list it is a word
    if isinstance(value, Written):
        return value.text if _holds_text(keys, value.value) else value.value
    if isinstance(value, bool) and _holds_text(keys, value):
        return json.dumps(value)
    if isinstance(value, list):
        return [settled(each, [*keys, ""]) for each in value]
    if isinstance(value, dict):
        named = {_key(key, keys): each for key, each in value.items()}
        return {key: settled(each, [*keys, str(key)]) for key, each in named.items()}
    return value


def _key(key: Any, keys: Sequence[str]) -> Any:
    if not isinstance(key, Written):
        return key
    return key.value if set(keys) & set(FREE_FORM_KEYS) else key.text


def _holds_text(keys: Sequence[str], value: Any) -> bool:
    *outer, key = ["", *(each.strip().replace("-", "_") for each in keys if each)]
    if set(outer) & set(FREE_FORM_KEYS):
        return False
    if outer[-1:] == ["provider_options"]:
        return isinstance(value, float)
    return outer[-1:] in (["variants"], ["columns"]) or (key in TEXT_KEYS and not set(outer[-1:]) & set(NAMING_KEYS))


MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
EXPONENT = re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$")  # YAML 1.1 takes 1e-5 for text


def read_document(path: Path) -> dict[str, Any]:
    parsers: dict[str, Any] = {".yaml": parse_yaml, ".yml": parse_yaml, ".toml": _parse_toml, ".json": _parse_json}
    if not (parse := parsers.get(path.suffix.lower())):
        raise UsageError(f"{path} must end in .yaml, .toml or .json.")
    if os.path.exists(path) and (not path.is_file() or path.stat().st_size > MAX_BYTES):
        raise UsageError(f"{path} is not a file of under {MAX_BYTES // 10**6} MB, so it is no config.")
    # Pasting from a web page brings no-break and zero-width spaces.
    text = "\n".join(read_text(path).replace("\xa0", " ").replace("\u200b", "").splitlines())
    try:
        document = parse(text)
    except RecursionError as error:
        raise UsageError(f"cannot read {path}: {TOO_DEEP}") from error
    except ValueError as error:
        raise UsageError(f"cannot read {path}: {' '.join(str(error).split())}") from error
    if not isinstance(document, dict) or not document:
        raise UsageError(f"{path} holds no settings. It should map keys, such as `models`, to values.")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key '{key}' appears twice")
        found[key] = value
    return found


def _parse_json(text: str) -> Any:
    return settled(json.loads(text, object_pairs_hook=_without_repeats, parse_float=_written_float), [])


def _parse_toml(text: str) -> Any:
    return settled(tomllib.loads(text, parse_float=_written_float), [])


def _written_float(text: str) -> Written:
    return Written(float(text), text)


def parse_yaml(text: str, keys: Sequence[str] = ()) -> Any:
    """`keys` lead to the place in a config that the text is for."""
    import yaml

    loader: Any = yaml.SafeLoader(text)
    # YAML 1.1 would read 010 as 8, and 1:30 as 90. Numbers are left to JSON's rules instead.
    loader.yaml_constructors = loader.yaml_constructors | {
        f"tag:yaml.org,2002:{kind}": _number for kind in ("int", "float", "timestamp")
    }
    loader.yaml_constructors["tag:yaml.org,2002:bool"] = lambda _, node: Written(
        loader.construct_yaml_bool(node), node.value
    )
    loader.yaml_constructors["tag:yaml.org,2002:null"] = lambda _, node: Written(None, node.value)
    loader.yaml_implicit_resolvers = {
        first: [("tag:yaml.org,2002:float", EXPONENT), *rules]
        for first, rules in loader.yaml_implicit_resolvers.items()
    }
    try:
        root = loader.get_single_node()
        _count_values(root, {})
        return root and settled(loader.construct_document(root), keys)
    except RecursionError as error:
        raise ValueError(TOO_DEEP) from error
    except yaml.YAMLError as error:
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error) else ""
        mark = getattr(error, "problem_mark", None)
        raise ValueError(
            f"{getattr(error, 'problem', error)}{f' in line {mark.line + 1}' if mark else ''}.{hint}"
        ) from error


def _number(loader: Any, node: Any) -> Any:
    try:
        return Written(json.loads(node.value), node.value)
    except ValueError:
        is_float = re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+)([eE][-+]?\d+)?", node.value)
        return _written_float(node.value) if is_float else node.value


def _count_values(node: Any, known: dict[int, int]) -> int:
    """How many values there would be with every alias written out. It also finds repeated keys."""
    if id(node) not in known and isinstance(getattr(node, "value", None), list):
        known[id(node)] = MAX_VALUES + 1  # an alias to its own ancestor has no end
        children = node.value
        if node.id == "mapping":
            _without_repeats(
                [(str(key.value), None) for key, _ in children if key.id == "scalar" and key.value != "<<"]
            )
            children = [part for pair in children for part in pair]
        known[id(node)] = 1 + sum(_count_values(child, known) for child in children)
    if known.get(id(node), 1) > MAX_VALUES:
        raise ValueError(f"its aliases expand to over {MAX_VALUES:,} values.")
    return known.get(id(node), 1)
