"""No size and no index wraps at 32 bits, however large the bounds of the open axes are."""

import numpy as np
import pytest
from support.onnx_graphs import check, parsed, reference

import texelc
from texelc.compiler.builder.values import building, constant
from texelc.compiler.builder.widths import Widths, guards_for
from texelc.dialects.bindings import ir
from texelc.dialects.context import mlir_context
from texelc.dialects.typical import assuming
from texelc.runtime.sizes.dim import NotGeneral, symbol

pytestmark = pytest.mark.filterwarnings("error")


def assert_general(source, shapes, device, make=lambda shape: np.ones(shape, np.float32)):
    model = texelc.compile(source, device)
    for shape in shapes:
        feeds = {"x": make(shape)}
        np.testing.assert_allclose(model.run(feeds)["y"], reference(source, feeds)[0], rtol=1e-6)
    assert model.stats()["ranges"]


def test_marks_in_pictures_of_several_sizes(device):
    def marks(shape):
        x = np.zeros(shape, np.float32)
        x[..., ::50, ::50] = 1
        return x

    source = parsed("g (float[n, c, h, w] x) => (int64[4, k] y) { y = NonZero(x) }")
    assert_general(source, [(1, 3, 224, 224), (2, 4, 256, 256), (1, 2, 8, 8)], device, marks)


def test_a_sum_over_two_axes_that_are_long_in_turn(device):
    source = parsed("g (float[a, b] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }")
    assert_general(source, [(2, 100_000), (100_000, 2), (7, 9)], device)


@pytest.mark.parametrize("last", ["y = Cast<to = 1>(square)", "r = Mod(square, prime) y = Cast<to = 1>(r)"])
def test_the_square_of_an_area(device, last):
    text = f"g (float[h, w] x) => (float[1] y) {{ s = Shape(x) area = ReduceProd(s) square = Mul(area, area) {last} }}"
    assert_general(parsed(text, prime=1000003), [(224, 224), (224, 225), (512, 256)], device)


def test_a_length_whose_formula_passes_32_bits_on_its_way(device):
    source = parsed(
        """g (float[n] x) => (float[m] y) {
            n = Shape(x) samples = Mul(n, new) m = Div(samples, old) y = Slice(x, zero, m)
        }""",
        new=16000,
        old=22051,
        zero=[0],
    )
    assert_general(source, [(1000,), (2000,), (400_000,)], device, lambda shape: np.arange(*shape, dtype=np.float32))


def test_arithmetic_on_the_counter_of_a_loop(device):
    body = "turn (int64 i, bool c) => (bool d, int64 row) { d = Identity(c) m = Mul(i, a) row = Mod(m, p) }"
    source = parsed(f'g () => (int64[40] y) {{ y = Loop<body = {body}>(n, "") }}', n=40, a=1103515245, p=1000003)
    check(source, {}, [np.arange(40) * 1103515245 % 1000003], device=device)


@pytest.mark.parametrize(("number", "dtype"), [(1 << 32, "int32"), (-129, "int8")])
def test_a_constant_that_would_wrap_cannot_be_built(number, dtype):
    with mlir_context(), building(ir.Module.create().body), pytest.raises(NotGeneral, match="does not fit"):
        constant(number, dtype)


def test_only_what_follows_the_size_of_a_tensor_is_guarded():
    rows, columns, turn = (symbol(name, 1, 1 << 20) for name in ("rows", "columns", "turn"))
    with assuming({"rows": 100, "columns": 100, "turn": 1}):
        widths = Widths([(rows, columns)])
        assert widths.is_narrow(0, rows * 2000) and not widths.guarded
        assert widths.is_narrow(0, rows * columns) and widths.is_narrow(0, (rows + 7) * columns)
        assert not widths.is_narrow(0, rows * 16000) and not widths.is_narrow(0, turn * 4000)
        assert not Widths().is_narrow(0, rows * columns)
    assert guards_for(widths.guarded) == [2**31 - 1 - (rows + 7) * columns]
