"""Describes a device to the compiler, as a target."""

import pyopencl as cl

from texelc.runtime.format.target import Kind, Target
from texelc.runtime.opencl import queries
from texelc.runtime.opencl.devices import available

_IMAGE_PITCH_ALIGNMENT = 0x104A
_IMAGE_BASE_ADDRESS_ALIGNMENT = 0x104B


def describe(device: cl.Device) -> Target:
    """The target for a device, from its queries and extensions alone. Rates are estimates."""
    extensions = set(device.extensions.split())
    kind = _kind(device, extensions)
    images = bool(device.image_support)
    pitch = queries.uint_info(device, _IMAGE_PITCH_ALIGNMENT) if images else 0
    over_buffers = pitch > 0 and "cl_khr_image2d_from_buffer" in extensions
    nvidia = "cl_nv_device_attribute_query" in extensions
    qualcomm = any(name.startswith("cl_qcom_") for name in extensions)
    has_ptx = nvidia and device.compute_capability_major_nv >= 8
    features = {
        "arena_offsets": nvidia,
        "fp64": "cl_khr_fp64" in extensions,
        "image_from_buffer": over_buffers,
        "prefetch": kind == "cpu",
        **dict.fromkeys(("ptx_async_copy", "ptx_chains", "ptx_mma", "ptx_shuffle"), has_ptx),
    }
    vector_width = max(device.native_vector_width_float, 1) if kind == "cpu" else 4
    gflops = _estimate_gflops(device, kind, vector_width, nvidia)
    return Target(
        name=device.name.strip(),
        kind=kind,
        driver=f"{device.platform.name.strip()} {device.driver_version.strip()}",
        compute_units=device.max_compute_units,
        vector_width=vector_width,
        max_work_group=device.max_work_group_size,
        work_group_multiple=_work_group_multiple(device, kind, nvidia),
        local_memory=device.local_mem_size,
        max_allocation=device.max_mem_alloc_size,
        alignment=max(device.mem_base_addr_align // 8, 128),
        max_image_width=device.image2d_max_width if images else 0,
        max_image_height=device.image2d_max_height if images else 0,
        image_pitch_alignment=pitch if over_buffers else 0,
        image_base_alignment=queries.uint_info(device, _IMAGE_BASE_ADDRESS_ALIGNMENT) if over_buffers else 0,
        features=tuple(name for name, present in features.items() if present),
        texture_cost=5.0 if kind == "cpu" else 0.8 if qualcomm else 1.2,
        launch_us={"cpu": 3.0, "desktop": 6.0, "mobile": 50.0}[kind],
        gflops=gflops,
        bandwidth_gbs=round(min(max(gflops / 15, 10.0), 100.0 if kind == "cpu" else 3000.0), 1),
    )


def described_by(name: str, driver: str) -> cl.Device | None:
    """The device that a target of this name and driver describes."""
    for device in available():
        if (target := describe(device)).name == name and target.driver == driver:
            return device
    return None


def _kind(device: cl.Device, extensions: set[str]) -> Kind:
    if not device.type & (cl.device_type.GPU | cl.device_type.ACCELERATOR):
        return "cpu"
    if any(name.startswith(("cl_qcom_", "cl_arm_")) for name in extensions):
        return "mobile"
    return "desktop" if device.local_mem_type == cl.device_local_mem_type.LOCAL else "mobile"


def _work_group_multiple(device: cl.Device, kind: Kind, nvidia: bool) -> int:
    if kind == "cpu":
        return 1
    if nvidia:
        return int(device.warp_size_nv)
    try:
        return max(int(device.preferred_work_group_size_multiple), 1)
    except (cl.Error, AttributeError):  # The query dates from OpenCL 3.0.
        return min(64, int(device.max_work_group_size))


def _estimate_gflops(device: cl.Device, kind: Kind, vector_width: int, nvidia: bool) -> float:
    """Two thirds of the peak that typical hardware of this kind has at the device's size and clock."""
    lanes = {"cpu": 2 * vector_width, "desktop": 128 if nvidia else 64, "mobile": 64}[kind]
    # Some mobile drivers report a clock of 1 MHz.
    gigahertz = max(device.max_clock_frequency, 600) / 1000
    return float(round(device.max_compute_units * lanes * 2 * gigahertz * 2 / 3, 1))
