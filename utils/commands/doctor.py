"""--doctor: has each runtime and server really compute on each device."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from veribench.core.common.errors import Failure, Skip, UsageError
from veribench.core.common.files import user_path
from veribench.core.common.formatting import size
from veribench.core.process.credentials import hidden
from veribench.core.schema import FORMAT, System
from veribench.core.schema.replies import Diagnosis
from veribench.utils.machine.system import find_python, fingerprint
from veribench.utils.planning.backend import Backend
from veribench.utils.reports import tables
from veribench.utils.reports.private_paths import without_paths
from veribench.utils.reports.terminal import make_console, print_note, print_table, print_unused_gpus, say


def doctor(backends: Mapping[str, Backend], settings: Mapping[str, object], as_json: bool) -> None:
    """`settings`: the interpreter and the servers that the user named."""
    named = {name: str(value) for name, value in settings.items()}
    python = find_python(named.get("python"))
    system = fingerprint(python, remember=False)
    found = [
        _without_paths(each, python, named.values())
        for backend in backends.values()
        for each in _of_backend(backend, system, python, named.get(backend.server_option or ""))
    ]
    if as_json:
        print(
            json.dumps(
                {"format": FORMAT, "system": system.to_dict(), "checks": [each.to_dict() for each in found]}, indent=2
            )
        )
    else:
        _print(system, found)


def _of_backend(backend: Backend, system: System, python: str | None, server: str | None) -> Iterator[Diagnosis]:
    if missing := [package for package in backend.packages if package not in system.libraries]:
        yield Diagnosis(
            runtime=backend.title,
            state="absent",
            detail="not installed",
            remedy=f"Run `pip install {' '.join(missing)}`",
        )
        return
    try:
        with backend.blamed(Failure):
            yield from backend.diagnose(system, python, server)
    except (Skip, Failure, UsageError) as error:
        yield Diagnosis(
            runtime=backend.title, state="absent" if isinstance(error, Skip) else "fails", detail=str(error)
        )


def _without_paths(found: Diagnosis, python: str | None, named: Iterable[str]) -> Diagnosis:
    """A runtime's error may name its own files, and this goes into bug reports."""
    folders = {str(user_path(each).parent): "..." for each in named if "://" not in each}
    folders |= {str(Path(python).parent.parent): "ENV"} if python else {}
    if found.detail:
        for folder, stand_in in folders.items():
            if len(folder) > 1:
                found.detail = found.detail.replace(folder, stand_in)
        found.detail = hidden(without_paths(found.detail))
    return found


def _print(system: System, found: list[Diagnosis]) -> None:
    console = make_console()
    say(console, tables.system_line(system), "dim")
    devices = [["cpu", system.cpu.name, size(system.memory_gb or 0), ""]]
    devices += [[gpu.device, gpu.name, size(gpu.memory_gb or 0), " ".join(gpu.precisions)] for gpu in system.gpus]
    devices += [["not usable", gpu.name, "", ""] for gpu in system.unused_gpus]
    header = ["Device", "Name", "Memory", "Native types"]
    print_table(
        console, tables.table_of("Devices", [dict(zip(header, row, strict=True)) for row in devices], {"Memory"})
    )
    rows = [
        {"Runtime": each.runtime, "On": each.device or "", "State": each.state}
        | {"Detail": ". ".join(filter(None, [each.detail, each.remedy]))}
        for each in found
    ]
    print_table(console, tables.table_of("Runtimes and servers", rows, set()))
    console.print()
    for warning in system.warnings:
        print_note(console, "warning", warning)
    print_unused_gpus(console, system)
