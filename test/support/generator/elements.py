"""The families of ops that work on single elements, or move them."""

from math import prod

import numpy as np
from onnx import TensorProto, helper

_ACTIVATIONS = "Relu Relu Sigmoid Tanh HardSwish HardSigmoid LeakyRelu Elu Selu Softplus Softsign Mish Gelu"
_FUNCTIONS = "Abs Neg Exp Erf Sin Cos Atan Asinh Cosh Identity"


def activation(b):
    b.op(b.choice(*_ACTIVATIONS.split()), b.pick())


def function(b):
    b.op(b.choice(*_FUNCTIONS.split()), b.pick())


def partial_function(b):
    """Not finite at 0, so padding that leaks into a result shows."""
    positive = b.op("Add", b.op("Abs", b.pick()), b.number(0.5))
    if b.chance(0.6):
        b.op(b.choice("Log", "Sqrt", "Reciprocal"), positive)
    elif b.chance(0.6):
        b.op("Div", b.partner(positive), positive)
    else:
        b.op("Pow", positive, b.parameter(b.choice(2, 0.5, -1, 3, 1.5), np.float32))


def binary(b):
    x = b.pick()
    operands = [x, x if b.chance(0.1) else b.partner(x)]
    b.op(b.choice("Add", "Add", "Mul", "Mul", "Sub", "Max", "Min"), *b.choice(operands, operands[::-1]))


def variadic(b):
    x = b.pick()
    b.op(b.choice("Sum", "Mean", "Max"), x, *(b.partner(x) for _ in range(b.integer(1, 4))))


def clip(b):
    x = b.pick()
    if b.chance(0.3):
        b.op("PRelu", x, b.weight(b.broadcastable(x.shape)))
    else:
        b.op("Clip", x, b.choice(b.number(-0.5), b.number(0), None), b.choice(b.number(6), b.number(0.75), None))


def rounding(b):
    b.op(b.choice("Floor", "Ceil", "Round", "Sign"), b.pick(exact=True), stepwise=True)


def select(b):
    x = b.pick(exact=True)
    condition = b.op(b.choice("Less", "GreaterOrEqual", "Equal"), x, b.partner(x, exact=True), stepwise=True)
    if b.chance(0.4):
        condition = b.op(b.choice("And", "Or", "Xor"), condition, b.ints(b.broadcastable(x.shape), 0, 1, bool))
    if b.chance(0.8):
        b.op("Where", condition, b.partner(x), b.choice(x, b.partner(x)))
    else:
        b.op("Cast", b.op("Not", condition), to=TensorProto.FLOAT)


def integers(b):
    dtype = np.dtype(b.choice("int32", "int64", "int8", "uint8", "int16", "uint32"))
    x = b.pick(exact=True)
    x = b.op("Cast", b.op("Mul", x, b.number(4)), to=TensorProto.INT32, stepwise=True)
    x = b.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))
    name = b.choice("Add", "Mul", "Div", "Mod", "Max", "Min", "BitwiseAnd", "BitwiseXor")
    x = b.op(name, x, b.ints(b.broadcastable(x.shape), 1, 9, dtype))
    if x.rank and b.chance(0.4):
        x = b.op(b.choice("ReduceMax", "ReduceSum"), x, b.parameter(b.axes(x)))
    if b.chance(0.7):
        b.op("Cast", x, to=TensorProto.FLOAT)


def half(b):
    x = b.op("Cast", b.pick(exact=True), to=TensorProto.FLOAT16, stepwise=True)
    b.op("Cast", b.op("Transpose", x), to=TensorProto.FLOAT)


def transpose(b):
    x = b.pick(2)
    b.op("Transpose", x, perm=b.rng.sample(range(x.rank), x.rank))


def _divisor(b, number):
    return b.rng.choice([each for each in range(1, number + 1) if number % each == 0])


def reshape(b):
    """Keeps some leading and trailing axes, and factors the rest anew."""
    x = b.pick()
    start = b.integer(0, x.rank)
    stop = b.integer(start, x.rank)
    sizes = [prod(x.shape[start:stop])]
    for _ in range(b.integer(0, min(2, 4 - x.rank + stop - start) if x.rank < 5 else 0)):
        factor = _divisor(b, sizes[-1])
        sizes[-1:] = factor, sizes[-1] // factor
    b.op("Reshape", x, b.parameter([*x.shape[:start], *sizes, *x.shape[stop:]]))


def flatten(b):
    x = b.pick(1)
    b.op("Flatten", x, axis=b.choice(1, b.axis(x)))


def expand(b):
    x = b.pick(0, 3)
    x = b.op("Unsqueeze", x, b.parameter([b.integer(0, x.rank)]))
    b.op("Expand", x, b.parameter([b.integer(1, 5) if size == 1 else 1 for size in x.shape]))


def tile(b):
    x = b.pick(1)
    b.op("Tile", x, b.parameter([b.choice(1, 1, 2, 3) for _ in x.shape]))


def concat(b):
    x = b.pick(1)
    axis, parts = b.choice(min(1, x.rank - 1), b.axis(x) % x.rank), [x]

    def fits(other):
        return other.array.dtype == np.float32 and other.rank == x.rank and _beside(other, axis) == _beside(x, axis)

    for _ in range(b.integer(1, 3)):
        shape = [*x.shape[:axis], b.integer(1, 9), *x.shape[axis + 1 :]]
        parts.append(b.choice(*filter(fits, b.values)) if b.chance(0.6) else b.input(shape))
    b.op("Concat", *b.rng.sample(parts, len(parts)), axis=axis)


def _beside(value, axis):
    return value.shape[:axis] + value.shape[axis + 1 :]


def split(b):
    x = b.pick(1)
    axis = b.axis(x)
    first = b.integer(1, x.shape[axis])
    b.op("Split", x, b.parameter([first, x.shape[axis] - first]), axis=axis, results=2)


def slice_(b):
    x, ranges = b.pick(1), []
    for axis in b.axes(x):
        size, step = x.shape[axis], b.choice(1, 1, 2, 3, -1, -2)
        low = b.integer(0, size // 2)
        high = b.integer(low, size - 1) if b.chance(0.5) else size - 1
        ranges.append((low, high + 1, axis, step) if step > 0 else (high, low - 1 - size, axis, step))
    b.op("Slice", x, *map(b.parameter, zip(*ranges, strict=True)))


def pad(b):
    x, mode = b.pick(1), b.choice("constant", "constant", "edge", "reflect", "wrap")
    least = -1 if mode == "constant" else 0
    pads = [b.choice(0, b.integer(least if size > 2 else 0, min(3, size - 1))) for size in x.shape * 2]
    b.op("Pad", x, b.parameter(pads), b.choice(None, b.number(1.5)), mode=mode)


def shuffle(b):
    x = b.pick(4, 4)
    if b.chance(0.5):
        b.op("DepthToSpace", x, blocksize=2, mode=b.choice("DCR", "CRD"))
    else:
        b.op("SpaceToDepth", x, blocksize=2)


def triangle(b):
    b.op("Trilu", b.pick(2), b.parameter(b.integer(-2, 2)), upper=b.integer(0, 1))


def gather(b):
    x = b.pick(1, 4)
    axis = b.axis(x)
    size = x.shape[axis]
    if b.chance(0.6):
        b.op("Gather", x, b.ints(b.integers(b.integer(0, 2), 1, 6), -size, size - 1), axis=axis)
    elif b.chance(0.6):
        b.op("GatherElements", x, b.ints([b.integer(1, n) for n in x.shape], -size, size - 1), axis=axis)
    else:
        depth = b.integer(1, x.rank)
        b.op("GatherND", x, b.ints([b.integer(1, 6), depth], 0, min(x.shape[:depth]) - 1))


def scatter(b):
    x = b.pick(1, 4)
    if b.chance(0.5):
        axis, shape = b.axis(x), [b.integer(1, size) for size in x.shape]
        indices = b.ints(shape, -x.shape[axis], x.shape[axis] - 1)
        b.op("ScatterElements", x, indices, b.input(shape), axis=axis, reduction=b.choice("add", "max", "min"))
    else:
        rows = b.rng.sample(range(x.shape[0]), b.integer(1, x.shape[0]))
        b.op("ScatterND", x, b.given(np.array(rows)[:, None]), b.input([len(rows), *x.shape[1:]]))


def ordering(b):
    x = b.pick(1, exact=True)
    axis = b.axis(x)
    if b.chance(0.6):
        last = b.integer(0, 1)
        b.op(
            b.choice("ArgMax", "ArgMin"), x, axis=axis, keepdims=b.integer(0, 1), select_last_index=last, stepwise=True
        )
    else:
        count = b.parameter([b.integer(1, min(b.choice(5, 500), x.shape[axis]))])
        b.op("TopK", x, count, axis=axis, largest=b.integer(0, 1), results=2, stepwise=True)


def positions(b):
    """Large angles that come from integers, as in a rotary embedding."""
    x = b.pick(1)
    places = b.op("Cast", b.ints(x.shape[-1:], 0, 200), to=1)
    b.op("Mul", x, b.op(b.choice("Sin", "Cos"), places))


def cumulative(b):
    x = b.pick(1)
    b.op("CumSum", x, b.parameter(b.axis(x)), exclusive=b.integer(0, 1), reverse=b.integer(0, 1))


def _subgraph(nodes, inputs, outputs):
    return helper.make_graph(nodes, "body", inputs, list(map(helper.make_empty_tensor_value_info, outputs)))


def scan(b):
    x = b.pick(2, 4)
    state = b.input(x.shape[1:])
    ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, state.shape) for name in ("state", "row")]
    steps = [helper.make_node("Add", ["state", "row"], ["next"]), helper.make_node("Tanh", ["next"], ["out"])]
    b.op("Scan", state, x, results=2, num_scan_inputs=1, body=_subgraph(steps, ports, ["next", "out"]))
