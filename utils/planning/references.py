"""What a cell's quality is measured against: its own model as it was given, or the one that --reference names."""

from dataclasses import replace
from itertools import islice

from veribench.core.schema import Cell, Spec
from veribench.core.schema.axes import kind_of_device
from veribench.utils.config import registry
from veribench.utils.inputs.shapes import fixed_batch
from veribench.utils.options.request import Entry, Request
from veribench.utils.planning.blocks import Block
from veribench.utils.planning.cells import CellPlanner

AS_IT_IS: dict[str, object] = {"variant": "eager", "kernels_from": "local"} | dict.fromkeys(
    ["variant_source", "provider", "runtime", "options_name", "calibration"]
)
OF_THE_MODEL = (
    "model",
    "source",
    "use_case",
    "architecture",
    "kwargs",
    "inputs",
    "batch_axis",
    "data",
    "server",
    "trust_code",
)


def with_the_reference(entries: list[Entry], request: Request) -> list[Entry]:
    """The reference comes first. One that is not among the models is timed as it is, like the first of them."""
    if not request.reference or not entries:
        return entries
    named = [entry for entry in entries if entry.is_named(request.reference)]
    if named:
        return named + [entry for entry in entries if not entry.is_named(request.reference)]
    alike = entries[0].model_dump(
        include={"batch_size", "threads", "device", "use_case", "script_args", "data", "columns"}
    )
    given = {name: getattr(entries[0], name) for name in ("shape", "inputs", "batch_axis", "architecture")}
    return [Entry(model=request.reference, **alike, **given), *entries]


class References:
    def __init__(self, planner: CellPlanner, named: Block | None) -> None:
        """`named`: a block of the model that --reference names."""
        self._planner = planner
        self._named = named
        self._cells: dict[str, Cell] = {}

    def add_to(self, cell: Cell, block: Block) -> None:
        if cell.skip or not (cell.spec.data or cell.spec.reference):
            return
        if not registry().workload(cell.spec.use_case, cell.spec.mode).is_scored:
            return
        theirs = self._named or block
        spec = _as_it_is(cell.spec, theirs)
        if (key := spec.model_dump_json()) not in self._cells:
            self._cells[key] = self._planned(spec, theirs)
        if (reference := self._cells[key]).skip:
            cell.skip = f"its quality cannot be judged, since the reference cannot run: {reference.skip}"
        elif (cell.spec.data and cell.spec.data.digest) != (spec.data and spec.data.digest):
            cell.skip = "it is not scored on the same samples as the reference. Give both the same `data`"
        else:
            cell.reference = reference

    def _planned(self, spec: Spec, block: Block) -> Cell:
        """Like the cell where it can be, and else on the CPU or at a batch of its own."""
        changes: list[dict[str, object]] = [{}, {"device": "cpu"}]
        changes += [{"device": "cpu", "batch_size": each.batch_size} for each in islice(block.specs(), 1)]
        changes += [{"device": "cpu", "batch_size": size} for size in fixed_batch(block.model.inputs, [])]
        for change in changes:
            cell = self._planner.cell(spec.model_copy(update=change), replace(block, warnings=[]))
            if not cell.skip:
                break
        cell.id += "/reference"
        return cell


def _as_it_is(spec: Spec, theirs: Block) -> Spec:
    model, fields = theirs.model, dict(AS_IT_IS)
    backend = registry().backends[registry().loaders[model.loader].home]
    if model.source != spec.source:
        own = next(theirs.specs())
        fields |= {name: getattr(own, name) for name in OF_THE_MODEL}
        if registry().workload(model.use_case, spec.mode).own_models and spec.inputs:
            fields["inputs"] = spec.inputs
    params = registry().workload(model.use_case, spec.mode).params_on(backend.name)
    can_go_there = kind_of_device(spec.device) in backend.devices or (spec.device, spec.framework) == (
        "auto",
        backend.name,
    )
    fields |= {
        "framework": backend.name,
        "precision": model.precision or "fp32",
        "device": spec.device if can_go_there else theirs.fixed["device"],
        "params": {name: value for name, value in spec.params.items() if name in params},
    }
    return spec.model_copy(update=fields)
