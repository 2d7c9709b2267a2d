"""Makes one request from a config file, `--set` overrides and flags. The later of them wins.

`python -m veribench.utils.options.merge` prints the config's JSON Schema.
"""

import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from veribench.core.common.errors import UsageError, suggestion
from veribench.core.common.files import check_is_text, matching
from veribench.core.schema import Input, Rate, RuntimeOptions
from veribench.utils.options.documents import MAX_DEPTH, TOO_DEEP, parse_yaml, read_document
from veribench.utils.options.request import Choices, Config, Entry, Request, Slurm

from pydantic import BaseModel, ValidationError

Checked = TypeVar("Checked", bound=Config)
KEYS = {key for model in (Config, Entry, Input, RuntimeOptions, Rate, Slurm) for key in model.model_fields}


def make_request(flags: dict[str, Any], config: Path | None = None, overrides: Sequence[str] = ()) -> Request:
    document = _spelt_with_underscores(read_document(config)) if config else {}
    document.pop("$schema", None)
    for override in overrides:
        _apply(document, override)
    if "trust_code" in document:
        raise UsageError("a config cannot grant trust_code. Give --trust-code on the command line.")
    settings = _validated(Config, document, f"in {config}: " if config else "in --set: ")
    if config:
        _anchor_paths(settings, config.absolute().parent)
    fields = {name: getattr(settings, name) for name in settings.model_fields_set}
    if settings.models:  # the axes at the top are every model's defaults
        shared = {name: fields.pop(name) for name in Choices.model_fields if name in fields}
        entries = settings.models + [
            Entry(model=name)
            for name in Config(model=flags.get("model", [])).model
            if not any(e.is_named(name) for e in settings.models)
        ]
        fields["models"] = [Entry(**shared | {name: getattr(e, name) for name in e.model_fields_set}) for e in entries]
    if flags.keys() & {"iterations", "min_time"}:
        fields = {name: value for name, value in fields.items() if name not in ("iterations", "min_time")}
    _check_it_can_be_stored(fields | flags, "")
    allowed = os.environ.get("VERIBENCH_DOWNLOADS")
    request = _validated(Request, fields | ({"downloads": allowed} if allowed else {}) | flags, "")
    if request.iterations and request.min_time:
        raise UsageError("--min-time has no effect beside --iterations. Give one of them.")
    if request.slurm and request.executor != "slurm" and "executor" not in flags:
        raise UsageError("Slurm settings apply only with --executor slurm.")
    if request.server and request.executor != "local":
        raise UsageError("--server is loaded from this machine, so --executor slurm does not apply.")
    if request.settle and (request.server or request.executor != "local"):
        raise UsageError(
            "--settle takes ranked cells into live pairs on this machine: not a server's, and not on Slurm."
        )
    if request.tag in ("last", "previous"):
        raise UsageError(f"'{request.tag}' already names a run. Choose another --tag.")
    return request


def _check_it_can_be_stored(value: Any, key: str, depth: int = 0) -> None:
    if depth > MAX_DEPTH + 4:  # a model's entry lies a little deeper than its settings were given
        raise UsageError(f"in {key}: {TOO_DEEP}")
    if isinstance(value, str):
        check_is_text(value, f"the {key}")
    elif isinstance(value, BaseModel | dict):
        for name, each in dict(value).items():
            _check_it_can_be_stored(name, "name", depth + 1)
            _check_it_can_be_stored(each, name if name in KEYS else key, depth + 1)
    elif isinstance(value, list | tuple):
        for each in value:
            _check_it_can_be_stored(each, key, depth + 1)


def _spelt_with_underscores(document: dict[Any, Any]) -> dict[str, Any]:
    """`batch-size` is `batch_size`, as on the command line. A key with no value is one not given."""
    found = {str(key).strip().replace("-", "_"): value for key, value in document.items() if value is not None}
    if isinstance(models := found.get("models"), list):
        found["models"] = [_spelt_with_underscores(e) if isinstance(e, dict) else {"model": e} for e in models]
    return found


def _apply(document: dict[str, Any], override: str) -> None:
    """In `models.0.batch_size=[1,8]`, a model is found by its position or its name."""
    path, equals, text = override.partition("=")
    if not equals or not path:
        raise UsageError(f"--set {override} is not of the form a.b=value.")
    place: Any = document
    steps = [
        step.replace("-", "_") if step.replace("-", "_") in {*KEYS, "trust_code"} else step for step in path.split(".")
    ]
    try:
        # A model's position or name is no key.
        value = parse_yaml(text, [step for before, step in itertools.pairwise(["", *steps]) if before != "models"])
    except ValueError as error:
        raise UsageError(f"cannot read the value in --set {path:.80}: {error}") from error
    for depth, step in enumerate(steps):
        key: Any = step
        if isinstance(place, list):
            names = [
                str(e.get("name") or e.get("model") or e.get("script")) if isinstance(e, dict) else "" for e in place
            ]
            key = names.index(step) if step in names else int(step) if step.isdecimal() else len(place)
            if key >= len(place):
                raise UsageError(
                    f"--set {path}: {'.'.join(steps[:depth])} has no entry '{step}'.{suggestion(step, names)}"
                )
        elif not isinstance(place, dict):
            raise UsageError(f"--set {path}: {'.'.join(steps[:depth])} is a single value, with nothing inside.")
        if depth == len(steps) - 1:
            place[key] = value
        else:  # a copy, since a YAML alias shares one value among several places
            inner = place[key] if isinstance(place, list) else place.get(key, {})
            place[key] = inner.copy() if isinstance(inner, dict | list) else inner
            place = place[key]


def _validated(model: type[Checked], fields: dict[str, Any], where: str) -> Checked:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        problems = error.errors()
        first = next((problem for problem in problems if problem["type"] == "extra_forbidden"), problems[0])
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "extra_forbidden":
            raise UsageError(f"{where}unknown key '{key}'.{suggestion(str(first['loc'][-1]), KEYS)}") from error
        accepted = str(first.get("ctx", {}).get("expected", "")).replace(" or ", ", ").replace("'", "").split(", ")
        if key in ("server", "comfyui"):  # which may hold a password
            raise UsageError(f"{where}{key}: should be an http or https URL.") from None
        got = "" if first["type"] == "missing" else f", not {first['input']!r:.80}"
        message = first["msg"].removeprefix("Value error, ").replace("Input should", "should")
        raise UsageError(f"{where}{key}: {message}{got}.{suggestion(str(first['input']), accepted)}") from error


def _anchor_paths(settings: Config, folder: Path) -> None:
    """A relative path in a config starts at the config's folder."""

    def anchored(text: str) -> str:
        head, colon, tail = text.rpartition(":")
        if os.path.exists(folder / text):
            return str(folder / text)
        file = next(
            (f for f in (folder / head, folder / f"{head}.py") if colon and f.suffix == ".py" and os.path.isfile(f)),
            None,
        )
        return f"{file}:{tail}" if file else text

    settings.model, settings.script = (list(map(anchored, names)) for names in (settings.model, settings.script))
    if settings.reference:
        settings.reference = anchored(settings.reference)
    if settings.export:
        settings.export = str(folder / os.path.expanduser(settings.export))
    settings.variants = {name: anchored(source) for name, source in settings.variants.items()}
    for entry in settings.models:
        entry.model = entry.model and anchored(entry.model)
        entry.script = entry.script and anchored(entry.script)
    for choices in (settings, *settings.models):
        if choices.architecture and ":" in choices.architecture:
            choices.architecture = anchored(choices.architecture)
        for name in ("data", "calibration"):
            if path := getattr(choices, name):
                setattr(choices, name, str(folder / path) if matching(folder / path) else path)
        for each in choices.inputs:
            each.file = each.file and anchored(each.file)


def json_schema() -> str:
    return json.dumps(Config.model_json_schema(), indent=1)


if __name__ == "__main__":
    print(json_schema())
