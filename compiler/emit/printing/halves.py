"""The C helpers for half precision.

Each has two forms. A kernel that is marked `ocl.half` computes in `half` where the driver has cl_khr_fp16. Any other
kernel, and that one elsewhere, holds an f16 in a `float`. So no plan needs the extension.
"""

NATIVE = """\
#ifdef cl_khr_fp16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define NATIVE_HALF
#endif"""

REAL = """\
#ifdef NATIVE_HALF
typedef half{n} real{n};
#define round_to_half{n} convert_half{n}_rte
#else
typedef float{n} real{n};
float{n} round_to_half{n}(float{n} x) {{
  ushort{n} h;
  vstore_half{n}_rte(x, 0, (half*)&h);
  return vload_half{n}(0, (const half*)&h);
}}
#endif"""

# Some drivers split vloada_half into one access for each element. These move the bits at once.
LOAD_ALIGNED = """\
#ifdef NATIVE_HALF
#define load_reals{n}(p) (*(__global const half{n}*)(p))
#define load_halves{n}(p) convert_float{n}(load_reals{n}(p))
#else
#define load_reals{n} load_halves{n}
float{n} load_halves{n}(__global const half* p) {{
  const uint{words} h = *(__global const uint{words}*)p;
  return vload_half{n}(0, (const half*)&h);
}}
#endif"""

STORE_ALIGNED = """\
#ifdef NATIVE_HALF
#define store_halves{n}(x, p) *(__global half{n}*)(p) = convert_half{n}_rte(x)
#else
void store_halves{n}(float{n} x, __global half* p) {{
  uint{words} h;
  vstore_half{n}_rte(x, 0, (half*)&h);
  *(__global uint{words}*)p = h;
}}
#endif"""

PACK = """\
#ifdef NATIVE_HALF
#define pack_halves{n}(x) as_uint{words}(convert_half{n}_rte(x))
#else
uint{words} pack_halves{n}(float{n} x) {{
  uint{words} h;
  vstore_half{n}_rte(x, 0, (half*)&h);
  return h;
}}
#endif"""

UNPACK = "float{n} unpack_halves{n}(uint{words} h) {{ return vload_half{n}(0, (const half*)&h); }}"

READ_TEXEL = """\
#ifdef NATIVE_HALF
#define read_image_reals read_imageh
#else
#define read_image_reals read_imagef
#endif"""

WORDS = {2: "", 4: "2", 8: "4", 16: "8"}
