"""The families of ops that have a schedule of their own, and the patterns that passes recognise."""

import numpy as np

from support.generator.graph import Rejected


def _image(b):
    return b.pick(4, 4) if b.chance(0.85) else b.pick(3, 5)


def _window(b, x):
    """The attributes of a sliding window that fits `x`."""
    rank = x.rank - 2
    if b.chance(0.5):
        side, stride = b.choice(1, 3, 3, 5), b.choice(1, 1, 2)
        return {"kernel_shape": [side] * rank, "strides": [stride] * rank, "pads": [side // 2] * 2 * rank}
    kernel = [b.integer(1, min(4, size + 1)) for size in x.shape[2:]]
    dilations = [b.choice(1, 1, 2) if 2 * side <= size else 1 for side, size in zip(kernel, x.shape[2:], strict=True)]
    pads = [b.integer(int(side > size), side - 1) for side, size in zip(kernel * 2, x.shape[2:] * 2, strict=True)]
    return {"kernel_shape": kernel, "strides": b.integers(rank, 1, 3), "dilations": dilations, "pads": pads}


def _groups(b, channels):
    return b.rng.choice([groups for groups in range(1, channels + 1) if channels % groups == 0])


def _convolve(b, x, groups, per_group):
    window = _window(b, x)
    shape = [groups * per_group, x.shape[1] // groups, *window["kernel_shape"]]
    bias = b.weight(shape[:1]) if b.chance(0.6) else None
    return b.op("Conv", x, b.weight(shape, np.prod(shape[1:])), bias, group=groups, **window)


def conv(b):
    _convolve(b, _image(b), 1, b.size())


def depthwise(b):
    x = _image(b)
    _convolve(b, x, x.shape[1], b.choice(1, 1, 1, 2))


def grouped_conv(b):
    x = _image(b)
    _convolve(b, x, _groups(b, x.shape[1]), b.integer(1, 9))


def padded_conv(b):
    x = _image(b)
    spatial = x.rank - 2
    pads = [0, 0, *b.integers(spatial, 0, 2), 0, 0, *b.integers(spatial, 0, 2)]
    _convolve(b, b.op("Pad", x, b.parameter(pads), b.choice(None, None, b.number(0.5))), 1, b.size())


def residual_block(b):
    x = b.pick(4, 4)
    channels, wide = x.shape[1], b.size()
    y = b.op("Relu", b.op("Conv", x, b.weight([wide, channels, 1, 1], channels), b.weight([wide])))
    y = b.op("Sigmoid", b.op("Conv", y, b.weight([wide, 1, 3, 3], 9), group=wide, pads=[1] * 4))
    b.op("Add", b.op("Conv", y, b.weight([channels, wide, 1, 1], wide)), x)


def run_of_layers(b):
    """Two or three layers that one kernel can take."""
    x, roles = _image(b), b.choice("pwp", "pwp", "pw", "wp", "pp")
    for number, role in enumerate(roles):
        if role == "w" and b.chance(0.3):
            x = b.op(b.choice("MaxPool", "AveragePool"), x, **_window(b, x))
        elif role == "w":
            x = _convolve(b, x, x.shape[1], 1)
        elif number == 0 and b.chance(0.5):
            x = _convolve(b, x, 1, b.size())
        else:
            x = b.op("Conv", x, b.weight([b.size(), x.shape[1], *[1] * (x.rank - 2)], x.shape[1]))
        x = b.op(b.choice("Relu", "Sigmoid", "Neg"), x) if b.chance(0.7) else x


def upscale(b):
    x = _convolve(b, b.pick(4, 4), 1, 4 * b.integer(1, 3))
    _convolve(b, b.op("DepthToSpace", x, blocksize=2, mode=b.choice("DCR", "CRD")), 1, b.size())


def conv_transpose(b):
    x = _image(b)
    groups, kernel = _groups(b, x.shape[1]), b.integers(x.rank - 2, 1, 4)
    weight = b.weight([x.shape[1], b.integer(1, 9), *kernel], x.shape[1])
    pads = [b.integer(0, (side - 1) // 2) for side in kernel * 2]
    b.op("ConvTranspose", x, weight, group=groups, strides=b.integers(x.rank - 2, 1, 3), pads=pads)


def pool(b):
    x = _image(b)
    name, attributes = b.choice(
        ("MaxPool", {"ceil_mode": b.integer(0, 1)}),
        ("AveragePool", {"count_include_pad": b.integer(0, 1)}),
        ("LpPool", {}),
    )
    b.op(name, x, **_window(b, x), **attributes)


def global_pool(b):
    b.op(b.choice("GlobalAveragePool", "GlobalMaxPool"), _image(b))


def batch_norm(b):
    x = b.pick(2)
    scale, bias, mean = (b.weight(x.shape[1:2]) for _ in range(3))
    b.op("BatchNormalization", x, scale, bias, mean, b.positive(x.shape[1:2]))


def matmul(b):
    x = b.pick(1)
    batch = b.broadcastable(x.shape[:-2]) if b.chance(0.3) else []
    if x.rank > 1 and b.chance(0.2):
        b.op("MatMul", b.weight([*batch, b.size(), x.shape[-2]], x.shape[-2]), x)
    else:
        b.op("MatMul", x, b.weight([*batch, x.shape[-1], b.size()], x.shape[-1]))


def sibling_matmuls(b):
    x, columns, biased = b.pick(2), b.size(), b.chance(0.5)
    for _ in range(b.integer(2, 3)):
        y = b.op("MatMul", x, b.weight([x.shape[-1], b.choice(columns, b.size())], x.shape[-1]))
        if biased:
            b.op("Add", y, b.weight(y.shape[-1:]))


def gated_matmul(b):
    x, columns, biased = b.pick(2), b.size(), b.chance(0.5)

    def linear(width):
        y = b.op("MatMul", x, b.weight([x.shape[-1], width], x.shape[-1]))
        return b.op("Add", y, b.weight([width])) if biased else y

    if b.chance(0.5):
        gate, value = linear(columns), linear(columns)
    else:
        gate, value = b.op("Split", linear(2 * columns), b.parameter([columns, columns]), axis=-1, results=2)
    b.op("Mul", b.op(b.choice("Sigmoid", "Relu", "Tanh"), gate), value)


def gemm(b):
    x, flip_x, flip_w, columns = b.pick(2, 2), b.integer(0, 1), b.integer(0, 1), b.size()
    rows, depth = x.shape[::-1] if flip_x else x.shape
    weight = b.weight([columns, depth] if flip_w else [depth, columns], depth)
    bias = b.weight(b.broadcastable([rows, columns]))
    b.op("Gemm", x, weight, bias, transA=flip_x, transB=flip_w, alpha=b.choice(1.0, 0.5), beta=b.choice(1.0, 2.0))


def einsum(b):
    x = b.pick(1, 4)
    sizes = dict(zip("abcd", x.shape, strict=False)) | {"z": b.size()}
    left = "abcd"[: x.rank]
    right = b.rng.sample(list(sizes), b.integer(1, min(3, len(sizes))))
    letters = sorted({*left, *right})
    result = b.rng.sample(letters, b.integer(0, len(letters)))
    weight = b.weight([sizes[letter] for letter in right], x.array.size)
    b.op("Einsum", x, weight, equation=f"{left},{''.join(right)}->{''.join(result)}")


def softmax(b):
    x = b.pick(1)
    b.op(b.choice("Softmax", "LogSoftmax"), x, axis=b.choice(-1, b.axis(x)))


def norm(b):
    x = b.pick(1)
    axis = b.choice(-1, b.axis(x))
    if b.chance(0.7):
        b.op("LayerNormalization", x, b.weight(x.shape[axis:]), b.weight(x.shape[axis:]), axis=axis, epsilon=1e-2)
    else:
        b.op("RMSNormalization", x, b.weight(x.shape[axis:]), axis=axis, epsilon=1e-2)


def channel_norm(b):
    x = _image(b)
    affine = b.weight(x.shape[1:2]), b.weight(x.shape[1:2])
    name, operands, attributes = b.choice(
        ("InstanceNormalization", affine, {"epsilon": 1e-2}),
        ("GroupNormalization", affine, {"epsilon": 1e-2, "num_groups": _groups(b, x.shape[1])}),
        ("LRN", (), {"size": b.choice(3, 5), "alpha": 0.5}),
    )
    b.op(name, x, *operands, **attributes)


def spelled_out_norm(b):
    x = b.pick(1)
    axes = b.parameter([b.choice(-1, -1, b.axis(x))])
    centred = b.op("Sub", x, b.op("ReduceMean", x, axes))
    square = b.op("Mul", centred, centred) if b.chance(0.5) else b.op("Pow", centred, b.parameter(2, np.float32))
    b.op("Div", centred, b.op("Sqrt", b.op("Add", b.op("ReduceMean", square, axes), b.number(1e-2))))


def spelled_out_gelu(b):
    x = b.pick()
    gate = b.op("Add", b.op("Erf", b.op("Div", x, b.number(b.choice(2**0.5, 2**0.5, 2)))), b.number(1))
    b.op("Mul", b.op("Mul", x, gate), b.number(0.5))


def spelled_out_attention(b):
    query = b.pick(2, 4)
    batch, depth, keys = query.shape[:-2], query.shape[-1], b.size()
    key = query if b.chance(0.3) else b.input([*b.broadcastable(batch), keys, depth])
    flipped = b.op("Transpose", key, perm=[*range(key.rank - 2), key.rank - 1, key.rank - 2])
    scores = b.op("Div", b.op("MatMul", query, flipped), b.number(depth**0.5))
    if b.chance(0.6):
        scores = b.op("Add", scores, b.partner(scores))
    value = b.input([*b.broadcastable(batch), key.shape[-2], b.choice(depth, b.size())])
    b.op("MatMul", b.op("Softmax", scores), value)


def attention(b):
    query = b.pick(4, 4)
    (batch, heads, length, depth), keys = query.shape, b.size()
    shared = [batch, _groups(b, heads), keys]
    key, value = b.input([*shared, depth]), b.input([*shared, b.choice(depth, b.size())])
    mask = b.input([length, keys]) if b.chance(0.4) else None
    b.op("Attention", query, key, value, mask, is_causal=int(mask is None and b.chance(0.5)))


def exported_attention(b):
    """As exporters spell it out, with several biases, reshapes and a guard against NaN."""
    query = b.pick(4, 4)
    (batch, heads, length, depth), keys = query.shape, b.size()
    x = b.op("MatMul", query, b.input([batch, b.choice(1, heads), depth, keys]))
    for step in b.rng.sample(["scale", "bias", "row", "reshape"], b.integer(0, 4)):
        if step == "scale":
            x = b.op("Mul", x, b.number(np.float32(0.3)))
        elif step == "reshape":
            x = b.op("Reshape", x, b.parameter([batch * heads, length, keys]))
        else:
            x = b.op("Add", x, b.input(list(x.shape[-3:]) if step == "bias" else [keys]))
    x = b.op("Softmax", x)
    if b.chance(0.5):
        x = b.op("Where", b.op("IsNaN", x), b.number(np.float32(0)), x)
    b.op("MatMul", x, b.input([*x.shape[:-2], keys, b.size()]))


def reduce(b):
    x = b.pick(1)
    kind = b.choice("Sum", "Mean", "Max", "Min", "Sum", "Mean", "Prod", "L1", "L2", "SumSquare", "LogSumExp")
    b.op(f"Reduce{kind}", x, b.parameter(b.axes(x)), keepdims=b.integer(0, 1))


def long_row(b):
    x, axis = b.long_input()
    name = b.choice("ReduceMean", "ReduceL2", "ReduceMax", "Softmax", "LogSoftmax", "LayerNormalization")
    if name.startswith("Reduce"):
        b.op(name, x, b.parameter([axis]), keepdims=b.integer(0, 1))
    else:
        b.op(name, x, *[b.positive(x.shape[axis:])] * (name == "LayerNormalization"), axis=axis)


def packed_matmul(b):
    x, columns = b.pick(2), b.size()
    scales = b.number(b.positive([columns]).array / x.shape[-1])
    b.op("MatMul", x, b.op("DequantizeLinear", b.codes([x.shape[-1], columns]), scales, axis=1))


def resize(b):
    x = b.pick(4, 4)
    mode, transform = b.choice(
        ("nearest", "asymmetric"), ("linear", "half_pixel"), ("linear", "align_corners"), ("cubic", "half_pixel")
    )
    if min(x.shape[2:]) < 4:
        raise Rejected("the oracles differ on an axis that shrinks to one element")
    scales = b.parameter([1, 1, b.choice(2, 1, 0.5), b.choice(2, 4, 0.5)], np.float32)
    b.op("Resize", x, None, scales, mode=mode, coordinate_transformation_mode=transform)


def grid_sample(b):
    x = b.pick(4, 4)
    grid = b.op("Tanh", b.input([x.shape[0], *b.integers(2, 1, 7), 2]))
    b.op("GridSample", x, grid, padding_mode=b.choice("zeros", "border"), align_corners=b.integer(0, 1))


def recurrent(b):
    x = b.pick(3, 3)
    (name, gates), hidden = b.choice(("RNN", 1), ("GRU", 3), ("LSTM", 4)), b.integer(1, 9)
    direction, ways = b.choice(("forward", 1), ("reverse", 1), ("bidirectional", 2))
    weights = (b.weight([ways, gates * hidden, size], size) for size in (x.shape[2], hidden))
    b.op(name, x, *weights, results=2, hidden_size=hidden, direction=direction)


def quantised(b):
    x = b.pick(2, 4, exact=True)
    scale, zero = b.parameter(b.choice(0.25, 0.5), np.float32), b.parameter(b.integer(100, 140), np.uint8)
    levels = b.op("QuantizeLinear", x, scale, zero, stepwise=True)
    if x.rank == 4 and b.chance(0.6):
        window = _window(b, x)
        weight = b.ints([b.size(), x.shape[1], *window["kernel_shape"]], 0, 7, np.uint8)
        levels, zero = b.op("ConvInteger", levels, weight, zero, stepwise=True, **window), None
    elif b.chance(0.7):
        weight = b.ints([x.shape[-1], b.size()], -7, 7, np.int8)
        levels, zero = b.op("MatMulInteger", levels, weight, zero, stepwise=True), None
    b.op("DequantizeLinear", levels, b.parameter(1 / 32, np.float32), zero, stepwise=True)
