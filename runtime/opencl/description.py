"""Describes a device to the compiler, as a target."""

import os

import pyopencl as cl

from texelc.runtime.format.target import XE2_UNIT, Kind, Target, UnitLimits
from texelc.runtime.opencl import queries, vendors, x86
from texelc.runtime.opencl.devices import available

_IMAGE_PITCH_ALIGNMENT = 0x104A
_IMAGE_BASE_ADDRESS_ALIGNMENT = 0x104B
_INTEL_SUB_GROUP_SIZES = 0x4108
_INTEL_HELD_WIDTHS = {"corei7": 4, "corei7-avx": 8, "core-avx2": 8}
_DPAS_EXTENSIONS = {"cl_intel_subgroup_matrix_multiply_accumulate", "cl_intel_subgroup_local_block_io"}


def describe(device: cl.Device) -> Target:
    """Returns the target for a device, from its queries and extensions alone. Its rates are estimates."""
    extensions = set(device.extensions.split())
    vendor = vendors.vendor_of(device) if device.type & (cl.device_type.GPU | cl.device_type.ACCELERATOR) else None
    kind: Kind = vendor.kind if vendor else "cpu"
    images = bool(device.image_support)
    pitch = queries.uint_info(device, _IMAGE_PITCH_ALIGNMENT) if images else 0
    over_buffers = pitch > 0 and "cl_khr_image2d_from_buffer" in extensions
    nvidia = "cl_nv_device_attribute_query" in extensions
    has_ptx = nvidia and device.compute_capability_major_nv >= 8
    vector_width = _vector_width(device) if kind == "cpu" else 4
    features = {
        "arena_offsets": nvidia,
        "dot_arm": "cl_arm_integer_dot_product_accumulate_int8" in extensions,
        # A CPU driver emulates it, more slowly than the portable form.
        "dot_khr": kind != "cpu" and "cl_khr_integer_dot_product" in extensions and "OpenCL 3" in device.version,
        "dot_qcom": "cl_qcom_dot_product8" in extensions,
        "fp16": "cl_khr_fp16" in extensions and vendor not in (None, vendors.NVIDIA),
        "fp64": "cl_khr_fp64" in extensions,
        "image_from_buffer": over_buffers,
        "prefetch": kind == "cpu",
        **dict.fromkeys(("ptx_async_copy", "ptx_chains", "ptx_dp4a", "ptx_mma", "ptx_shuffle"), has_ptx),
        "ptx_wgmma": has_ptx and (device.compute_capability_major_nv, device.compute_capability_minor_nv) == (9, 0),
        "x86_pairs": kind == "cpu" and "Intel" in device.platform.vendor,
        **{name: vector_width >= x86.WIDTHS[name] for name in (x86.features(device) if kind == "cpu" else ())},
        **(_sub_group_features(device, extensions) if vendor else {}),
    }
    units = _compute_units(device, extensions) if vendor else device.max_compute_units
    gflops = _estimate_gflops(device, units * (vendor.lanes if vendor else 2 * vector_width))
    return Target(
        name=device.name.strip(),
        kind=kind,
        driver=f"{device.platform.name.strip()} {device.driver_version.strip()}",
        compute_units=units,
        vector_width=vector_width,
        max_work_group=min(device.max_work_group_size, device.max_work_item_sizes[0]),  # launches have one dimension
        work_group_multiple=_work_group_multiple(device, kind, nvidia),
        local_memory=device.local_mem_size,
        max_allocation=device.max_mem_alloc_size,
        alignment=max(device.mem_base_addr_align // 8, 128),
        max_image_width=device.image2d_max_width if images else 0,
        max_image_height=device.image2d_max_height if images else 0,
        image_pitch_alignment=pitch if over_buffers else 0,
        image_base_alignment=queries.uint_info(device, _IMAGE_BASE_ADDRESS_ALIGNMENT) if over_buffers else 0,
        features=tuple(name for name, present in features.items() if present),
        texture_cost=vendor.texture_cost if vendor else 5.0,
        launch_us={"cpu": 3.0, "desktop": 6.0, "mobile": 50.0}[kind],
        gflops=gflops,
        bandwidth_gbs=round(min(max(gflops / 15, 10.0), 100.0 if kind == "cpu" else 3000.0), 1),
        unit=XE2_UNIT if features.get("intel_dpas_16") else vendor.unit if vendor else UnitLimits(),
    )


def described_by(name: str, driver: str) -> cl.Device | None:
    """Returns the device that a target of this name and driver describes."""
    for device in available():
        if (target := describe(device)).name == name and target.driver == driver:
            return device
    return None


def _vector_width(cpu: cl.Device) -> int:
    """A variable can hold Intel's runtime to older instructions, though it still reports the processor's width."""
    held = os.environ.get("CL_CONFIG_CPU_TARGET_ARCH", "") if "Intel" in cpu.platform.vendor else ""
    return min(max(cpu.native_vector_width_float, 1), _INTEL_HELD_WIDTHS.get(held, 16))


def _sub_group_features(gpu: cl.Device, extensions: set[str]) -> dict[str, bool]:
    """AMD's own driver has no extension for these, but names a device after its instruction set."""
    least_sub_group = queries.least_size(gpu, _INTEL_SUB_GROUP_SIZES) if extensions >= _DPAS_EXTENSIONS else 0
    instructions = gpu.name if "cl_amd_device_attribute_query" in extensions else ""
    return {
        "amd_swizzle": instructions.startswith("gfx"),
        "amd_wmma_gfx11": instructions.startswith("gfx11"),
        "amd_wmma_gfx12": instructions.startswith("gfx120"),
        "arm_mmul": "cl_arm_matrix_multiply" in extensions,
        "intel_dpas_8": least_sub_group == 8,
        "intel_dpas_16": least_sub_group == 16,
        "intel_shuffle": "cl_intel_subgroups" in extensions,
        "khr_shuffle": "cl_khr_subgroup_shuffle" in extensions and "OpenCL 3" in gpu.version,
    }


def _compute_units(gpu: cl.Device, extensions: set[str]) -> int:
    """Counts as Mesa does. Intel's own driver counts vector engines, and AMD's counts pairs of RDNA's units."""
    if any(name.startswith("cl_intel_subgroups") for name in extensions):
        return max(1, gpu.max_compute_units // 16)
    if "cl_amd_device_attribute_query" in extensions:
        return gpu.max_compute_units * max(1, gpu.simd_per_compute_unit_amd * gpu.simd_width_amd // vendors.AMD.lanes)
    return gpu.max_compute_units


def _work_group_multiple(device: cl.Device, kind: Kind, nvidia: bool) -> int:
    if kind == "cpu":
        return 1
    if nvidia:
        return int(device.warp_size_nv)
    try:
        return max(int(device.preferred_work_group_size_multiple), 1)
    except (cl.Error, AttributeError):  # The query dates from OpenCL 3.0.
        return min(64, int(device.max_work_group_size))


def _estimate_gflops(device: cl.Device, lanes: int) -> float:
    """Returns two thirds of the peak of so many multiply-adds in each cycle."""
    # Some mobile drivers report a clock of 1 MHz, and Intel's runtime none on other makers' processors.
    least = 600 if device.max_clock_frequency or not device.type & cl.device_type.CPU else 2500
    gigahertz = max(device.max_clock_frequency, least) / 1000
    return float(round(lanes * 2 * gigahertz * 2 / 3, 1))
