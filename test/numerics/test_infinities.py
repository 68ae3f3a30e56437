"""An infinity reaches the results that depend on it, and no others."""

import numpy as np
import pytest
from support.onnx_graphs import check, random, single


@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ((3, 3), {"strides": [2, 2]}),
        ((3, 4), {"strides": [2, 3], "pads": [3, 1, 0, 2], "output_padding": [1, 0], "group": 2}),
        ((2, 1), {"strides": [3, 2]}),
        ((3, 4), {"strides": [2, 4], "dilations": [2, 6]}),
        ((5,), {"strides": [3], "dilations": [2], "pads": [4, 1]}),
    ],
)
def test_a_transposed_convolution(kernel, attributes):
    x = random(1, 2, *[5] * len(kernel))
    x[(0, 0, *[2] * len(kernel))] = np.inf
    check(*single("ConvTranspose", x, random(2, 3, *kernel), **attributes))
