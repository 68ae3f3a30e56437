"""Pictures that are enlarged between convolutions keep their values, and the layout that suits those."""

import numpy as np
import pytest
from support.onnx_graphs import check, graph, random

from texelc.compiler.driver import Compiler
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.pipeline import between, run_passes
from texelc.compiler.settings import targets
from texelc.dialects import mem
from texelc.dialects.context import mlir_context
from texelc.dialects.types import shape_of
from texelc.runtime.format.request import Request

FEEDS = {"x": random(2, 4, 5, 7)}
SHUFFLE = 'e = DepthToSpace<blocksize = 2, mode = "CRD">(t)'
CONSTANTS = {
    "w": random(32, 4, 3, 3),
    "v": random(32, 32, 1, 1),
    "b": random(32),
    "slopes": random(32, 1, 1, seed=1),
    "scales": np.float32([1, 1, 2, 2]),
}


def model(between_convolutions, channels=8):
    body = f"c = Conv<pads = [1, 1, 1, 1]>(x, w, b)  {between_convolutions}  y = Conv(e, last)"
    return graph(body, FEEDS, last=random(8, channels, 3, 3), **CONSTANTS)


@pytest.mark.parametrize(
    "steps",
    [
        "t = PRelu(c, slopes)",
        "s = Sigmoid(c)  t = Mul(c, s)",
        "d = Conv<pads = [1, 1, 1, 1]>(x, w)  t = Mul(c, d)",
        "d = Conv(c, v)  t = Add(c, d)",
        "t = Softmax<axis = 1>(c)",
    ],
)
def test_any_step_may_come_before_a_pixel_shuffle(steps):
    check(model(f"{steps}  {SHUFFLE}"), FEEDS)


@pytest.mark.parametrize(
    ("steps", "channels"), [(f"t = PRelu(c, slopes)  {SHUFFLE}", 8), ('e = Resize<mode = "linear">(c, "", scales)', 32)]
)
def test_channels_stay_neighbours_in_memory(layers_apart, steps, channels):
    with mlir_context():
        compiler = Compiler(model(steps, channels), targets.resolve("desktop-gpu"))
        module, _ = compiler.import_model(Request({"x": FEEDS["x"].shape}))
        run_passes(module, between(stop="assign-precision"))
        temporaries = [memory for _, memory in Dataflow(module).temporaries()]
        assert {mem.layout_of(each).fastest_axis(shape_of(each)) for each in temporaries} == {1}
