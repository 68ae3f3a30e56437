"""The kernels with which a device is measured and checked. They use what generated kernels use, in the same way."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from texelc.runtime.build.trials import Operand, Trial
from texelc.runtime.format.plan import ImageSpec, Kernel
from texelc.runtime.format.target import Target

SUSTAINED = 2 / 3
"""A good product reaches this share of the rate of bare multiply-adds."""
COPIED_BYTES = 128 << 20
CHAINS = 12
"""So many independent multiply-adds keep any pipeline full."""

NOTHING = Kernel("nothing", "kernel void nothing(global float* x) { if (x[0] == 1) x[1] = 1; }")

COPY = Kernel(
    "copy",
    "kernel void copy(global const float4* x, global float4* y) { y[get_global_id(0)] = x[get_global_id(0)]; }",
)

REVERSE = Kernel(
    "reverse",
    """kernel void reverse(global const float* x, global float* y) {
  local float shared[64];
  shared[get_local_id(0)] = x[get_global_id(0)];
  barrier(CLK_LOCAL_MEM_FENCE);
  y[get_global_id(0)] = shared[get_local_size(0) - 1 - get_local_id(0)];
}""",
)

ROUND = Kernel(
    "round_all",
    """kernel void round_all(global const float4* x, global half* y) {
  vstore_half4_rte(x[get_global_id(0)], get_global_id(0), y);
}""",
)

HALVES = Kernel(
    "halves",
    """#pragma OPENCL EXTENSION cl_khr_fp16 : enable
kernel void halves(global const half4* x, global float4* y) {
  const half4 value = x[get_global_id(0)];
  y[get_global_id(0)] = convert_float4(value * value + value);
}""",
)

_SAMPLER = "constant sampler_t nearest = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;\n"

SHIFT = Kernel(
    "shift",
    _SAMPLER
    + """kernel void shift(read_only image2d_t x, global float4* y) {
  const int width = get_image_width(x), at = get_global_id(0);
  y[at] = read_imagef(x, nearest, (int2)(at % width, at / width - 1));
}""",
)
"""It moves an image down by a row, so that its first row is the sampler's border."""


def arithmetic(lanes: int) -> Kernel:
    """Returns a kernel in which each work-item does `turns · CHAINS · lanes` multiply-adds, and no loads."""
    vector, chains = f"float{lanes}" if lanes > 1 else "float", [f"v{number}" for number in range(CHAINS)]
    return Kernel(
        "arithmetic",
        f"""kernel __attribute__((vec_type_hint({vector}))) void arithmetic(global {vector}* x, int turns) {{
  const {vector} a = x[get_global_id(0)], b = a + 1;
  {vector} {", ".join(f"{chain} = a + {number}" for number, chain in enumerate(chains))};
  for (int turn = 0; turn < turns; turn++) {{ {" ".join(f"{chain} = {chain} * a + b;" for chain in chains)} }}
  x[get_global_id(0)] = ({" + ".join(chains)}) * a;
}}""",
    )


def product(size: int, lanes: int, in_images: bool) -> Kernel:
    """Returns a product of two square matrices, in which each work-item computes four rows of one vector."""
    vector, across = f"float{lanes}", size // lanes

    def read(matrix: str, width: int, x: str, y: str) -> str:
        if in_images:
            return f"read_imagef({matrix}, nearest, (int2)({x}, {y}))"
        return f"((global const float{width}*){matrix})[({y}) * {size // width} + {x}]"

    weights = ", ".join(f"w{term} = " + read("b", lanes, "x", f"4 * k + {term}") for term in range(4))
    memory = "read_only image2d_t" if in_images else "global const float*"
    return Kernel(
        "product",
        f"""{_SAMPLER * in_images}kernel __attribute__((vec_type_hint({vector})))
void product({memory} a, {memory} b, global {vector}* c) {{
  const int x = get_global_id(0) % {across}, y = get_global_id(0) / {across} * 4;
  {vector} sums[4] = {{0, 0, 0, 0}};
  for (int k = 0; k < {size // 4}; k++) {{
    const {vector} {weights};
    #pragma unroll
    for (int row = 0; row < 4; row++) {{
      const float4 v = {read("a", 4, "k", "y + row")};
      sums[row] += v.x * w0 + v.y * w1 + v.z * w2 + v.w * w3;
    }}
  }}
  for (int row = 0; row < 4; row++) c[(y + row) * {across} + x] = sums[row];
}}""",
    )


def group_for(target: Target) -> int:
    return min(64, 1 << target.max_work_group.bit_length() - 1)


def timed(target: Target, memory: int) -> dict[str, tuple[Trial, float]]:
    """Returns the probes for a device with so many bytes, by what each counts, with its count in one launch."""

    def trial(kernel: Kernel, count: int, *operands: Operand, scalars: tuple[int, ...] = ()) -> Trial:
        items = math.gcd(count, group_for(target))
        return Trial(kernel, count // items, items, operands, scalars, False, 0)

    def floats(count: int, is_result: bool = True, image: ImageSpec | None = None) -> Operand:
        return Operand("float32", 4 * count, image, is_result=is_result)

    size, on_cpu = min(COPIED_BYTES, target.max_allocation, memory // 8) >> 12 << 12, target.kind == "cpu"
    lanes, turns = min(16, target.vector_width) if on_cpu else 1, 4096
    count = target.compute_units * (512 if on_cpu else 8192)
    found = {
        "launches": (trial(NOTHING, 1, floats(2)), 1),
        "bytes": (trial(COPY, size // 16, floats(size // 4, False), floats(size // 4)), 2 * size),
        "operations": (
            trial(arithmetic(lanes), count, floats(count * lanes), scalars=(turns,)),
            2.0 * count * turns * CHAINS * lanes,
        ),
    }
    side = min(2016 if target.kind == "desktop" else 480, target.max_image_height // 96 * 96)
    for name, in_images, width in ("images", True, 4), ("buffers", False, min(16, max(4, target.vector_width))):
        matrix = floats(side * side, False, ImageSpec(side // 4, side, "float32") if in_images else None)
        if side:
            operands = matrix, matrix, floats(side * side)
            found[f"products in {name}"] = (
                trial(product(side, width, in_images), side * side // (4 * width), *operands),
                1,
            )
    return found


def with_rates(target: Target, rates: Mapping[str, float]) -> Target:
    """Replaces a target's estimates, given what some of the `timed` probes count in a second.

    Only a mobile GPU may prefer images: the others' best kernels need buffers.
    """
    measured: dict[str, Any] = {}
    if "launches" in rates:
        measured["launch_us"] = 1e6 / rates["launches"]
    if "bytes" in rates:
        measured["bandwidth_gbs"] = rates["bytes"] / 1e9
    if "operations" in rates:
        measured["gflops"] = SUSTAINED * rates["operations"] / 1e9
    if "products in images" in rates and "products in buffers" in rates:
        cost = rates["products in buffers"] / rates["products in images"]
        measured["texture_cost"] = max(cost, 0 if target.kind == "mobile" else 1)
    return replace(target, **{name: float(f"{value:.3g}") for name, value in measured.items()})  # type: ignore[arg-type]
