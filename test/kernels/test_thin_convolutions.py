"""A desktop GPU computes a large convolution of few channels straight from global memory."""

from dataclasses import replace

import numpy as np
import pytest
from support.configs import with_config
from support.onnx_graphs import graph, random, reference
from support.plans import fixed_model

from texelc.compiler.settings import targets

TARGET = replace(targets.resolve("desktop-gpu"), compute_units=1)


@pytest.mark.parametrize(
    ("groups", "channels", "filters", "side", "is_direct"),
    [(1, 3, 24, 37, True), (1, 3, 10, 45, True), (6, 4, 4, 29, True), (1, 3, 24, 9, False), (1, 8, 24, 37, False)],
)
def test_it_takes_no_local_memory_and_is_right(device, groups, channels, filters, side, is_direct):
    feeds, weight = {"x": random(1, groups * channels, side, side)}, random(groups * filters, channels, 3, 3)
    source = graph(f"y = Conv<pads = [1, 1, 1, 1], group = {groups}>(x, w)", feeds, w=weight)
    program = with_config(source, {"x": feeds["x"].shape}, 0, None, TARGET)
    assert ("__local" not in program.plan.kernels[0].source) == is_direct
    np.testing.assert_allclose(fixed_model(device, program).run(feeds)["y"], reference(source, feeds)[0], atol=1e-4)
