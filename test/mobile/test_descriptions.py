"""The target of each real GPU, from what its driver reports."""

from types import SimpleNamespace

import pyopencl as cl
import pytest

from texelc.compiler.kernels.tiles.units import units_of
from texelc.dialects.ocl import EXCHANGE_WIDTHS
from texelc.runtime.format.target import ADRENO_UNIT, INTEL_UNIT, MALI_UNIT, RADEON_UNIT, Target, UnitLimits
from texelc.runtime.opencl import description, failures, queries

LOCAL, GLOBAL = cl.device_local_mem_type.LOCAL, cl.device_local_mem_type.GLOBAL
RUSTICL = "cl_khr_fp16 cl_arm_shared_virtual_memory"
CUDA = "cl_nv_device_attribute_query cl_khr_fp64"


def gpu(vendor, vendor_id, units, megahertz, local_memory, extensions, **others):
    properties = {
        "name": "",
        "version": "OpenCL 3.0",
        "vendor": vendor,
        "vendor_id": vendor_id,
        "extensions": extensions,
        "driver_version": "1",
        "platform": SimpleNamespace(name="mock"),
        "type": cl.device_type.GPU,
        "local_mem_type": local_memory,
        "local_mem_size": 32768,
        "image_support": True,
        "image2d_max_width": 16384,
        "image2d_max_height": 16384,
        "max_compute_units": units,
        "max_clock_frequency": megahertz,
        "max_work_group_size": 1024,
        "max_work_item_sizes": [1024] * 3,
        "max_mem_alloc_size": 1 << 30,
        "mem_base_addr_align": 512,
        "warp_size_nv": 32,
    }
    return SimpleNamespace(**properties | others)


# The vendors' drivers are as public clinfo listings show them, and Mesa's mobile ones as they answer over a shim.
ADRENO_505 = gpu("QUALCOMM", 0xBF4D3C4B, 1, 1, LOCAL, "cl_khr_fp16 cl_qcom_ext_host_ptr cl_khr_image2d_from_buffer")
ADRENO_750 = gpu("QUALCOMM", 0x5143, 6, 1, LOCAL, "cl_khr_fp16 cl_qcom_ext_host_ptr cl_khr_image2d_from_buffer")
ADRENO_MESA = gpu("Qualcomm", 0x5143, 3, 1, GLOBAL, "cl_khr_fp16 cl_khr_image2d_from_buffer")
MALI_G71 = gpu("ARM", 0x60A00002, 8, 5, GLOBAL, "cl_khr_fp16", max_work_group_size=384, max_work_item_sizes=[256] * 3)
MALI_G610 = gpu("ARM", 0xA8670000, 4, 1000, GLOBAL, "cl_khr_fp16 cl_arm_import_memory")
MALI_MESA = gpu("Arm", 0x13B5, 4, 800, GLOBAL, "cl_khr_fp16")
RADEON_ROCM = gpu(
    "Advanced Micro Devices, Inc.",
    *(0x1002, 48, 2371, LOCAL, "cl_khr_fp16 cl_amd_device_attribute_query"),
    simd_per_compute_unit_amd=4,
    simd_width_amd=32,
)
# These follow the same GPUs' data sheets, with the extensions that each driver always lists.
RADEON_MESA = gpu("AMD", 0x1002, 96, 2371, GLOBAL, RUSTICL)
RADEON_CLVK = gpu("Unknown vendor", 0x1002, 96, 2371, LOCAL, "cl_khr_fp16 cl_arm_printf")
IRIS_XE = gpu("Intel(R) Corporation", 0x8086, 96, 1300, LOCAL, "cl_khr_fp16 cl_intel_subgroups")
IRIS_XE_MESA = gpu("Intel", 0x8086, 6, 1300, GLOBAL, RUSTICL)
H100 = gpu(
    "NVIDIA Corporation", 0x10DE, 132, 1980, LOCAL, CUDA, compute_capability_minor_nv=0, compute_capability_major_nv=9
)
V100 = gpu(
    "NVIDIA Corporation", 0x10DE, 80, 1530, LOCAL, CUDA, compute_capability_minor_nv=0, compute_capability_major_nv=7
)


@pytest.fixture
def describe(monkeypatch):
    monkeypatch.setattr(queries, "uint_info", lambda device, query: 64)
    monkeypatch.setattr(queries, "least_size", lambda device, query: min(device.sub_group_sizes))
    return description.describe


@pytest.mark.parametrize(
    ("devices", "kind", "unit", "likes_textures"),
    [
        ([ADRENO_505, ADRENO_750, ADRENO_MESA], "mobile", ADRENO_UNIT, True),
        ([MALI_G71, MALI_G610, MALI_MESA], "mobile", MALI_UNIT, False),
        ([RADEON_ROCM, RADEON_MESA, RADEON_CLVK], "desktop", RADEON_UNIT, False),
        ([IRIS_XE, IRIS_XE_MESA], "desktop", INTEL_UNIT, False),
        ([H100, V100], "desktop", UnitLimits(), False),
        ([gpu("", 7, 2, 500, GLOBAL, "")], "mobile", MALI_UNIT, False),
        ([gpu("Someone", 7, 2, 500, LOCAL, "cl_arm_printf")], "desktop", RADEON_UNIT, False),
    ],
)
def test_the_maker_decides_and_not_the_driver(describe, devices, kind, unit, likes_textures):
    for target in map(describe, devices):
        assert (target.kind, target.unit, target.texture_cost < 1) == (kind, unit, likes_textures)
        assert (target.vector_width, target.alignment) == (4, 128)


@pytest.mark.parametrize(
    ("device", "peak"),
    [
        (IRIS_XE, 1997),
        (IRIS_XE_MESA, 1997),
        (RADEON_ROCM, 29135),
        (RADEON_MESA, 29135),
        (H100, 66908),
        (MALI_G610, 512),
    ],
)
def test_the_rate_is_a_fair_share_of_the_peak(describe, device, peak):
    assert 0.5 * peak < describe(device).gflops < peak


XMX = "cl_intel_subgroups cl_intel_subgroup_local_block_io cl_intel_subgroup_matrix_multiply_accumulate"
MMUL = "cl_arm_matrix_multiply cl_khr_subgroup_shuffle"


@pytest.mark.parametrize(
    ("device", "changes", "unit", "exchange"),
    [
        (IRIS_XE, {}, None, "intel_shuffle"),
        (IRIS_XE, {"extensions": XMX, "sub_group_sizes": [8, 16, 32]}, "dpas8", "intel_shuffle"),
        (IRIS_XE, {"extensions": XMX, "sub_group_sizes": [16, 32]}, "dpas16", "intel_shuffle"),
        (RADEON_ROCM, {"name": "gfx1030"}, None, "amd_swizzle"),
        (RADEON_ROCM, {"name": "gfx1151"}, "wmma11", "amd_swizzle"),
        (RADEON_ROCM, {"name": "gfx1201"}, "wmma12", "amd_swizzle"),
        (RADEON_MESA, {"name": "gfx1100"}, None, None),
        (MALI_G610, {"extensions": MMUL}, "mmul", "khr_shuffle"),
        (MALI_G610, {"extensions": MMUL, "version": "OpenCL 2.1"}, None, None),
    ],
)
def test_a_driver_s_report_gives_the_matrix_unit_and_the_sub_groups(describe, device, changes, unit, exchange):
    target = describe(SimpleNamespace(**vars(device) | changes))
    assert [each.name for each in units_of(target)] == [unit] * bool(unit)
    assert next(filter(target.has, EXCHANGE_WIDTHS), None) == exchange


def test_features_follow_the_extensions(describe):
    assert describe(ADRENO_MESA).features == ("fp16", "image_from_buffer")
    assert describe(MALI_G610).features == ("fp16",)
    assert describe(V100).features == ("arena_offsets", "fp64")
    assert describe(H100).has("arena_offsets", "fp64", "ptx_async_copy", "ptx_chains", "ptx_mma", "ptx_shuffle")


def test_a_work_group_fits_in_one_dimension(describe):
    assert describe(MALI_G71).max_work_group == 256


def test_a_mobile_profile_without_limits_gets_few_registers():
    assert Target("board", "mobile").unit == MALI_UNIT


@pytest.mark.parametrize(("routine", "words"), [("clEnqueueNDRangeKernel", "registers"), ("clFinish", "resources")])
def test_a_lack_of_resources_is_not_called_a_lack_of_memory(routine, words):
    record = cl._cl._ErrorRecord(routine=routine, code=cl.status_code.OUT_OF_RESOURCES, msg="")
    message = str(failures.translate(cl.RuntimeError(record)))
    assert words in message and "out of memory" not in message
