"""The built-in targets. Those of named GPUs follow public `clinfo` output and data sheets; we have not run on them."""

import os
from dataclasses import replace

from texelc.runtime import reports
from texelc.runtime.common.errors import OptionError
from texelc.runtime.format.files.profiles import read_profile
from texelc.runtime.format.target import ADRENO_UNIT, INTEL_UNIT, MALI_UNIT, RADEON_UNIT, XE2_UNIT, Target

_ADRENO = Target(
    "adreno-650",
    "mobile",
    compute_units=3,
    max_work_group=1024,
    work_group_multiple=128,
    max_allocation=951 << 20,
    max_image_width=16384,
    max_image_height=16384,
    image_pitch_alignment=64,
    image_base_alignment=64,
    features=("dot_qcom", "fp16", "image_from_buffer"),
    texture_cost=0.8,
    launch_us=67.0,
    gflops=400.0,
    bandwidth_gbs=25.0,
    unit=ADRENO_UNIT,
)
_MALI = Target(
    "mali-g610",
    "mobile",
    compute_units=4,
    max_work_group=1024,
    work_group_multiple=16,
    max_allocation=1 << 31,
    max_image_width=65536,
    max_image_height=65536,
    image_pitch_alignment=64,
    image_base_alignment=32,
    features=("dot_khr", "fp16", "image_from_buffer"),
    texture_cost=1.2,
    launch_us=41.0,
    gflops=200.0,
    bandwidth_gbs=20.0,
    unit=MALI_UNIT,
)
_ARC = Target(
    "intel-arc-a770",
    "desktop",
    compute_units=32,
    max_work_group=512,
    work_group_multiple=32,
    local_memory=65536,
    max_allocation=(1 << 32) - 8192,
    max_image_width=16384,
    max_image_height=16384,
    features=("dot_khr", "fp16", "intel_dpas_8", "intel_shuffle"),
    texture_cost=1.2,
    launch_us=10.0,
    gflops=11500.0,
    bandwidth_gbs=460.0,
    unit=INTEL_UNIT,
)
_RADEON = Target(
    "amd-rx-7900-xtx",
    "desktop",
    compute_units=96,
    work_group_multiple=32,
    local_memory=65536,
    max_allocation=1 << 32,
    alignment=256,
    features=("amd_swizzle", "amd_wmma_gfx11", "fp16", "fp64"),
    texture_cost=1.2,
    launch_us=6.0,
    gflops=19000.0,
    bandwidth_gbs=800.0,
    unit=RADEON_UNIT,
)
_SMALL_MALI = replace(_MALI, compute_units=2, max_allocation=1 << 29, features=("dot_arm", "fp16", "image_from_buffer"))
"""These come with two cores, in devices with little memory, and mostly with drivers from before OpenCL 3.0."""
_TARGETS = (
    Target(
        "cpu",
        "cpu",
        compute_units=4,
        vector_width=8,
        max_work_group=1024,
        max_allocation=1 << 31,
        max_image_width=16384,
        max_image_height=16384,
        texture_cost=5.0,
        launch_us=3.0,
        gflops=200.0,
        bandwidth_gbs=20.0,
    ),
    Target(
        "desktop-gpu",
        "desktop",
        compute_units=48,
        work_group_multiple=32,
        max_allocation=1 << 31,
        alignment=512,
        max_image_width=16384,
        max_image_height=16384,
        features=("arena_offsets",),
        texture_cost=1.2,
        launch_us=6.5,
        gflops=10000.0,
        bandwidth_gbs=400.0,
    ),
    _ADRENO,
    replace(_ADRENO, name="adreno-740", compute_units=6, gflops=1100.0, bandwidth_gbs=50.0),
    replace(_ADRENO, name="adreno-750", compute_units=6, gflops=1500.0, bandwidth_gbs=55.0),
    replace(
        _SMALL_MALI,
        name="mali-g52",
        max_work_group=384,
        work_group_multiple=8,
        gflops=30.0,
        bandwidth_gbs=6.0,
        unit=replace(MALI_UNIT, registers=768 * 32, items=768),
    ),
    replace(_SMALL_MALI, name="mali-g57", max_work_group=512, gflops=50.0, bandwidth_gbs=12.0),
    _MALI,
    replace(
        _MALI,
        name="mali-g720",
        features=("arm_mmul", *_MALI.features, "khr_shuffle"),
        compute_units=10,
        gflops=1200.0,
        bandwidth_gbs=45.0,
    ),
    Target(
        "intel-iris-xe",
        "desktop",
        compute_units=6,
        work_group_multiple=32,
        local_memory=65536,
        max_allocation=1 << 31,
        max_image_width=16384,
        max_image_height=16384,
        features=("dot_khr", "fp16", "intel_shuffle"),
        texture_cost=1.2,
        launch_us=10.0,
        gflops=1300.0,
        bandwidth_gbs=50.0,
        unit=INTEL_UNIT,
    ),
    _ARC,
    replace(
        _ARC,
        name="intel-arc-b580",
        compute_units=20,
        features=("dot_khr", "fp16", "fp64", "intel_dpas_16", "intel_shuffle"),
        gflops=9000.0,
        bandwidth_gbs=380.0,
        unit=XE2_UNIT,
    ),
    _RADEON,
    replace(
        _RADEON,
        name="amd-rx-9070",
        compute_units=56,
        features=("amd_swizzle", "amd_wmma_gfx12", "fp16", "fp64"),
        gflops=12000.0,
        bandwidth_gbs=530.0,
    ),
)
BUILT_IN = {target.name: target for target in _TARGETS}


def resolve(name_or_path: str | os.PathLike[str]) -> Target:
    """Returns a built-in target, or one read from a JSON profile or from the report of a harness."""
    name = os.fspath(name_or_path)
    if name in BUILT_IN:
        return BUILT_IN[name]
    if not os.path.exists(name):
        raise OptionError(f'the target "{name}" is neither a profile file nor one of {", ".join(BUILT_IN)}')
    return reports.read(name).target if reports.is_report(name) else read_profile(name)
