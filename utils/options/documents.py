"""Reads a config file in YAML, TOML or JSON, with limits on its size and depth.

A scalar becomes a number or a boolean only where the config expects one. That keeps `tag: 1.10` from becoming 1.1.
"""

import json
import os
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from veribench.core.common.errors import UsageError
from veribench.core.common.files import read_text
from veribench.core.schema import Input, Rate, RuntimeOptions
from veribench.utils.options.request import Config, Entry, Slurm

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 32
TOO_DEEP = f"it is nested over {MAX_DEPTH} levels deep."
EXPONENT = re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$")  # YAML 1.1 reads 1e-5 as text.


def _is_text_type(annotation: Any) -> bool:
    """Return whether the type is `str`, or a list of `str`, either of which may be optional."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, list):
        return _is_text_type(arguments[0])
    if origin in (Union, UnionType):
        return all(_is_text_type(member) for member in arguments if member is not NoneType)
    return annotation is str


_FIELDS = [item for model in (Config, Entry, Input, RuntimeOptions, Rate, Slurm) for item in model.model_fields.items()]
CONFIG_KEYS = {key for key, _ in _FIELDS}  # at any depth
# The value of one of these keys is text, however much it looks like a number or a boolean.
TEXT_KEYS = {"models", *(key for key, field in _FIELDS if _is_text_type(field.annotation))}
# Everything inside these is passed on to the user's model or to torch.compile, so no key there is a config key.
FREE_FORM_KEYS = ("kwargs", "compile")
# The keys directly inside these are names that the user chose.
USER_NAMED_KEYS = ("runtime_options", "rates", "inputs", "variants", "provider_options", "budget")


@dataclass(frozen=True)
class _Scalar:
    """A parsed number, boolean or null, together with the text that it was written as."""

    value: Any
    text: str


def read_document(path: Path) -> dict[str, Any]:
    """Return the settings in a config file, not yet validated. Raise UsageError if the file cannot be parsed."""
    parsers: dict[str, Any] = {".yaml": parse_yaml, ".yml": parse_yaml, ".toml": _parse_toml, ".json": _parse_json}
    parse = parsers.get(path.suffix.lower())
    if not parse:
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


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the pairs as a dict. Raise ValueError if a key is repeated."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key '{key}' appears twice")
        mapping[key] = value
    return mapping


def _parse_json(text: str) -> Any:
    return _resolve_scalars(json.loads(text, object_pairs_hook=_unique_keys, parse_float=_float_scalar), [])


def _parse_toml(text: str) -> Any:
    return _resolve_scalars(tomllib.loads(text, parse_float=_float_scalar), [])


def _float_scalar(text: str) -> _Scalar:
    return _Scalar(float(text), text)


def parse_yaml(text: str, keys: Sequence[str] = ()) -> Any:
    """Parse YAML text, and raise ValueError if it is invalid.

    `keys` is the path in the config that the text is the value of. It is empty for a whole file.
    """
    import yaml

    loader: Any = yaml.SafeLoader(text)
    # YAML 1.1 would read 010 as 8, and 1:30 as 90. Numbers are left to JSON's rules instead.
    loader.yaml_constructors = loader.yaml_constructors | {
        f"tag:yaml.org,2002:{kind}": _construct_number for kind in ("int", "float", "timestamp")
    }
    loader.yaml_constructors["tag:yaml.org,2002:bool"] = lambda _, node: _Scalar(
        loader.construct_yaml_bool(node), node.value
    )
    loader.yaml_constructors["tag:yaml.org,2002:null"] = lambda _, node: _Scalar(None, node.value)
    loader.yaml_implicit_resolvers = {
        first: [("tag:yaml.org,2002:float", EXPONENT), *rules]
        for first, rules in loader.yaml_implicit_resolvers.items()
    }
    try:
        root = loader.get_single_node()
        _count_values(root, {})
        return root and _resolve_scalars(loader.construct_document(root), keys)
    except RecursionError as error:
        raise ValueError(TOO_DEEP) from error
    except yaml.YAMLError as error:
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error) else ""
        mark = getattr(error, "problem_mark", None)
        where = f" in line {mark.line + 1}" if mark else ""
        raise ValueError(f"{getattr(error, 'problem', error)}{where}.{hint}") from error


def _construct_number(loader: Any, node: Any) -> Any:
    """Read what YAML takes for a number or a date. Anything but a plain decimal number stays text."""
    try:
        return _Scalar(json.loads(node.value), node.value)
    except ValueError:
        is_float = re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+)([eE][-+]?\d+)?", node.value)
        return _float_scalar(node.value) if is_float else node.value


def _count_values(node: Any, counts: dict[int, int]) -> int:
    """Return how many values a YAML node holds once every alias is expanded.

    Raise ValueError if there are too many, or if a key is repeated. `counts` remembers the nodes already visited.
    """
    if id(node) not in counts and isinstance(getattr(node, "value", None), list):
        counts[id(node)] = MAX_VALUES + 1  # An alias to its own ancestor would expand for ever.
        children = node.value
        if node.id == "mapping":
            _unique_keys([(str(key.value), None) for key, _ in children if key.id == "scalar" and key.value != "<<"])
            children = [part for pair in children for part in pair]
        counts[id(node)] = 1 + sum(_count_values(child, counts) for child in children)
    if counts.get(id(node), 1) > MAX_VALUES:
        raise ValueError(f"its aliases expand to over {MAX_VALUES:,} values.")
    return counts.get(id(node), 1)


def _resolve_scalars(value: Any, keys: Sequence[str]) -> Any:
    """Replace each `_Scalar` by its text or by its value, according to the key that it is under.

    `keys` is the path from the top of the config to `value`, with an empty string for a position in a list.
    """
    if len(keys) > MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if isinstance(value, _Scalar) and value.value is None and keys and keys[-1]:
        return None  # `tag: null` means no tag, whereas `null` in a list of text is a word.
    if isinstance(value, _Scalar):
        return value.text if _expects_text(keys, value.value) else value.value
    if isinstance(value, bool) and _expects_text(keys, value):
        return json.dumps(value)
    if isinstance(value, list):
        return [_resolve_scalars(item, [*keys, ""]) for item in value]
    if isinstance(value, dict):
        items = {_resolve_key(key, keys): item for key, item in value.items()}
        return {key: _resolve_scalars(item, [*keys, str(key)]) for key, item in items.items()}
    return value


def _resolve_key(key: Any, keys: Sequence[str]) -> Any:
    """Return a mapping's key as text. Only inside a free-form setting may it be a number or a boolean."""
    if not isinstance(key, _Scalar):
        return key
    return key.value if set(keys) & set(FREE_FORM_KEYS) else key.text


def _expects_text(keys: Sequence[str], value: Any) -> bool:
    """Return whether the value at the path `keys` must stay as it was written."""
    *ancestors, key = ["", "", *(name.strip().replace("-", "_") for name in keys if name)]
    parent = ancestors[-1]
    if set(ancestors) & set(FREE_FORM_KEYS):
        return False
    if parent == "provider_options":
        return isinstance(value, float)
    return parent in ("variants", "columns") or (key in TEXT_KEYS and parent not in USER_NAMED_KEYS)
