"""The kernels with which a device is measured and checked. They use what generated kernels use, in the same way."""

from texelc.runtime.format.plan import Kernel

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
