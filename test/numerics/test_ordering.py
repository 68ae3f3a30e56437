"""TopK sorts in runs and merges them. Ties go to the lower index, and NaN is the largest value."""

import numpy as np
import pytest
from support.onnx_graphs import check, random, single
from support.shaped import SHAPES, run_shaped


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("length", "count"), [(5, 5), (700, 1), (5001, 100), (5001, 1300), (1025, 1025)])
def test_top_k_is_a_stable_sort(device, shape, length, count):
    x = np.round(random(length, 3) * 40)
    values, indices = run_shaped(device, *single("TopK", x, [count], axis=0, outputs=2), shape)
    np.testing.assert_array_equal(indices, np.argsort(-x, axis=0, kind="stable")[:count])
    np.testing.assert_array_equal(values, np.take_along_axis(x, indices, 0))


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "uint8", "uint32", "int64", "uint64"])
def test_every_type_sorts_over_its_whole_range(dtype):
    x = np.random.default_rng(0).integers(0, 256, 600 * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    order = np.argsort(x, kind="stable")
    check(*single("TopK", x, [600], largest=0, outputs=2), [x[order], order], tolerance=0)


def test_the_two_zeros_tie_and_nan_is_largest():
    x = np.array([-0.0, np.inf, 0.0, -np.nan, -0.0, np.nan], np.float32)
    order = np.array([3, 5, 1, 0, 2, 4])
    check(*single("TopK", x, [6], outputs=2), [x[order], order], tolerance=0)
