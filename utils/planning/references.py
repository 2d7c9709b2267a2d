"""Describes the reference that a cell's quality is compared with: its own model unoptimized, or that of --reference."""

from itertools import islice

from veribench.core.schema import Cell, Spec
from veribench.core.schema.axes import kind_of_device
from veribench.utils.config import registry
from veribench.utils.inputs.shapes import fixed_batch
from veribench.utils.planning.cells import Grid

# A reference has the default value of each of these.
OPTIMIZING_FIELDS = (
    *("variant", "variant_source", "kernels_from", "provider", "runtime", "options_name", "calibration"),
    *("rate", "batching", "kv_cache", "flash_attention", "micro_batch", "server_args"),
)
# These come from the reference's own spec where it is another model than the cell's.
MODEL_FIELDS = (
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


def needs_reference(cell: Cell) -> bool:
    """Return whether the cell will run and have its quality scored."""
    if cell.skip or not (cell.spec.data or cell.spec.reference):
        return False
    return registry().workload(cell.spec.use_case, cell.spec.mode).is_scored


def reference_spec(spec: Spec, reference_grid: Grid) -> Spec:
    """Return the spec that runs the grid's model unoptimized on its default backend, and otherwise like `spec`."""
    model, fields = reference_grid.model, {name: Spec.model_fields[name].default for name in OPTIMIZING_FIELDS}
    backend = registry().backends[registry().loaders[model.loader].native_backend]
    workload = registry().workload(model.use_case, spec.mode)
    if model.source != spec.source:
        first_spec = next(reference_grid.specs())
        fields |= {name: getattr(first_spec, name) for name in MODEL_FIELDS}
        if workload.own_models and spec.inputs:
            fields["inputs"] = spec.inputs
    params = workload.backend_params(backend.name)
    picks_its_device = spec.device == "auto" and spec.framework == backend.name
    can_use_device = kind_of_device(spec.device) in backend.devices or picks_its_device
    fields |= {
        "framework": backend.name,
        "precision": model.precision or "fp32",
        "device": spec.device if can_use_device else reference_grid.fixed["device"],
        "params": {name: value for name, value in spec.params.items() if name in params},
    }
    return spec.model_copy(update=fields)


def with_fallbacks(spec: Spec, reference_grid: Grid) -> list[Spec]:
    """Return the specs to try for a reference: as it is, then on the CPU, then also at a batch size of its own."""
    sizes = [first_spec.batch_size for first_spec in islice(reference_grid.specs(), 1)]
    sizes += fixed_batch(reference_grid.model.inputs, [])
    on_cpu = spec.model_copy(update={"device": "cpu"})
    return [spec, on_cpu, *(on_cpu.model_copy(update={"batch_size": size}) for size in sizes)]
