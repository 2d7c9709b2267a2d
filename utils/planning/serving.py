"""What a load of requests adds to planning: the server's models, the loads, and whose machine it is."""

import os
from collections.abc import Mapping
from urllib.parse import urlsplit

from veribench.core.common.errors import UsageError
from veribench.core.common.files import digest
from veribench.core.schema import SERVING, System
from veribench.core.schema.axes import LOAD_AXES
from veribench.utils.config import ModelInfo, registry
from veribench.utils.machine.system import is_local
from veribench.utils.options.request import Entry, Request
from veribench.utils.planning.backend import Backend
from veribench.utils.planning.blocks import Fields

ATTACHED = "openai"  # the back end of --server, and its loader
MOST_NAMED = 10


def with_the_servers_model(request: Request, backends: Mapping[str, Backend]) -> Request:
    if not request.server:
        if ATTACHED in request.framework:
            raise UsageError(f"--framework {ATTACHED} needs --server URL.")
        return request
    for name in ("script", "preset", "reference", "export"):
        if getattr(request, name):
            raise UsageError(f"--{name} does not apply beside --server.")
    if request.model or request.models:
        return request
    if len(listed := backends[ATTACHED].models_at(request.server)) != 1:
        has = (
            f"has {', '.join(listed[:MOST_NAMED])}{', ...' if len(listed) > MOST_NAMED else ''}"
            if listed
            else "lists no model"
        )
        raise UsageError(f"the server at {request.server} {has}. Name one with --model.")
    return request.model_copy(update={"model": listed})


def on_the_server(name: str) -> ModelInfo:
    label = os.path.basename(name.rstrip("/")) if os.path.isabs(name) else name
    return ModelInfo(label=label, source=name, use_case=SERVING, loader=ATTACHED)


def under_load(model: ModelInfo, entry: Entry, request: Request) -> ModelInfo:
    """A model that runs in a server takes a load if one is asked for."""
    is_asked = entry.use_case == [SERVING] or (entry.concurrency or entry.rate or request.find_capacity)
    can_be = set(registry().loaders[model.loader].frameworks) & set(registry().workloads[SERVING].frameworks)
    return model.model_copy(update={"use_case": SERVING}) if is_asked and can_be else model


def check_load_settings(request: Request) -> None:
    if request.export or request.reference:
        raise UsageError(f"--{'export' if request.export else 'reference'} does not apply to a load of requests.")


def loads(entry: Entry, request: Request) -> list[Fields]:
    """One axis, since a cell has either a number of users or a rate."""
    if request.find_capacity:
        if entry.rate or len(entry.concurrency) > 1:
            raise UsageError("--find-capacity chooses the load. It takes no --rate, and one --concurrency as its most.")
        return [{"find_capacity": True, "most_users": next(iter(entry.concurrency), None)}]
    return [{name: value} for name in LOAD_AXES for value in sorted(set(getattr(entry, name)))] or [{"concurrency": 1}]


def system_of_the_server(url: str, client: System, backends: Mapping[str, Backend]) -> System:
    """Nothing of the client's hardware, since even loopback may be a tunnel. Each server has its own series."""
    address = backends[ATTACHED].identify(url)
    parts = urlsplit(address)
    mark = parts.fragment and f"#{parts.fragment}"
    return System(
        machine=digest(address, client.machine if is_local(url) else None, length=12),
        machine_name=f"The server at {parts.netloc}{parts.path.removesuffix('/v1')}{mark}",
        libraries={name: client.libraries[name] for name in ("aiohttp", "veribench") if name in client.libraries},
        warnings=client.warnings,
    )
