"""Updates to one element apply in order, whether a scatter walks them, sorts them, or knows their positions."""

import numpy as np
import pytest
from support import drivers
from support.onnx_graphs import graph, random, single
from support.shaped import run_shaped

import texelc

UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def indices(size, *shape):
    return np.random.default_rng(0).integers(-size, size, shape)


def expected(data, at, updates, reduction):
    result = data.copy()
    if reduction == "none":
        result[at] = updates
    else:
        UFUNCS[reduction].at(result, at, updates)
    return result


def along(axis, chosen):
    return tuple(chosen if each == axis else grid for each, grid in enumerate(np.indices(chosen.shape)))


@pytest.mark.parametrize(
    ("shape", "count", "reduction"),
    [("cpu8", 700, "add"), ("desktop", 40, "none"), ("desktop", 1300, "add"), ("mobile", 700, "none")],
)
def test_elements_whose_indices_are_smaller_than_the_data(device, shape, count, reduction):
    data, chosen, updates = random(3, 37, 6), indices(37, 2, count, 5), random(2, count, 5)
    model, feeds = single("ScatterElements", data, chosen, updates, fed=3, axis=1, reduction=reduction)
    (actual,) = run_shaped(device, model, feeds, shape)
    np.testing.assert_array_equal(actual, expected(data, along(1, chosen), updates, reduction))


@pytest.mark.parametrize(
    ("shape", "count", "columns", "reduction"),
    [("cpu16", 30, 1040, "none"), ("desktop", 30, 12, "mul"), ("desktop", 600, 3, "max")],
)
def test_rows(device, shape, count, columns, reduction):
    data, chosen, updates = random(5, 7, columns), indices(5, 2, count, 2), random(2, count, columns)
    model, feeds = single("ScatterND", data, chosen, updates, fed=3, reduction=reduction)
    (actual,) = run_shaped(device, model, feeds, shape)
    np.testing.assert_array_equal(actual, expected(data, (chosen[..., 0], chosen[..., 1]), updates, reduction))


def test_constant_indices_need_no_scatter(device):
    data, chosen, updates = random(9, 4), indices(9, 14, 4), random(14, 4)
    model, feeds = single("ScatterElements", data, chosen, updates, fed=3)
    model.graph.input.remove(model.graph.input[1])
    model.graph.initializer.extend(single("Neg", data, chosen)[0].graph.initializer)
    del feeds["x1"]
    with texelc.compile(model, device) as compiled:
        np.testing.assert_array_equal(compiled.run(feeds)["y0"], expected(data, along(0, chosen), updates, "none"))
        assert not any("scatter" in launch.kernel for launch in compiled.profile(feeds)[0])


@pytest.mark.parametrize("target", [None, "mali-g610"])
def test_any_number_of_updates(device, target):
    model, _ = single("ScatterND", data := random(11, 3), indices(11, 2, 1), random(2, 3), fed=3, reduction="add")
    for port in model.graph.input[1:]:
        port.type.tensor_type.shape.dim[0].dim_param = "count"
    shapes = {"x1": (range(1500), 1), "x2": (range(1500), 3)}
    with texelc.compile(model, device, target and drivers.aligned(target, device), shapes=shapes) as compiled:
        for count in 1499, 0, 1, 513:
            chosen, updates = indices(11, count, 1), random(count, 3)
            actual = compiled.run({"x0": data, "x1": chosen, "x2": updates})["y0"]
            np.testing.assert_array_equal(actual, expected(data, chosen[:, 0], updates, "add"))


ASSIGNED = """
    rows = Expand(down, both)  columns = Expand(across, both)
    first = Unsqueeze(rows, last)  second = Unsqueeze(columns, last)  grid = Concat<axis = -1>(first, second)
    y = ScatterND(x, grid, updates)
"""


@pytest.mark.parametrize("is_fed", [False, True])
def test_a_grid_of_indices_is_inverted_along_each_axis(device, is_fed):
    lines = {"down": np.array([[4], [-1], [4], [0]]), "across": np.array([2, 3, 2])}
    feeds = {"x": random(300, 400, 2), "updates": random(4, 3, 2)} | (lines if is_fed else {})
    model = graph(ASSIGNED, feeds, both=[4, 3], last=[-1], **({} if is_fed else lines))
    with texelc.compile(model, device) as compiled:
        wanted = expected(feeds["x"], tuple(lines.values()), feeds["updates"], "none")
        np.testing.assert_array_equal(compiled.run(feeds)["y"], wanted)
        scatters = [each for each in compiled.profile(feeds)[0] if each.kernel == "scatter"]
        assert len(scatters) == 2 * is_fed and all(each.traffic < 10_000 for each in scatters)
        if is_fed:
            with pytest.raises(texelc.InputError, match="400 is out of range"):
                compiled.run(feeds | {"across": np.array([2, 400, 2])})
