"""Translates between this process's GPU numbers and the driver's, since a server may see other GPUs than we do."""

import os

from veribench.core.common.errors import Skip

CUDA, HIP = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


def visible_gpus(variable: str) -> list[str] | None:
    """Return the driver's ids of the GPUs that `variable` leaves visible, in order, or None if it is not set."""
    if variable not in os.environ:
        return None
    return [gpu.strip() for gpu in os.environ[variable].split(",") if gpu.strip()]


def environment_for_one_gpu(index: int) -> dict[str, str]:
    """Return the environment variables under which a child process sees only our `cuda:index`."""
    narrowed = {CUDA: str(index)}
    for variable in (CUDA, HIP):
        if (gpus := visible_gpus(variable)) is not None:
            if index >= len(gpus):
                raise Skip(f"{variable}={os.environ[variable]} leaves no cuda:{index}")
            narrowed[variable] = gpus[index]
    return narrowed


def device_name_for(driver_id: str) -> str:
    """Return the device name, such as `cuda:0`, of the GPU with this driver id, or `gpu` if it is hidden from us."""
    gpus = visible_gpus(HIP) or visible_gpus(CUDA)
    if gpus is None:
        return f"cuda:{driver_id}" if driver_id.isdecimal() else "gpu"
    return f"cuda:{gpus.index(driver_id)}" if driver_id in gpus else "gpu"
