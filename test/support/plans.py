"""Small plans written by hand, to test the runtime apart from the compiler."""

import math

import numpy as np

from texelc.plans.catalogue import Catalogue
from texelc.runtime.format import layouts
from texelc.runtime.format.plan import (
    Arena,
    Input,
    Kernel,
    Launch,
    Output,
    Plan,
    Port,
    Program,
    Scalar,
    Slice,
    Strided,
    Texture,
    Weight,
)
from texelc.runtime.format.signature import Declared, Signature
from texelc.runtime.model import Model
from texelc.runtime.plan_set import PlanSet

SCALE = np.arange(1, 9, dtype=np.float32)
SIGNATURE = Signature(
    (Declared("x", "float32", ("n", "c", "h", "w")),), (Declared("y", "float32", ("n", "c", "h", "w")),)
)

_COORDINATES = """
  int i = get_global_id(0), w = i % W, h = i / W % H, c = i / (W * H) % C, n = i / (W * H * C);
  int2 at = (int2)(w, (n * ((C + 3) / 4) + c / 4) * H + h);
"""
_GEOMETRY = "int C, int H, int W, int sn, int sc, int sh, int sw, int offset"
_ELEMENT = "[offset + n * sn + c * sc + h * sh + w * sw]"
_LOAD_BUFFER = f"""
kernel void load(global const float *x, global const float *k, global float *t, {_GEOMETRY}) {{
  {_COORDINATES} t[i] = x{_ELEMENT} * k[c];
}}"""
_LOAD_IMAGE = f"""
kernel void load(read_only image2d_t x, global const float *k, global float *t, {_GEOMETRY}) {{
  {_COORDINATES} float lanes[4]; vstore4(read_imagef(x, at), 0, lanes); t[i] = lanes[c % 4] * k[c];
}}"""
_STORE_BUFFER = f"""kernel void store(global const float *t, global float *y, {_GEOMETRY}) {{
  {_COORDINATES} y{_ELEMENT} = t[i] + 1;
}}"""
_STORE_IMAGE = f"""kernel void store(global const float *t, write_only image2d_t y, {_GEOMETRY}) {{
  {_COORDINATES} float lanes[4] = {{0}};
  if (c % 4) return;
  for (int lane = 0; lane < min(4, C - c); lane++) lanes[lane] = t[i + lane * H * W] + 1;
  write_imagef(y, at, vload4(0, lanes));
}}"""


def expected(x):
    return x * SCALE[: x.shape[1], None, None] + 1


def sample(shape, seed=0):
    """Small integers, so that results are exact in half precision too."""
    return np.random.default_rng(seed).integers(-99, 99, shape).astype(np.float32)


def _geometry(port):
    dense = Strided(layouts.dense_strides(port.shape, 4))
    layout = port.layout if isinstance(port.layout, Strided) else dense
    return tuple(map(Scalar, (*port.shape[1:], *(step // 4 for step in (*layout.strides, layout.offset)))))


def scale_and_shift(shape, laid_out=None):
    """`expected` in two launches, with a weight and a temporary in an arena."""
    x, y = (Port(name, "float32", shape, (laid_out or {}).get(name)) for name in "xy")
    count = math.prod(shape)
    temporary = Slice(0, 1024, 4 * count)
    kernels = (
        Kernel("load", _LOAD_IMAGE if isinstance(x.layout, Texture) else _LOAD_BUFFER),
        Kernel("store", _STORE_IMAGE if isinstance(y.layout, Texture) else _STORE_BUFFER),
    )
    scale = Weight("scale", SCALE.nbytes)
    steps = (
        Launch(0, (Input(0), scale, temporary, *_geometry(x)), (count,), (1,), ("/mul",), count, 8 * count),
        Launch(1, (temporary, Output(0), *_geometry(y)), (count,), (1,), ("/add",), count, 8 * count),
    )
    plan = Plan((x,), (y,), kernels, steps, (Arena(1024 + 4 * count),), target="by hand", regions=1)
    return Program(plan, {"scale": lambda: SCALE})


class ScaleAndShift:
    """Stands where the compiler does, and records what it is asked for."""

    def __init__(self):
        self.requests = []

    def specialise(self, request, progress=None):
        self.requests.append(request)
        return scale_and_shift(request.shapes["x"], request.layouts)


def dynamic_model(device, **declared):
    """A model of `expected` for any shape and layout, and the list of requests that it has made."""
    compiler = ScaleAndShift()
    return Model(Catalogue(SIGNATURE, compiler, declared=declared), device), compiler.requests


def signature_of(plan):
    sides = ([Declared(port.name, port.dtype, port.shape) for port in side] for side in (plan.inputs, plan.outputs))
    return Signature(*map(tuple, sides))


def fixed_model(device, program):
    return Model(PlanSet(signature_of(program.plan), [program]), device)
