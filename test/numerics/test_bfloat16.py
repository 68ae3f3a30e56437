"""A bfloat16 tensor keeps its type, although kernels hold it in float32."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.onnx_graphs import graph, random, run, single

import texelc

STEP = "body = step (i, go, a) => (on, b, row) { on = Identity(go)  b = Add(a, s)  row = Neg(b) }"


@pytest.mark.parametrize(
    "body",
    [
        "z, y = Scan<num_scan_inputs = 1, body = step (a, r) => (b, row) { b = Add(a, r)  row = Neg(b) }>(s, x)",
        f"z, y = Loop<{STEP}>(few, , s)",
        f"z, y = Loop<{STEP}>(many, , s)",
        """m = ReduceMax(x)  c = IsNaN(m)
           y = If<then_branch = t () => (a) { a = Neg(s) }, else_branch = e () => (b) { b = Abs(s) }>(c)""",
        "y = EyeLike(x)",
        "y = RandomNormalLike(x)",
    ],
    ids=["Scan", "short Loop", "long Loop", "If", "EyeLike", "RandomNormalLike"],
)
def test_a_result_has_the_type_of_its_operands(body):
    feeds = {"x": random(3, 2).astype(bfloat16), "s": random(2).astype(bfloat16)}
    assert run(graph(body, feeds, opset=22, few=np.int64(3), many=np.int64(100)), feeds)[0].dtype == bfloat16


def test_onnxruntimes_own_ops_refuse_it():
    with pytest.raises(texelc.UnsupportedError, match="bfloat16 is not supported"):
        run(*single("com.microsoft.FastGelu", random(3).astype(bfloat16)))
