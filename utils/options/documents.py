"""Reading a YAML, TOML or JSON file as people save it, within bounds."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from veribench.core.errors import UsageError
from veribench.core.files import read_text

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
EXPONENT = re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$")  # YAML 1.1 takes 1e-5 for text


def read_document(path: Path) -> dict[str, Any]:
    parsers: dict[str, Any] = {".yaml": parse_yaml, ".yml": parse_yaml, ".toml": tomllib.loads, ".json": _parse_json}
    if not (parse := parsers.get(path.suffix.lower())):
        raise UsageError(f"{path} must end in .yaml, .toml or .json.")
    if path.exists() and (not path.is_file() or path.stat().st_size > MAX_BYTES):
        raise UsageError(f"{path} is not a file of under {MAX_BYTES // 10**6} MB, so it is no config.")
    # Pasting from a web page brings no-break and zero-width spaces.
    text = "\n".join(read_text(path).replace("\xa0", " ").replace("\u200b", "").splitlines())
    try:
        document = parse(text)
    except (ValueError, RecursionError) as error:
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
    return json.loads(text, object_pairs_hook=_without_repeats)


def parse_yaml(text: str) -> Any:
    import yaml

    loader: Any = yaml.SafeLoader(text)
    # YAML 1.1 would read 010 as 8, and 1:30 as 90. Numbers are left to JSON's rules instead.
    loader.yaml_constructors = loader.yaml_constructors | {
        f"tag:yaml.org,2002:{kind}": _number for kind in ("int", "float", "timestamp")
    }
    loader.yaml_implicit_resolvers = {
        first: [("tag:yaml.org,2002:float", EXPONENT), *rules]
        for first, rules in loader.yaml_implicit_resolvers.items()
    }
    try:
        root = loader.get_single_node()
        _count_values(root, {})
        return root and loader.construct_document(root)
    except yaml.YAMLError as error:
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error) else ""
        mark = getattr(error, "problem_mark", None)
        raise ValueError(
            f"{getattr(error, 'problem', error)}{f' in line {mark.line + 1}' if mark else ''}.{hint}"
        ) from error


def _number(loader: Any, node: Any) -> Any:
    try:
        return json.loads(node.value)
    except ValueError:
        return float(node.value) if re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+)([eE][-+]?\d+)?", node.value) else node.value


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
