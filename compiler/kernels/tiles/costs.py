"""The costs by which default tiles are chosen, for each unit that multiplies.

A target's profile may hold costs that `benchmarks/fit_costs.py` has fitted on its device. NVIDIA's GPUs otherwise take
those below, which were fitted on an H200, or for a producer on an H100. Any other GPU takes nominal ones, which follow
from its own peak rates.
"""

from dataclasses import replace

from texelc.compiler.kernels.base.occupancy import WARP
from texelc.compiler.kernels.tiles.units import TERMS, MatrixUnit
from texelc.runtime.format.costs import AttentionCosts, ProductCosts
from texelc.runtime.format.target import Target

PLAIN = "lanes"
"""This name stands for a GPU's plain lanes, beside those of its matrix units."""
MULTIPLY_ADDS = 1024
"""On a matrix unit, `ProductCosts.multiply` is the time of this many."""

_PRODUCTS_ON_HOPPER = (
    ProductCosts(
        PLAIN,
        multiply=0.0951,
        read=0.219,
        byte=0.00706,
        barrier=4.46,
        latency=112.0,
        result=0.0584,
        byte_in_registers=0.00459,
        partial_sector=0.947,
        byte_of_taps=0.00075,
        warps_to_fill=5.77,
    ),
    ProductCosts(
        "mma",
        multiply=0.083,
        read=0.0,
        byte=0.0128,
        barrier=8.74,
        latency=302.0,
        result=0.139,
        byte_in_registers=0.0,
        partial_sector=0.3,
        byte_of_taps=0.00114,
        warps_to_fill=3.6,
    ),
    ProductCosts(
        "wgmma",
        multiply=0.0247,
        read=0.0,
        byte=0.00662,
        barrier=6.28,
        latency=594.0,
        result=0.123,
        byte_in_registers=0.0163,
        partial_sector=0.3,
        byte_of_taps=0.001,
        warps_to_fill=4.58,
    ),
    ProductCosts(
        "halo-mma",
        multiply=0.0115,
        read=0.162,
        byte=0.0169,
        barrier=14.1,
        latency=45.9,
        result=0.157,
        byte_in_registers=0.0,
        partial_sector=0.3,
        byte_of_taps=0.0,
        warps_to_fill=2.61,
    ),
    ProductCosts(
        "halo-wgmma",
        multiply=0.0,
        read=0.765,
        byte=0.00559,
        barrier=5.41,
        latency=383.0,
        result=0.114,
        byte_in_registers=0.0163,
        partial_sector=0.3,
        byte_of_taps=0.0,
        warps_to_fill=6.26,
    ),
    ProductCosts(
        "producer-wgmma",
        multiply=0.273,
        read=0.0008,
        byte=0.00621,
        barrier=80.8,
        latency=183.0,
        result=0.059,
        byte_in_registers=0.0,
        partial_sector=0.0,
        byte_of_taps=0.00356,
        warps_to_fill=8.43,
    ),
)
_ATTENTION_ON_HOPPER = (
    AttentionCosts(
        "mma", score=0.05, multiply=0.00046875, read=0.005, row=0.625, copy=0.03, result=0.05, latency=200.0
    ),
    AttentionCosts("wgmma", score=0.04, multiply=0.00028125, read=0.0, row=1.4, copy=0.035, result=0.05, latency=200.0),
    AttentionCosts(
        "producer-wgmma", score=0.0588, multiply=0.000306, read=0.0, row=0.112, copy=0.04, result=0.05, latency=523.0
    ),
)

# The nominal costs rest on what GPUs have in common. In a slot, a compute unit does one multiply-add of a warp.
_SLOTS_PER_READ = 2
"""Local memory feeds half as many words in a cycle as there are lanes."""
_SLOTS_PER_BARRIER = 32
_SLOTS_PER_SCORE = 12
"""A score is scaled, compared, exponentiated, summed and rounded."""
_SLOTS_PER_ROW = 4
"""In each step, the results of a query are rescaled."""
_CACHE_SPEEDUP = 3
"""The shared cache is about this much faster than memory."""
_LATENCY_NS = 400.0
_WARPS_TO_FILL = 4.0


def _slot(target: Target) -> float:
    return 2 * WARP * target.compute_units / target.gflops


def _nominal_product(target: Target, unit: MatrixUnit | None) -> ProductCosts:
    slot, byte = _slot(target), target.compute_units / (_CACHE_SPEEDUP * target.bandwidth_gbs)
    return ProductCosts(
        unit.name if unit else PLAIN,
        multiply=slot * MULTIPLY_ADDS / WARP / unit.speedup if unit else slot,
        read=slot * _SLOTS_PER_READ,
        byte=byte,
        barrier=slot * _SLOTS_PER_BARRIER,
        latency=_LATENCY_NS,
        result=2 * byte * _CACHE_SPEEDUP,
        byte_in_registers=slot * _SLOTS_PER_READ / (4 * WARP),
        partial_sector=1.0,
        byte_of_taps=slot / (4 * WARP),
        warps_to_fill=_WARPS_TO_FILL,
    )


def product_costs(target: Target, unit: MatrixUnit | None, prefix: str = "") -> ProductCosts:
    """A schedule with costs of its own gives a `prefix` for their name. Without such, it takes the unit's."""
    known = *target.product_costs, *(_PRODUCTS_ON_HOPPER if target.has("ptx_shuffle") else ())
    name = prefix + (unit.name if unit else PLAIN)
    if found := next((each for each in known if each.unit == name), None):
        return found
    return replace(product_costs(target, unit), unit=name) if prefix else _nominal_product(target, unit)


def attention_costs(target: Target, unit: MatrixUnit, prefix: str = "") -> AttentionCosts:
    known = *target.attention_costs, *(_ATTENTION_ON_HOPPER if target.has("ptx_shuffle") else ())
    if found := next((each for each in known if each.unit == prefix + unit.name), None):
        return found
    costs, slot = product_costs(target, unit), _slot(target)
    return AttentionCosts(
        prefix + unit.name,
        score=slot * _SLOTS_PER_SCORE / WARP,
        multiply=slot / WARP / unit.speedup,
        read=costs.read * unit.rhs.size / (2 * unit.columns * TERMS),
        row=slot * _SLOTS_PER_ROW,
        copy=2 * costs.byte,
        result=costs.result,
        latency=costs.latency,
    )
