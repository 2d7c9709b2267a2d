"""The --doctor command, which runs a small computation with each runtime and server on each device."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from veribench.core.common.errors import Failure, Skip, UsageError
from veribench.core.common.files import user_path
from veribench.core.common.formatting import format_size
from veribench.core.process.credentials import redact_secrets
from veribench.core.schema import FORMAT, System
from veribench.core.schema.replies import Diagnosis
from veribench.utils.machine.system import find_python, fingerprint
from veribench.utils.planning.backend import Backend
from veribench.utils.reports import labels, tables
from veribench.utils.reports.private_paths import without_paths
from veribench.utils.reports.terminal import make_console, print_line, print_note, print_table, print_unused_gpus


def run_doctor(backends: Mapping[str, Backend], settings: Mapping[str, object], as_json: bool) -> None:
    """Print which runtimes work on which devices, and how to fix the others.

    `settings` holds the interpreter and the servers that the user named.
    """
    locations = {name: str(value) for name, value in settings.items()}
    python = find_python(locations.get("python"))
    system = fingerprint(python, remember=False)
    diagnoses = [
        _redact_paths(diagnosis, python, locations.values())
        for backend in backends.values()
        for diagnosis in _diagnose(backend, system, python, locations.get(backend.server_option or ""))
    ]
    if as_json:
        checks = [diagnosis.to_dict() for diagnosis in diagnoses]
        print(json.dumps({"format": FORMAT, "system": system.to_dict(), "checks": checks}, indent=2))
    else:
        _print_tables(system, diagnoses)


def _diagnose(backend: Backend, system: System, python: str | None, server: str | None) -> Iterator[Diagnosis]:
    """Yield the backend's diagnoses. A missing package or an error becomes a diagnosis too."""
    if missing := [package for package in backend.packages if package not in system.libraries]:
        yield Diagnosis(
            runtime=backend.title,
            state="absent",
            detail="not installed",
            remedy=f"Run `pip install {' '.join(missing)}`",
        )
        return
    try:
        with backend.plugin_errors_as(Failure):
            yield from backend.diagnose(system, python, server)
    except (Skip, Failure, UsageError) as error:
        yield Diagnosis(
            runtime=backend.title, state="absent" if isinstance(error, Skip) else "fails", detail=str(error)
        )


def _redact_paths(diagnosis: Diagnosis, python: str | None, locations: Iterable[str]) -> Diagnosis:
    """Remove private paths and credentials from a diagnosis, in place, since people paste it into bug reports."""
    folders = {str(user_path(location).parent): "..." for location in locations if "://" not in location}
    if python:
        folders[str(Path(python).parent.parent)] = "ENV"
    if diagnosis.detail:
        for folder, placeholder in folders.items():
            if len(folder) > 1:
                diagnosis.detail = diagnosis.detail.replace(folder, placeholder)
        diagnosis.detail = redact_secrets(without_paths(diagnosis.detail))
    return diagnosis


def _print_tables(system: System, diagnoses: list[Diagnosis]) -> None:
    console = make_console()
    print_line(console, labels.system_line(system), "dim")
    devices = [["cpu", system.cpu.name, format_size(system.memory_gb or 0), ""]]
    devices += [
        [gpu.device, gpu.name, format_size(gpu.memory_gb or 0), " ".join(gpu.precisions)] for gpu in system.gpus
    ]
    devices += [["not usable", gpu.name, "", ""] for gpu in system.unused_gpus]
    header = ["Device", "Name", "Memory", "Native types"]
    print_table(
        console, tables.make_table("Devices", [dict(zip(header, row, strict=True)) for row in devices], {"Memory"})
    )
    rows = [
        {"Runtime": diagnosis.runtime, "On": diagnosis.device or "", "State": diagnosis.state}
        | {"Detail": ". ".join(filter(None, [diagnosis.detail, diagnosis.remedy]))}
        for diagnosis in diagnoses
    ]
    print_table(console, tables.make_table("Runtimes and servers", rows, set()))
    console.print()
    for warning in system.warnings:
        print_note(console, "warning", warning)
    print_unused_gpus(console, system)
