"""Expands a request into blocks of specs, and refuses one that is pointless or too large."""

from collections.abc import Iterator, Mapping

from veribench.core.common.errors import UsageError
from veribench.core.schema import System
from veribench.utils.config import ModelInfo
from veribench.utils.models.scripts import inspect_script
from veribench.utils.options.request import Entry, Request
from veribench.utils.planning.backend import Backend
from veribench.utils.planning.blocks import PLAIN_AXES, Block, best_device, points, shared_fields
from veribench.utils.planning.entries import entries_of
from veribench.utils.planning.model_blocks import ModelBlocks
from veribench.utils.planning.references import with_the_reference
from veribench.utils.planning.unused import OptionsInUse

MAX_CELLS = 100_000
OF_A_SCRIPT = frozenset({"precision", "batch_size", "threads", "weights", "profile", "kernels_from"})


def expand(request: Request, system: System, backends: Mapping[str, Backend], dry_run: bool = False) -> list[Block]:
    entries, in_use = entries_of(request, bool(system.gpus), backends), OptionsInUse()
    if request.reference and (request.script or not (request.model or request.models)):
        raise UsageError("--reference needs --model, which names the models to rank against it. It takes no --script.")
    entries = with_the_reference(entries, request)
    built_in = [entry for entry in entries if not (request.script or entry.script)]
    models = ModelBlocks(request, system, backends, in_use, built_in, dry_run)
    blocks: list[Block] = []
    for entry in entries:
        if request.script or entry.script:
            in_use.add(OF_A_SCRIPT)
            blocks += _script_blocks(request, entry, system)
        else:
            blocks += models.of(entry)
    if blocks and blocks[0].error and all(block.error for block in blocks):
        raise blocks[0].error
    if not blocks:
        raise UsageError(
            "no built-in model matches these flags together. Name one with --model; see --list-benchmarks."
        )
    if (total := sum(block.size for block in blocks)) > MAX_CELLS:
        raise UsageError(f"the matrix has {total:,} cells, and the limit is {MAX_CELLS:,}. Shorten an axis.")
    in_use.refuse_the_rest(request, entries, blocks)
    return blocks


def _script_blocks(request: Request, entry: Entry, system: System) -> Iterator[Block]:
    axes = [points(name, getattr(entry, name)) for name in PLAIN_AXES if name in OF_A_SCRIPT]
    axes.append(points("batch_size", sorted(entry.batch_size) or [1]))
    for script in map(inspect_script, [entry.script] if entry.script else request.script):
        label = entry.name or entry.model or script.path.stem
        model = ModelInfo(label=label, source=entry.model, use_case=script.use_case, loader="script")
        possible = script.frameworks or [*entry.framework, "python"]
        framework = next((name for name in entry.framework if name in possible), possible[0])
        fixed = shared_fields(request, entry, model) | {
            "framework": framework,
            "mode": (entry.mode or [script.mode])[0],
            "script": str(script.path),
            "script_args": entry.script_args,
            **request.spec_options(OF_A_SCRIPT),
        }
        # Only a script that imports torch is told its device, through `self.device`.
        can_be_placed = framework == "pytorch" and framework in script.frameworks
        for device in entry.device or [best_device(system) if can_be_placed else "cpu"]:
            yield Block(model, script, True, bool(entry.device), fixed | {"device": device}, axes)
