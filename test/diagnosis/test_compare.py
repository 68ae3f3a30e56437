from pathlib import Path

import numpy as np
import onnx
import pytest
from support.onnx_graphs import graph, random

import texelc
from texelc.compiler.emit import opencl
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.tools.diagnosis.remedy import smallest_remedy

FEEDS = {"x": random(1, 3, 48, 10)}
PADS = "<pads = [1, 1, 1, 1]>"


def named(body, feeds=FEEDS, **weights):
    """A model whose nodes have the names of their results."""
    model = graph(body, feeds, **weights)
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def network():
    return named(
        f"""a = Conv{PADS}(x, wide)  b = Tanh(a)  c = Relu(b)  d = Conv{PADS}(c, narrow)
        left = Conv(d, mix)  right = Conv(left, mix)  both = Concat<axis = 1>(left, right)
        pool = MaxPool<kernel_shape = [2, 2]>(both)  y = Softmax<axis = 1>(pool)""",
        wide=random(34, 3, 3, 3) / 5,
        narrow=random(6, 34, 3, 3) / 17,
        mix=random(6, 6, 1, 1) / 2,
    )


def rows(output):
    """The cells of the table of nodes, by name."""
    return {line.split()[0]: line.split()[1:] for line in output.split("\n\n")[0].splitlines()[1:]}


@pytest.mark.parametrize(
    "flags",
    [
        "--memory buffer",
        "--optimize size",
        "--optimize size --memory texture --precision fp16",
        "--layout x=texture --layout y=NHWC:1,2,3,4 --weight-budget 11000",
    ],
)
def test_every_stored_result_is_read_where_the_plan_keeps_it(layers_apart, command, flags):
    output = command("compare", network(), "--all", *flags.split())
    assert {"c", "d", "left", "right", "pool", "y"} <= rows(output).keys()
    assert rows(output)["c"][-2:] == ["Conv", "Tanh"]
    assert ("float16" in rows(output)["c"]) == ("fp16" in flags)
    assert "stored results departs" in output


def test_a_wrong_op_is_found_inside_its_fused_kernel(command, monkeypatch):
    monkeypatch.setitem(opencl._VALUES, "math.tanh", opencl._VALUES["math.sin"])
    output = command("compare", network(), status=1)
    assert list(rows(output)) == ["c"]
    assert 'Tanh "b" is the first node to depart from onnxruntime: by ' in output


def test_it_measures_the_real_plan_with_its_cascades(layers_apart, command, monkeypatch):
    """A kernel that starts every stripe at row 0 is wrong only in a cascade."""
    monkeypatch.setattr(Kernel, "place", lambda self, coords: list(coords))
    command("compare", network())
    assert "DEPARTS" in rows(command("compare", network(), "--optimize", "size", status=1))["c"]


def test_rows_that_a_cascade_leaves_out_raise_no_false_alarm(layers_apart, command):
    model = named(
        "a = Conv(x, up)  y = Conv<strides = [5, 5]>(a, down)", up=random(32, 3, 1, 1), down=random(2, 32, 1, 1)
    )
    assert "a" in rows(command("compare", model, "--optimize", "size", "--all"))


def test_it_finds_what_fp16_breaks_and_keeping_that_mends_it(layers_apart, command):
    eye = np.eye(3, dtype=np.float32)[..., None, None]
    model = named(
        "a = Conv(x, eye)  b = Conv(a, up)  c = Conv(b, up)  y = Conv(c, down)", eye=eye, up=eye * 512, down=eye / 512
    )
    output = command("compare", model, "--precision", "fp16", status=1)
    assert 'Conv "c" is the first node to depart from onnxruntime: its NaNs or infinities differ' in output
    assert "add --keep-fp32=c\n" in output
    mended = rows(command("compare", model, "--precision", "fp16", "--keep-fp32=c", "--all"))
    assert [mended[name][1] for name in "bc"] == ["float16", "float32"]


def test_it_blames_the_rounding_and_not_the_node_that_shows_it(layers_apart, command):
    """Two branches add 1,000 to small values, and a later node takes it away again."""
    eye = np.eye(3, dtype=np.float32)[..., None, None]
    model = named(
        """a = Conv(x, eye)  p = Conv(a, eye, up)  q = Conv(p, eye)  r = Conv(q, eye, down)
        s = Conv(r, eye)  t = Conv(s, eye, up)  u = Conv(t, eye, down)  y = Conv(u, eye)""",
        eye=eye,
        up=np.full(3, 1000, np.float32),
        down=np.full(3, -1000, np.float32),
    )
    output = command("compare", model, "--precision", "fp16", status=1)
    assert 'Conv "r" is the first node to depart' in output
    assert 'the cause is rounding to fp16 at "q", "p", "t"' in output
    command("compare", model, "--precision", "fp16", *output.partition(": add ")[2].splitlines()[0].split())


def test_it_gives_no_advice_that_would_not_work(command):
    Path("ops.py").write_text('import texelc\nRELU = texelc.PointwiseOp("Relu", "x")')
    output = command("compare", named("y = Relu(x)"), "--custom-ops", "ops.py", "--precision", "fp16", status=1)
    assert "departs without it too" in output and "--keep-fp32" not in output


@pytest.mark.parametrize("culprits", [{0}, {2, 3}, {5, 77, 199}])
def test_the_search_returns_only_what_it_has_seen_to_work(culprits):
    suspects, needed = list(map(str, range(200))), set(map(str, culprits))
    assert smallest_remedy(suspects, needed.issubset, 60) == (sorted(needed, key=int), True)
    assert needed <= set(smallest_remedy(suspects, needed.issubset, 6)[0])
    assert smallest_remedy(suspects, {"absent"}.issubset, 60) is None


def test_a_cut_model_is_compared_up_to_the_cut(command):
    model = named("a = Neg(x)  b = Relu(a)  y = acme.Unknown(b)")
    assert list(rows(command("compare", model, "--output", "b", "--all"))) == ["b"]


def test_the_size_of_the_error_is_reported(command):
    Path("ops.py").write_text('import texelc\nRELU = texelc.PointwiseOp("Relu", "fmax(x, 0.0f) * 1.25f")')
    output = command("compare", network(), "--custom-ops", "ops.py", status=1)
    assert 'Relu "c" is the first node to depart from onnxruntime: by 0.25 (allowed: 0.0001)' in output
    command("compare", network(), "--custom-ops", "ops.py", "--tolerance", "2")


def test_a_node_of_several_kernels_or_outputs_raises_no_false_alarm(command):
    model = named(
        """a = LogSoftmax<axis = 1>(x)  b = MeanVarianceNormalization(a)  c, at = TopK(b, k)
        bytes = Cast<to = 2>(at)  d = Cast<to = 1>(bytes)  e, f = Split<axis = 2, num_outputs = 2>(c)
        g = ReduceMax(d)  y = Sum(e, f, g)""",
        k=[4],
    )
    assert {"a", "b", "y"} <= rows(command("compare", model, "--all")).keys()


@pytest.mark.parametrize("name", ["", "twin", 'a "b" */ \n<script>\x1b[2J'])
def test_names_may_be_missing_repeated_or_odd(command, name):
    Path("ops.py").write_text('import texelc\nRELU = texelc.PointwiseOp("Relu", "x")')
    model = network()
    for node in model.graph.node:
        node.name = name
    output = command("compare", model, "--custom-ops", "ops.py", status=1)
    shown = name.replace("\n", "\\n").replace("\x1b", "\\x1b") or "Relu#2"
    assert f'Relu "{shown}" is the first node' in output


def test_external_data_is_read(command):
    model = network()
    onnx.external_data_helper.convert_model_to_external_data(model, location="m.data", size_threshold=0)
    command("compare", model)
    assert Path("m.data").exists()


def test_a_name_to_keep_must_be_a_node(command):
    assert 'did you mean "left"' in command("compare", network(), "--keep-fp32", "lefd", status=1)
    with pytest.raises(texelc.OptionError, match="must be a list"):
        texelc.compile(network(), target="cpu", keep_fp32=[3])
