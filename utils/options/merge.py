"""Merges a config file, --set overrides and flags into one request. Flags win over --set, which wins over the file.

`python -m veribench.utils.options.merge` prints the config's JSON Schema.
"""

import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from veribench.core.common.errors import UsageError, did_you_mean
from veribench.core.common.files import check_valid_utf8, glob_paths
from veribench.utils.options.documents import CONFIG_KEYS, MAX_DEPTH, TOO_DEEP, parse_yaml, read_document
from veribench.utils.options.request import Choices, Config, Entry, Request
from veribench.utils.options.script_args import builtin_params, pop_param_words

from pydantic import BaseModel, ValidationError

Validated = TypeVar("Validated", bound=Config)


def make_request(flags: dict[str, Any], config: Path | None = None, overrides: Sequence[str] = ()) -> Request:
    """Return the validated request. Raise UsageError if a setting is invalid, or two contradict each other.

    `flags` are the settings from the command line or the API, and `overrides` are the words after --set.
    """
    flags = dict(flags)
    if param_words := pop_param_words(flags):
        flags["script_args"] = [*_script_args_of(flags), *param_words]
    settings, shared_params, entry_params = _read_settings(config, overrides)
    fields = _explicit_fields(settings)
    if settings.models:  # The axes at the top of the config are the defaults of every model.
        shared = {name: fields.pop(name) for name in Choices.model_fields if name in fields}
        entries = settings.models + [
            Entry(model=name)
            for name in Config(model=flags.get("model", [])).model
            if not any(entry.is_named(name) for entry in settings.models)
        ]
        fields["models"] = [Entry(**shared | _explicit_fields(entry)) for entry in entries]
    if shared_params or any(entry_params):
        _add_config_params(fields, flags, shared_params, entry_params)
    if flags.keys() & {"iterations", "min_time"}:  # They exclude each other, so either flag overrides both.
        fields = {name: value for name, value in fields.items() if name not in ("iterations", "min_time")}
    _check_storable(fields | flags, "")
    if downloads := os.environ.get("VERIBENCH_DOWNLOADS"):
        fields["downloads"] = downloads
    request = _validate(Request, fields | flags, "")
    _check_combinations(request, flags)
    return request


def _script_args_of(flags: dict[str, Any]) -> list[str]:
    return _validate(Config, {"script_args": flags.get("script_args") or []}, "").script_args


def _add_config_params(
    fields: dict[str, Any], flags: dict[str, Any], shared_params: list[str], entry_params: list[list[str]]
) -> None:
    """Put the config's workload parameters into the `script_args` of the request's fields, in place.

    The `script_args` of the flags replace those of the config, but override only the parameters that they name. The
    words go from the most general to the most specific, since a parameter's last values count.
    """
    from_flags = _script_args_of(flags)
    flags.pop("script_args", None)

    def merged(script_args: list[str], own_params: list[str]) -> list[str]:
        return [*shared_params, *([] if from_flags else script_args), *own_params, *from_flags]

    for position, entry in enumerate(fields.get("models", [])):  # Those that only --model names come last.
        entry.script_args = merged(entry.script_args, entry_params[position] if position < len(entry_params) else [])
    if not fields.get("models"):
        fields["script_args"] = merged(fields.get("script_args", []), [])


def _read_settings(config: Path | None, overrides: Sequence[str]) -> tuple[Config, list[str], list[list[str]]]:
    """Return the config file's settings with the overrides applied, and with its relative paths resolved.

    Its workload parameters are returned apart, as flags: those at its top, and then those of each of its `models`.
    """
    document = _normalize_keys(read_document(config)) if config else {}
    document.pop("$schema", None)
    for override in overrides:
        _apply_override(document, override)
    if "trust_code" in document:
        raise UsageError("a config cannot grant trust_code. Give --trust-code on the command line.")
    entries = document["models"] if isinstance(document.get("models"), list) else []
    entry_params = [pop_param_words(entry) if isinstance(entry, dict) else [] for entry in entries]
    shared_params = pop_param_words(document)
    settings = _validate(Config, document, f"in {config}: " if config else "in --set: ")
    if config:
        _resolve_paths(settings, config.absolute().parent)
    return settings, shared_params, entry_params


def _explicit_fields(model: BaseModel) -> dict[str, Any]:
    return {name: getattr(model, name) for name in model.model_fields_set}


def _check_combinations(request: Request, flags: dict[str, Any]) -> None:
    """Raise UsageError for settings that contradict each other, or for a reserved tag."""
    if request.iterations and request.min_time:
        raise UsageError("--min-time has no effect beside --iterations. Give one of them.")
    if request.slurm and request.executor != "slurm" and "executor" not in flags:
        raise UsageError("Slurm settings apply only with --executor slurm.")
    if request.server and request.executor != "local":
        raise UsageError("requests to --server are sent from this machine, so --executor slurm does not apply.")
    if request.settle and (request.server or request.executor != "local"):
        raise UsageError(
            "--settle takes ranked cells into live pairs on this machine, "
            "so it does not apply with --server or on Slurm."
        )
    if request.tune:
        _check_tuning(request)
    if request.tag in ("last", "previous"):
        raise UsageError(f"'{request.tag}' already names a run. Choose another --tag.")


def _check_tuning(request: Request) -> None:
    """Raise UsageError for a setting that a search cannot have."""
    if request.executor != "local":
        raise UsageError("--tune searches on this machine. On Slurm, run it inside a job.")
    if request.settle:
        raise UsageError("--tune settles close results within its own time, so --settle does not apply beside it.")
    for name in ("preset", "script", "reference", "server", "find_capacity"):
        if getattr(request, name):
            raise UsageError(
                f"--tune searches the ways to run one --model, so --{name.replace('_', '-')} does not apply."
            )


def _check_storable(value: Any, key: str, depth: int = 0) -> None:
    """Raise UsageError if a setting could not be written to a run file: it is nested too deep, or is invalid text."""
    if depth > MAX_DEPTH + 4:  # Shared settings lie a little deeper once they are copied into each model.
        raise UsageError(f"in {key}: {TOO_DEEP}")
    if isinstance(value, str):
        check_valid_utf8(value, f"the {key}")
    elif isinstance(value, BaseModel | dict):
        for name, item in dict(value).items():
            _check_storable(name, "name", depth + 1)
            _check_storable(item, name if name in CONFIG_KEYS else key, depth + 1)
    elif isinstance(value, list | tuple):
        for item in value:
            _check_storable(item, key, depth + 1)


def _normalize_keys(document: dict[Any, Any]) -> dict[str, Any]:
    """Spell the keys with underscores, and drop those without a value. `batch-size` is `batch_size`, as in a flag."""
    settings = {str(key).strip().replace("-", "_"): value for key, value in document.items() if value is not None}
    if isinstance(settings.get("models"), list):
        settings["models"] = [
            _normalize_keys(entry) if isinstance(entry, dict) else {"model": entry} for entry in settings["models"]
        ]
    return settings


def _apply_override(document: dict[str, Any], override: str) -> None:
    """Apply one --set override to the document, in place.

    In a path such as `models.0.batch_size=[1,8]`, a model is chosen by its position or by its name.
    """
    path, equals, text = override.partition("=")
    if not equals or not path:
        raise UsageError(f"--set {override} is not of the form a.b=value.")
    known = {*CONFIG_KEYS, *builtin_params(), "trust_code"}
    steps = [step.replace("-", "_") if step.replace("-", "_") in known else step for step in path.split(".")]
    # The step after `models` is a model's position or name, not a key.
    keys = [step for previous, step in itertools.pairwise(["", *steps]) if previous != "models"]
    try:
        value = parse_yaml(text, keys)
    except ValueError as error:
        raise UsageError(f"cannot read the value in --set {path:.80}: {error}") from error
    container: Any = document
    for depth, step in enumerate(steps):
        where = f"--set {path}: {'.'.join(steps[:depth])}"
        if not isinstance(container, list | dict):
            raise UsageError(f"{where} is a single value, with nothing inside.")
        key: Any = _position_of(step, container, where) if isinstance(container, list) else step
        if depth == len(steps) - 1:
            container[key] = value
        else:
            inner = container[key] if isinstance(container, list) else container.get(key, {})
            # Change a copy, since a YAML alias shares one value among several places.
            container[key] = inner.copy() if isinstance(inner, dict | list) else inner
            container = container[key]


def _position_of(step: str, entries: list[Any], where: str) -> int:
    """Return the index of the list entry that `step` names, by its name or by its position."""
    names = [
        str(entry.get("name") or entry.get("model") or entry.get("script")) if isinstance(entry, dict) else ""
        for entry in entries
    ]
    if step in names:
        return names.index(step)
    if step.isdecimal() and int(step) < len(entries):
        return int(step)
    raise UsageError(f"{where} has no entry '{step}'.{did_you_mean(step, names)}")


def _validate(model: type[Validated], fields: dict[str, Any], where: str) -> Validated:
    """Validate the fields, and turn the first problem into a UsageError whose message begins with `where`."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        problems = error.errors()
        first = next((problem for problem in problems if problem["type"] == "extra_forbidden"), problems[0])
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "extra_forbidden":
            raise UsageError(
                f"{where}unknown key '{key}'.{did_you_mean(str(first['loc'][-1]), [*CONFIG_KEYS, *builtin_params()])}"
            ) from error
        accepted = str(first.get("ctx", {}).get("expected", "")).replace(" or ", ", ").replace("'", "").split(", ")
        if key in ("server", "comfyui"):  # The value is not repeated, since it may hold a password.
            raise UsageError(f"{where}{key}: should be an http or https URL.") from None
        got = "" if first["type"] == "missing" else f", not {first['input']!r:.80}"
        message = first["msg"].removeprefix("Value error, ").replace("Input should", "should")
        raise UsageError(f"{where}{key}: {message}{got}.{did_you_mean(str(first['input']), accepted)}") from error


def _resolve_paths(settings: Config, folder: Path) -> None:
    """Make the config's relative paths start at `folder`, which holds the config.

    A value that names no file there is left as it is, since it may be a model's name or a module.
    """

    def resolve(text: str) -> str:
        if os.path.exists(folder / text):
            return str(folder / text)
        module, colon, attribute = text.rpartition(":")
        for file in (folder / module, folder / f"{module}.py"):
            if colon and file.suffix == ".py" and os.path.isfile(file):
                return f"{file}:{attribute}"
        return text

    settings.model = list(map(resolve, settings.model))
    settings.script = list(map(resolve, settings.script))
    if settings.reference:
        settings.reference = resolve(settings.reference)
    if settings.export:
        settings.export = str(folder / os.path.expanduser(settings.export))
    settings.variants = {name: resolve(source) for name, source in settings.variants.items()}
    for entry in settings.models:
        entry.model = entry.model and resolve(entry.model)
        entry.script = entry.script and resolve(entry.script)
    for choices in (settings, *settings.models):
        if choices.architecture and ":" in choices.architecture:
            choices.architecture = resolve(choices.architecture)
        for name in ("data", "calibration"):
            if path := getattr(choices, name):
                setattr(choices, name, str(folder / path) if glob_paths(folder / path) else path)
        for model_input in choices.inputs:
            model_input.file = model_input.file and resolve(model_input.file)


def json_schema() -> str:
    """Return the JSON Schema of a config file, as docs/config.schema.json holds it."""
    schema, one_value = Config.model_json_schema(), {"type": ["number", "string", "boolean"]}
    schema["$defs"]["ParameterValues"] = {"anyOf": [one_value, {"type": "array", "items": one_value}]}
    for name, (_, use_cases) in builtin_params().items():
        param = {"description": f"A parameter of {', '.join(use_cases)}.", "$ref": "#/$defs/ParameterValues"}
        schema["properties"][name] = schema["$defs"]["Entry"]["properties"][name] = param
    return json.dumps(schema, indent=1)


if __name__ == "__main__":
    print(json_schema())
