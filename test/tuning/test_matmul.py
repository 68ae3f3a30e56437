from dataclasses import replace

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest
from support import ptx
from support.counting import counting

import texelc
from texelc._matmul import product_model
from texelc._product_shapes import Form, member_of
from texelc.compiler.settings.targets import BUILT_IN
from texelc.runtime.opencl import devices


def operands(*shapes, dtype=np.float32):
    random = np.random.default_rng(0)
    return [(random.standard_normal(shape) * 4).astype(dtype) for shape in shapes]


def assert_product(actual, a, b):
    expected = a.astype(np.float64) @ b.astype(np.float64)
    assert (actual.shape, actual.dtype) == (expected.shape, a.dtype)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max(initial=0))


@pytest.mark.parametrize(
    "shapes",
    [((3, 1, 5, 7), (2, 7, 19)), ((7,), (2, 7, 3)), ((4, 7), (7,)), ((0, 3), (3, 2)), ((2, 0), (0, 2))],
)
def test_host_arrays_multiply_as_in_numpy(device, shapes):
    a, b = operands(*shapes)
    assert_product(texelc.matmul(a, b, device=device), a, b)


def test_integers_are_exact(device):
    a, b = operands((5, 9), (9, 4), dtype=np.int64)
    np.testing.assert_array_equal(texelc.matmul(a << 33, b, device=device), (a << 33) @ b)


def test_device_views_are_used_in_place(device):
    queue = devices.select(device)
    a, b = operands((2, 9, 6), (2, 21, 9))
    left, right = cl_array.to_device(queue, a).transpose((0, 2, 1)), cl_array.to_device(queue, b).transpose((0, 2, 1))
    out = texelc.matmul(left, right[:, :, 2:])
    assert_product(out.get(), a.transpose(0, 2, 1), b.transpose(0, 2, 1)[:, :, 2:])


def test_a_known_shape_takes_new_arrays_without_allocating(device):
    queue = devices.select(device)
    a, b, c = operands((5, 8), (8, 3), (5, 8))
    left, right, other = (cl_array.to_device(queue, array) for array in (a, b, c))
    out = cl_array.empty(queue, (5, 3), np.float32)
    texelc.matmul(left, right, out=out)
    with counting() as calls:
        assert texelc.matmul(other, right, out=out) is out
    assert not calls.allocations and not calls.transfers
    assert_product(out.get(), c, b)


def test_operands_that_do_not_fit_are_refused(device):
    queue = devices.select(device)
    a, b = operands((4, 4), (5, 4))
    square = cl_array.to_device(queue, a)
    for arguments, keywords, message in [
        ((a, a.astype(np.float64)), {}, "float32 and float64"),
        ((a, b), {}, "matmul"),
        ((square, a), {}, "all be pyopencl arrays"),
        ((square, square), {"out": square}, "shares its buffer"),
        ((square, square), {"out": cl_array.to_device(queue, b)}, r"shape \(4, 4\)"),
    ]:
        with pytest.raises(texelc.Error, match=message):
            texelc.matmul(*arguments, device=device, **keywords)


def test_many_shapes_share_few_kernels(device):
    queue, rng = cl.CommandQueue(devices.select(device).context), np.random.default_rng(0)
    with counting() as calls:
        for _ in range(200):
            batch, (m, k, n) = rng.integers(1, 5, rng.integers(3)), (2 ** rng.uniform(0, 8, 3)).astype(int)
            a, b = operands((*batch, m, k), (*batch[: rng.integers(2) * 2], k, n))
            assert_product(texelc.matmul(a, b, device=queue), a, b)
    assert calls.builds <= 20


@pytest.mark.parametrize("flipped", ["", "a", "b", "ab"])
def test_transposed_and_broadcast_views_of_new_shapes(device, flipped):
    queue = devices.select(device)
    for m, k, n in (5, 9, 3), (33, 2, 17), (1, 40, 7), (6, 6, 1):
        hosts = operands((2, 1, m, k), (3, k, n))
        views = [
            cl_array.to_device(queue, x.mT.copy()).transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))
            if name in flipped
            else cl_array.to_device(queue, x)
            for name, x in zip("ab", hosts, strict=True)
        ]
        assert_product(texelc.matmul(*views).get(), *hosts)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("shapes", [((4, 28, 57), (4, 57, 20)), ((2, 1, 1, 40), (3, 40, 7))])
def test_a_sum_of_open_length_has_a_general_plan_on_nvidias_targets(shapes, dtype):
    family = member_of(
        *(Form(x.shape, x.strides, 0, x.dtype) for x in (np.empty(each, dtype) for each in shapes))
    ).family
    target = replace(BUILT_IN["desktop-gpu"], features=ptx.EMULATED)
    declared = zip("ab", family.declared(), strict=True)
    ranges = {
        name: tuple(range(1, 129) if isinstance(size, str) else size for size in shape) for name, shape in declared
    }
    assert texelc.compile(product_model(np.dtype(dtype), family), target=target, shapes=ranges).stats()["ranges"]
