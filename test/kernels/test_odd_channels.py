"""NVIDIA's matrix units take channels that are no multiple of eight, or no neighbours. The PTX is emulated."""

from dataclasses import replace

import numpy as np
import pytest
from support import ptx
from support.configs import with_config
from support.onnx_graphs import graph, random, reference
from support.ptx import loaded

from texelc.compiler.settings import targets

TARGET = replace(targets.resolve("desktop-gpu"), features=ptx.EMULATED, local_memory=49152, max_work_group=1024)
MMA = ptx.MMA | {"group_rows": 4}
HALO = {"schedule": "halo-wgmma", "depth": 16, "group_rows": 2}


def run(device, source, feeds, config):
    """Returns the output, and the bytes of the asynchronous copies in the last kernel."""
    program = with_config(source, {name: x.shape for name, x in feeds.items()}, -1, config, TARGET, precision="fp16")
    text = program.plan.kernels[-1].source.split("__kernel")[1]
    assert "matrix_mad(" in text or "ptx_add_tile" in text
    return loaded(device, program).run(feeds)["y"], [size for size in (4, 8, 16) if f"ptx_copy{size}(" in text]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-3 * np.nanmax(np.abs(expected)))


@pytest.mark.parametrize(
    ("config", "channels", "copies"),
    [
        (None, 20, [8, 16]),
        (MMA, 14, [4, 16]),
        (MMA, 13, [16]),
        (ptx.WGMMA | {"depth": 32}, 10, [4, 16]),
        (ptx.WGMMA | {"schedule": "producer-wgmma", "group_rows": 2}, 12, [8]),
        (ptx.WGMMA | HALO, 28, [8, 16]),
        (ptx.WGMMA | HALO, 19, [16]),
    ],
)
def test_a_convolution(device, config, channels, copies):
    feeds = {"x": random(2, 3, 7, 11)}
    weights = {"v": random(channels, 3, 1, 1), "w": random(32, channels, 3, 3)}
    source = graph("t = Conv(x, v)  y = Conv<pads = [1, 1, 1, 1]>(t, w)", feeds, **weights)
    actual, found = run(device, source, feeds, config)
    assert found == copies
    assert_close(actual, reference(source, feeds)[0])


@pytest.mark.parametrize("config", [None, MMA, ptx.WGMMA | {"depth": 32}])
@pytest.mark.parametrize(("terms", "columns", "is_transposed"), [(49, 24, False), (36, 18, False), (22, 19, True)])
def test_the_padding_of_a_row_takes_nothing_from_the_next(device, config, terms, columns, is_transposed):
    a, b = (random(*shape).astype(np.float16) for shape in ((2, 70, terms), (2, terms, columns)))
    a[0, 1, 0], b[1, 0, 1] = np.nan, np.nan
    feeds = {"a": a, "b": b.swapaxes(1, 2).copy() if is_transposed else b}
    source = graph(f"t = Transpose<perm = {[0, 2, 1] if is_transposed else [0, 1, 2]}>(b)  y = MatMul(a, t)", feeds)
    assert_close(run(device, source, feeds, config)[0], a.astype("f") @ b)


@pytest.mark.parametrize("config", [None, MMA | {"split": 2}, ptx.WGMMA | {"depth": 32}])
@pytest.mark.parametrize(("terms", "order"), [(40, [0, 2, 1]), (49, [0, 2, 1]), (36, [1, 2, 0])])
def test_a_transposed_input_is_gathered(device, config, terms, order):
    a, w = random(2, 70, terms, dtype="float16"), random(terms, 24, dtype="float16")
    a[0, 1, 0] = np.nan
    feeds = {"a": a.transpose(order).copy()}
    source = graph(f"t = Transpose<perm = {np.argsort(order).tolist()}>(a)  y = MatMul(t, w)", feeds, w=w)
    assert_close(run(device, source, feeds, config)[0], a.astype("f") @ w)


@pytest.mark.parametrize("config", [MMA | {"split": 2}, ptx.WGMMA, ptx.WGMMA | HALO])
@pytest.mark.parametrize(("filters", "lanes"), [(44, 4), (38, 2)])
def test_rows_of_results_that_are_not_aligned_are_stored_in_pieces_that_are(device, config, filters, lanes):
    feeds = {"x": random(2, 3, 7, 11)}
    weights = {"v": random(16, 3, 1, 1), "w": random(filters, 16, 3, 3), "u": random(8, filters, 3, 3)}
    source = graph("t = Conv(x, v)  c = Conv(t, w)  y = Conv(c, u)", feeds, **weights)
    program = with_config(source, {"x": feeds["x"].shape}, 1, config, TARGET, precision="fp16")
    text = program.plan.kernels[1].source.split("__kernel")[1]
    assert f"store_halves{lanes}(" in text and "vstore_half" not in text
    assert_close(loaded(device, program).run(feeds)["y"], reference(source, feeds)[0])
