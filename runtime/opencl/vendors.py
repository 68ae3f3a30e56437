"""Tells who made a GPU, and what its maker's GPUs are like. The driver may be anyone's."""

from dataclasses import dataclass

import pyopencl as cl

from texelc.runtime.format.target import ADRENO_UNIT, INTEL_UNIT, MALI_UNIT, RADEON_UNIT, Kind, UnitLimits


@dataclass(frozen=True)
class Vendor:
    kind: Kind
    lanes: int
    """A typical compute unit does so many fp32 multiply-adds in a cycle."""
    unit: UnitLimits
    texture_cost: float = 1.2


NVIDIA = Vendor("desktop", 128, UnitLimits())
AMD = Vendor("desktop", 64, RADEON_UNIT)
INTEL = Vendor("desktop", 128, INTEL_UNIT)
QUALCOMM = Vendor("mobile", 256, ADRENO_UNIT, texture_cost=0.8)
ARM = Vendor("mobile", 64, MALI_UNIT)
_OTHER_DESKTOP = Vendor("desktop", 64, RADEON_UNIT)
_OTHER_MOBILE = Vendor("mobile", 32, MALI_UNIT)

_BY_ID = {
    0x1002: AMD,
    0x1010: _OTHER_MOBILE,  # Imagination
    0x10DE: NVIDIA,
    0x13B5: ARM,
    0x14E4: _OTHER_MOBILE,  # Broadcom
    0x5143: QUALCOMM,
    0x8086: INTEL,
}
_BY_NAME = {"amd": AMD, "arm": ARM, "intel": INTEL, "nvidia": NVIDIA, "qualcomm": QUALCOMM}
"""Arm's driver, Qualcomm's older ones and Apple's report the model of the GPU in place of a vendor ID."""


def vendor_of(gpu: cl.Device) -> Vendor:
    """An unknown maker's GPU counts as mobile unless it has local memory of its own."""
    name = "".join(gpu.vendor.lower().split()[:1])
    has_local_memory = gpu.local_mem_type == cl.device_local_mem_type.LOCAL
    return _BY_ID.get(gpu.vendor_id) or _BY_NAME.get(name) or (_OTHER_DESKTOP if has_local_memory else _OTHER_MOBILE)


def is_nvidia(device: cl.Device) -> bool:
    return vendor_of(device) is NVIDIA
