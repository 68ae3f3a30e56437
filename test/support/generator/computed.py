"""Families of ops whose sizes, branches or turns depend on data, and the Fourier transform."""

import numpy as np
from onnx import TensorProto, helper


def _marks(b, x):
    return b.op("Greater", x, b.parameter(b.choice(-0.6, 0.1, 0.9), np.float32), stepwise=True)


def masked_rows(b):
    x = b.pick(1, 4)
    axis = b.axis(x)
    b.op("Compress", x, _marks(b, b.input([x.shape[axis]], exact=True)), axis=axis)


def masked_elements(b):
    x = b.pick(1, 3)
    places = b.op("NonZero", _marks(b, b.input(x.shape[: b.integer(1, x.rank)], exact=True)), stepwise=True)
    b.op("GatherND", x, b.op("Transpose", places))


def distinct(b):
    b.op("Unique", b.input([b.size(), 2], exact=True), results=4, stepwise=True, sorted=b.choice(0, 1))


def suppression(b):
    batch, count = b.integer(1, 2), b.size()
    boxes, scores = b.input([batch, count, 4], exact=True), b.input([batch, b.integer(1, 3), count], exact=True)
    limits = b.parameter([b.size()]), b.parameter([0.2123], np.float32), b.parameter([-0.6], np.float32)
    b.op("NonMaxSuppression", boxes, scores, *limits, stepwise=True)


def computed_loop(b):
    x = b.pick(0, 3)
    kinds = {"turn": TensorProto.INT64, "go": TensorProto.BOOL, "state": TensorProto.FLOAT}
    ports = [
        helper.make_tensor_value_info(name, kind, x.shape if name == "state" else []) for name, kind in kinds.items()
    ]
    steps = [helper.make_node("Identity", ["go"], ["on"]), helper.make_node("Cos", ["state"], ["next"])]
    steps.append(helper.make_node("Neg", ["state"], ["row"]))
    results = [helper.make_tensor_value_info("on", TensorProto.BOOL, [])]
    results += [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("next", "row")]
    marks = b.op("Cast", _marks(b, b.input([5], exact=True)), to=TensorProto.INT64)
    body = helper.make_graph(steps, "body", ports, results)
    b.op("Loop", b.op("ReduceSum", marks, keepdims=0), b.parameter(True, bool), x, results=2, body=body)


def axes_together(b):
    """Several axes become one, whose bound is the product of theirs."""
    x = b.pick(3, 5, exact=True)
    flat = b.op("Reshape", x, b.parameter(b.choice([-1], [0, -1])))
    match b.choice("sum", "largest", "running", "softmax", "marks", "top"):
        case "sum":
            b.op(b.choice("ReduceSum", "ReduceMean", "ReduceMax"), b.choice(x, flat), keepdims=0)
        case "largest":
            b.op("ArgMax", flat, axis=-1, stepwise=True)
        case "running":
            b.op("CumSum", b.op("Mul", flat, b.number(2.0**-6)), b.parameter(-1))
        case "softmax":
            b.op("Softmax", flat)
        case "marks":
            b.op("NonZero", _marks(b, x), stepwise=True)
        case "top":
            b.op("TopK", flat, b.parameter([1]), results=2, stepwise=True)


def formula_of_sizes(b):
    """It passes 2³¹ on its way."""
    count = b.op(b.choice("ReduceProd", "ReduceSum"), b.op("Shape", b.pick(1, 5), stepwise=True))
    large = b.op(
        "Mul", b.op("Mul", count, b.choice(count, b.parameter([7]))), b.parameter([1103515245 >> b.integer(8, 12)])
    )
    b.op(b.choice("Mod", "Div"), b.op("Mul", large, b.parameter([b.choice(3, 41)])), b.parameter([1000003]))


def rounded_quotient(b):
    divisor = b.parameter(b.choice(3, 7, 41, 61), np.float32)
    multiple = b.op("Mul", b.op("Round", b.pick(exact=True), stepwise=True), divisor, stepwise=True)
    b.op(b.choice("Floor", "Ceil"), b.op("Div", multiple, divisor, stepwise=True), stepwise=True)


def fourier(b):
    x = b.op("Unsqueeze", b.pick(2, 3), b.parameter([-1]))
    b.op("DFT", x, onesided=b.choice(0, 1))
