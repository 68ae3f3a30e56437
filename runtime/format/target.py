"""What the compiler knows about a device. Every decision follows from these fields, never from a name."""

from dataclasses import dataclass, field
from typing import Literal

from texelc.runtime.format.costs import AttentionCosts, ChainCosts, LayerCosts, ProductCosts, WinogradCosts

Kind = Literal["cpu", "desktop", "mobile"]

FEATURES = {
    "amd_swizzle": "The work-items of a wave can exchange values, through AMD's `ds_swizzle`.",
    "amd_wmma_gfx11": "The device has the matrix units of AMD's RDNA 3.",
    "amd_wmma_gfx12": "The device has the matrix units of AMD's RDNA 4.",
    "arm_mmul": "The device has Arm's extension `cl_arm_matrix_multiply`.",
    "arena_offsets": "Kernels take an arena and an offset, since sub-buffers make the driver's launches slow.",
    "dot_arm": "The device has Arm's four-way 8-bit dot product.",
    "dot_khr": "The device has Khronos's four-way 8-bit dot product, in OpenCL C 3.0.",
    "dot_qcom": "The device has Qualcomm's four-way 8-bit dot product.",
    "fp16": "Kernels convert halves natively, and on a mobile GPU multiply them. They still run without it.",
    "fp64": "Kernels can compute in double precision.",
    "image_from_buffer": "An image can lie over a buffer.",
    "intel_dpas_8": "The device has Intel's matrix units for sub-groups of 8, as the Arc A series does.",
    "intel_dpas_16": "The device has Intel's matrix units for sub-groups of 16, as the Arc B series does.",
    "intel_shuffle": "The work-items of a sub-group can exchange values, through `cl_intel_subgroups`.",
    "khr_shuffle": "The work-items of a sub-group can exchange values, through `cl_khr_subgroup_shuffle`.",
    "prefetch": "A hint can fetch memory into the cache early.",
    "ptx_async_copy": "Copies to local memory can bypass the registers, through NVIDIA's `cp.async`.",
    "ptx_chains": "A work-group can wait for others that have started.",
    "ptx_dp4a": "NVIDIA's `dp4a` sums the products of four bytes.",
    "ptx_mma": "NVIDIA's matrix units multiply halves and bytes.",
    "ptx_shuffle": "The work-items of a warp can exchange values, through NVIDIA's `shfl`.",
    "ptx_wgmma": "Hopper's `wgmma` and copy engine handle whole tiles, in up to all of a unit's local memory.",
    "x86_pairs": "The driver's compiler finds `pmaddwd`, which sums the products of two 16-bit integers.",
    "x86_avx2": "The driver reaches the processor's AVX2 instructions, which sum the products of two bytes.",
    "x86_vnni": "The driver reaches the processor's VNNI instructions, which sum the products of four bytes.",
}

SELF_TESTED = frozenset(
    (
        *("amd_wmma_gfx11", "amd_wmma_gfx12", "arm_mmul", "intel_dpas_8", "intel_dpas_16"),
        *("amd_swizzle", "intel_shuffle", "khr_shuffle"),
    )
)
"""A kernel with one of these features runs only on a device that passes a self-test. Others run its portable twin."""

VNNI_SOURCE = """\
typedef char bytes{bytes} __attribute__((ext_vector_type({bytes})));
uint{n} vnni{n}(uint{n}, bytes{bytes}, bytes{bytes}) __asm("llvm.x86.avx512.vpdpbusd.{bits}");
uint{n} dot_bytes{n}(uint{n} a, uint{n} b, uint{n} c) {{
  return vnni{n}(c, __builtin_astype(a, bytes{bytes}), __builtin_astype(b, bytes{bytes}));
}}"""
"""A device has the feature "x86_vnni" if this builds and is right, for vectors of 4, 8 and 16 words."""
AVX2_SOURCE = """\
typedef char thirty_two_bytes __attribute__((ext_vector_type(32)));
short16 sum_byte_pairs(thirty_two_bytes, thirty_two_bytes) __asm("llvm.x86.avx2.pmadd.ub.sw");
uint8 sum_short_pairs(short16, short16) __asm("llvm.x86.avx2.pmadd.wd");
uint8 dot_pairs(uint8 a, uint8 b, uint8 c) {
  const short16 pairs = sum_byte_pairs(__builtin_astype(a, thirty_two_bytes), __builtin_astype(b, thirty_two_bytes));
  return as_uint8(as_short16(c) + pairs);
}
uint8 add_halves(uint8 a) { return sum_short_pairs(as_short16(a), (short16)(1)); }"""
"""A device has the feature "x86_avx2" if this builds and is right."""


@dataclass(frozen=True)
class UnitLimits:
    """What one compute unit of a GPU holds at once. The defaults are those of NVIDIA's H200."""

    registers: int = 1 << 16
    registers_per_item: int = 255
    """With more than these, a work-item spills, or the device runs much more slowly."""
    spare_registers: int = 40
    """A work-item needs these for addresses and counters, beside those for data."""
    local_memory: int = 224_000
    items: int = 2048
    groups: int = 32

    @property
    def register_budget(self) -> int:
        """A work-item may keep so many 32-bit registers of data."""
        return self.registers_per_item - self.spare_registers

    @property
    def is_small(self) -> bool:
        """Tells whether unrolled loops would spill, since a compiler issues all their loads first."""
        return self.register_budget < 128


MALI_UNIT = UnitLimits(registers=1 << 15, registers_per_item=64, spare_registers=16, local_memory=1 << 17, items=1024)
"""A Mali's local memory is ordinary cached memory, so it does not limit the work-groups of a unit as others' does."""
ADRENO_UNIT = UnitLimits(registers=49152, registers_per_item=96, spare_registers=24, local_memory=32768, groups=16)
"""An Adreno allows twice as many registers, but then runs too few waves to hide its loads."""
INTEL_UNIT = UnitLimits(registers=114_688, registers_per_item=64, spare_registers=20, local_memory=65536, items=1792)
"""The unit is a subslice of 16 vector engines. With more registers, the compiler halves its SIMD width to 8."""
XE2_UNIT = UnitLimits(registers=1 << 17, registers_per_item=128, spare_registers=32, local_memory=131072, items=2048)
"""The unit is an Xe-core of 8 vector engines. Their registers are twice as wide, and SIMD16 is the narrowest."""
RADEON_UNIT = UnitLimits(registers=1 << 16, registers_per_item=256, spare_registers=64, local_memory=65536, items=1024)


@dataclass(frozen=True)
class Target:
    name: str
    """A label for people, and the key of tuning records."""
    kind: Kind
    """Which shape of each schedule suits the device."""
    driver: str = ""
    compute_units: int = 1
    vector_width: int = 4
    """Floats in one native vector on a CPU; 4 on a GPU."""
    max_work_group: int = 256
    work_group_multiple: int = 1
    local_memory: int = 32768
    max_allocation: int = 1 << 30
    alignment: int = 128
    """Bytes to which the start of a sub-buffer is aligned."""
    max_image_width: int = 0
    """Pixels; 0 on a device without images."""
    max_image_height: int = 0
    image_pitch_alignment: int = 0
    """Pixels; with `image_base_alignment`, applies to images laid over a buffer."""
    image_base_alignment: int = 0
    features: tuple[str, ...] = ()
    """Any of `FEATURES`."""
    texture_cost: float = 1.0
    """Time of a network in textures over its time in buffers."""
    launch_us: float = 5.0
    gflops: float = 100.0
    """Sustained fp32 rate. With `launch_us` and `bandwidth_gbs`, the scheduler's cost model."""
    bandwidth_gbs: float = 10.0
    unit: UnitLimits = UnitLimits()
    product_costs: tuple[ProductCosts, ...] = ()
    attention_costs: tuple[AttentionCosts, ...] = ()
    winograd_costs: WinogradCosts | None = None
    layer_costs: LayerCosts | None = None
    """These four hold costs that were fitted on the device. Where one is missing, the compiler has its own."""
    chain_costs: ChainCosts = field(default_factory=ChainCosts)

    def __post_init__(self) -> None:
        if self.kind == "mobile" and self.unit == UnitLimits():  # a profile that gives none gets the tightest
            object.__setattr__(self, "unit", MALI_UNIT)

    @property
    def largest_local_memory(self) -> int:
        """A work-group may take so many bytes, if it takes them as one large array."""
        return self.unit.local_memory if self.has("ptx_wgmma") else self.local_memory

    def roofline(self, flops: float, traffic: float) -> float:
        """Returns the seconds that some operations or some bytes take at its rates, whichever is longer."""
        return 1e-9 * max(flops / self.gflops, traffic / self.bandwidth_gbs)

    def has(self, *features: str) -> bool:
        return all(feature in self.features for feature in features)
