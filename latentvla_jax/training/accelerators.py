"""The memory and peak throughput of accelerators, from their datasheets."""

import re
from typing import NamedTuple

from latentvla_jax.utils.errors import InputError


class AcceleratorSpec(NamedTuple):
    """The specification of one accelerator.

    Attributes:
        tflops: the dense bf16 peak.
        pattern: matches JAX's `device_kind`, in lowercase and without separators.
    """

    gigabytes: float
    tflops: float
    pattern: str


ACCELERATORS = {
    "v4": AcceleratorSpec(32, 275, "tpuv4"),
    "v5e": AcceleratorSpec(16, 197, "tpuv5(e|lite)"),
    "v5p": AcceleratorSpec(95, 459, "tpuv5p?"),
    "v6e": AcceleratorSpec(32, 918, "tpuv6(e|lite)"),
    "a100-40": AcceleratorSpec(40, 312, "a100(sxm4|pcie)?40gb"),
    "a100-80": AcceleratorSpec(80, 312, "a100(sxm4)?80gb(pcie)?"),
    "h100": AcceleratorSpec(80, 989, "h100(80gb)?(hbm3|sxm5?)?"),
    "h100-pcie": AcceleratorSpec(80, 756, "h100pcie"),
    "h100-nvl": AcceleratorSpec(94, 835, "h100nvl"),
    "h200": AcceleratorSpec(141, 989, "h200(sxm5?)?"),
    "h200-nvl": AcceleratorSpec(141, 835, "h200nvl"),
    "b200": AcceleratorSpec(180, 2250, "b200"),
}


def find_accelerator(device_kind: str) -> AcceleratorSpec | None:
    """Returns the accelerator with this key or JAX `device_kind`. Prefixes such as "a100" are ambiguous: None."""
    normalized = re.sub(r"^nvidia|[\s_-]", "", device_kind.lower())
    matches = (spec for spec in ACCELERATORS.values() if re.fullmatch(spec.pattern, normalized))
    return ACCELERATORS.get(device_kind.lower()) or next(matches, None)


def get_accelerator_bytes(device_kind: str) -> int:
    """Returns the memory of one accelerator in bytes."""
    if spec := find_accelerator(device_kind):
        return int(spec.gigabytes * 1e9)
    raise InputError(
        f"Unknown --device_kind {device_kind!r}. Choose from {', '.join(ACCELERATORS)}, or pass --device_gb."
    )
