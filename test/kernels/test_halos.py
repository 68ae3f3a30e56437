"""Convolutions that copy a patch of pixels once for all taps, on each matrix unit, with the instructions emulated."""

from dataclasses import replace

import numpy as np
import pytest
from support import matrix_units, ptx
from support.configs import with_config
from support.onnx_graphs import graph, parsed, random, reference
from support.plans import fixed_model

import texelc
from texelc.compiler.kernels.contraction.tiled.halo import WithHalo
from texelc.compiler.kernels.tiles.units import UNITS
from texelc.compiler.settings import targets
from texelc.runtime.model import contents_of

NVIDIA = replace(targets.resolve("desktop-gpu"), features=ptx.EMULATED, local_memory=49152, max_work_group=1024)
WGMMA = ptx.WGMMA | {"schedule": "halo-wgmma", "depth": 16}
MMA = ptx.MMA | {"schedule": "halo-mma", "group_rows": 4, "buffers": 2}
SAME = "pads = [1, 1, 1, 1]"


def convolution(window, kernel=(3, 3), groups=1):
    """Its tiles span strips and images, and are ragged on every side."""
    feeds = {"x": random(2, 3, 7, 11)}
    body = f"t = Conv(x, v)  c = Conv<{window}>(t, w, b)  r = Relu(c)  y = Add(r, c)"
    return graph(body, feeds, v=random(24 * groups, 3, 1, 1), w=random(44, 24, *kernel), b=random(44)), feeds


def check(actual, source, feeds):
    expected = reference(source, feeds)[0]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-3 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("config", "window", "kernel", "groups"),
    [
        (WGMMA, SAME, (3, 3), 1),
        (WGMMA | {"rows": 128, "depth": 32, "overlap": True, "group_rows": 2}, "pads = [0, 2, 1, 0]", (3, 2), 1),
        (WGMMA | {"depth": 64, "group_rows": 2}, "pads = [3, 1, 0, 4], dilations = [2, 3], group = 2", (2, 2), 2),
        (WGMMA | {"buffers": 2}, "pads = [0, 0, 0, 0]", (1, 5), 1),
        (MMA, SAME, (3, 3), 1),
        (MMA | {"split": 2, "group_rows": 2}, "pads = [4, 0, 3, 0]", (3, 1), 1),
    ],
)
def test_on_nvidias_units(device, config, window, kernel, groups):
    source, feeds = convolution(window, kernel, groups=groups)
    program = with_config(source, {"x": feeds["x"].shape}, 1, config, NVIDIA, precision="fp16")
    check(fixed_model(device, ptx.emulated(program)).run(feeds)["y"], source, feeds)


@pytest.mark.parametrize("unit", [each for each in UNITS[2:] if each.source != "global"], ids=lambda unit: unit.name)
def test_on_other_makers_units(unit):
    source, feeds = convolution(SAME)
    sizes = {
        "rows": 2 * unit.rows,
        "columns": 16,
        "group_rows": 8 if unit.lanes < 16 else 4,
        "group_columns": 2,
        "buffers": 1,
    }
    config, target = {"schedule": f"halo-{unit.name}", **sizes}, matrix_units.target(unit.name)
    program = with_config(source, {"x": feeds["x"].shape}, 1, config, target, precision="fp16")
    check(fixed_model(matrix_units.device(), matrix_units.emulated(program, unit.name)).run(feeds)["y"], source, feeds)


def test_one_plan_serves_pictures_of_any_size(monkeypatch):
    monkeypatch.setattr(WithHalo, "is_suited", lambda _: True)
    body = f"g (float[n, 3, h, w] x) => (y) {{ t = Conv(x, v)  y = Conv<{SAME}>(t, k) }}"
    source, shapes = parsed(body, v=random(24, 3, 1, 1), k=random(20, 24, 3, 3)), (range(1, 4), 3, *[range(1, 30)] * 2)
    compiled = texelc.compile(source, target=matrix_units.target("wmma12"), precision="fp16", shapes={"x": shapes})
    (program,) = contents_of(compiled).programs
    model = fixed_model(matrix_units.device(), matrix_units.emulated(program, "wmma12"))
    for images, height, width in (1, 1, 1), (3, 5, 17), (2, 29, 8):
        feeds = {"x": random(images, 3, height, width)}
        check(model.run(feeds)["y"], source, feeds)
