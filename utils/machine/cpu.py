"""Reads the CPU's name, core counts and instruction sets."""

import platform
import re
import subprocess
import sys
from pathlib import Path

from veribench.core.common.precision import NUMBER_TYPES
from veribench.core.schema import Cpu

import psutil

RELEVANT_INSTRUCTION_SETS = re.compile(r"sse4_[12]|avx.*|amx.*|fma|f16c|asimd.*|neon|sve.*|sme.*|bf16|i8mm|fphp")


def has_native_support(cpu: Cpu, compute: str) -> bool:
    """Return whether the CPU has instructions for a number type, so that it need not emulate it."""
    instructions = NUMBER_TYPES[compute].cpu_instructions
    return not instructions or bool(instructions & set(cpu.instruction_sets))


def int8_saturates() -> bool:
    """Return whether int8 sums can overflow on this CPU, so that weights must be limited to 7 bits.

    Without VNNI, x86 adds int8 products in 16 bits.
    """
    sets = describe_cpu().instruction_sets
    return "avx2" in sets and not any("vnni" in name for name in sets)


def describe_cpu() -> Cpu:
    """Return a description of this machine's CPU."""
    read = {"linux": _read_linux, "darwin": _read_macos}.get(sys.platform, _read_cpuinfo)
    name, generation, flags = read()
    return Cpu(
        name=" ".join(name.split()) or platform.machine(),
        architecture=platform.machine(),
        generation=generation or None,
        cores=psutil.cpu_count(logical=False),
        logical_cores=psutil.cpu_count(),
        instruction_sets=sorted(filter(RELEVANT_INSTRUCTION_SETS.fullmatch, flags)),
    )


# Each of these readers returns the name, the generation and the feature flags.
def _read_linux() -> tuple[str, str, list[str]]:
    first_cpu = Path("/proc/cpuinfo").read_text(errors="replace").split("\n\n")[0]
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first_cpu.splitlines())}
    numbers = [fields[key] for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in fields]
    return (
        fields.get("model name", ""),
        "/".join(numbers),
        fields.get("flags", fields.get("Features", "")).split(),
    )


def _read_macos() -> tuple[str, str, list[str]]:
    text = subprocess.run(["/usr/sbin/sysctl", "machdep.cpu", "hw.optional"], capture_output=True, text=True).stdout
    fields = {key: value.strip() for key, _, value in (line.partition(":") for line in text.splitlines())}
    linux_names = {
        "arm.FEAT_BF16": "bf16",
        "arm.FEAT_FP16": "asimdhp",
        "arm.FEAT_I8MM": "i8mm",
        "avx1_0": "avx",
    }
    present = [key.removeprefix("hw.optional.") for key, value in fields.items() if value == "1"]
    return fields.get("machdep.cpu.brand_string", ""), "", [linux_names.get(key, key) for key in present]


def _read_cpuinfo() -> tuple[str, str, list[str]]:
    import cpuinfo

    info = cpuinfo.get_cpu_info()
    return info.get("brand_raw", ""), f"{info.get('family')}/{info.get('model')}", info.get("flags", [])
