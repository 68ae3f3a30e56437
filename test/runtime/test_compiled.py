"""The public API, with the real compiler behind it."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnx.reference
import pyopencl as cl
import pyopencl.array
import pytest
from support.counting import counting
from support.drivers import unchained

import texelc
from texelc.runtime.format.plan import ImageSpec
from texelc.runtime.opencl import description, drivers, images

RANDOM = np.random.default_rng(0)
SHAPE, RESULT = (1, 3, 9, 7), (1, 5, 9, 7)
X = RANDOM.standard_normal(SHAPE, np.float32)


def parse(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


NETWORK = parse(
    """net (float[n, 3, h, w] x) => (float[n, 5, h, w] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, k1)
        b = Relu(a)
        y = Conv<pads = [1, 1, 1, 1]>(b, k2)
    }""",
    k1=RANDOM.standard_normal((16, 3, 3, 3), np.float32),
    k2=RANDOM.standard_normal((5, 16, 3, 3), np.float32),
)
RESHAPE = parse("net (float[6] x, int64[2] to) => (float[?, ?] y) { a = Reshape(x, to)\n y = Transpose(a) }")


def check(actual, x=X):
    (expected,) = onnx.reference.ReferenceEvaluator(NETWORK).run(None, {"x": x})
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_several_shapes_in_one_artifact(device, tmp_path):
    shapes = [SHAPE, (2, 3, 4, 4)]
    texelc.compile(NETWORK, device, shapes=[{"x": shape} for shape in shapes]).save(tmp_path / "m.texelc")
    model = texelc.load(tmp_path / "m.texelc", device)
    for x in (RANDOM.standard_normal(shape, np.float32) for shape in shapes):
        check(model.run({"x": x})["y"], x)


def test_compiling_twice_gives_the_same_artifact_and_needs_no_driver(tmp_path, monkeypatch):
    monkeypatch.setattr(drivers, "platforms", list)
    for name in "ab":
        model = texelc.compile(NETWORK, target="mali-g610", shapes={"x": SHAPE})
        model.save(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert model.stats()["target"] == "mali-g610"
    with pytest.raises(texelc.DeviceError, match="no OpenCL device"):
        model.run({"x": X})


@pytest.mark.parametrize("memory", ["buffer", "texture"])
def test_stats_agree_with_pyopencl(device, memory):
    model = texelc.compile(NETWORK, device, memory=memory)
    with counting() as calls:
        y = model.run({"x": X})["y"]
    check(y)
    stats = model.stats()
    assert stats["launches"] == len(calls.launches)
    assert stats["weight_bytes"] == calls.allocated(constant=True)
    assert stats["activation_bytes"] == calls.allocated(constant=False) - X.nbytes - y.nbytes


@pytest.mark.parametrize("options", [{"memory": "buffer"}, {"memory": "texture"}, {"weight_budget": 4608}])
def test_kernels_may_take_the_arena_and_offsets(device, tmp_path, options):
    source = parse(
        """net (float[1, 3, 9, 7] x) => (float[1, 3, 9, 7] y) {
            a = Conv(x, k1)  b = Conv(a, k2)  c = Conv(b, k2)  d = Sub(c, a)  y = Conv(d, k3)
        }""",
        **{f"k{n}": RANDOM.random((*size, 1, 1), np.float32) for n, size in enumerate([(32, 3), (32, 32), (3, 32)], 1)},
    )
    target = replace(description.describe(device), features=("arena_offsets",))
    texelc.compile(source, target=target, **options).save(tmp_path / "m.texelc")
    with counting() as calls:
        y = texelc.load(tmp_path / "m.texelc", device).run({"x": X})["y"]
    (expected,) = onnx.reference.ReferenceEvaluator(source).run(None, {"x": X})
    np.testing.assert_allclose(y, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    assert not calls.views


def test_an_input_that_decides_a_shape(device, tmp_path):
    model, x = texelc.compile(RESHAPE, device), np.arange(6, dtype=np.float32)
    for to in ([2, 3], [3, -1]):
        model.specialise({"to": to})
    model.save(tmp_path / "m.texelc")
    for each in (model, texelc.load(tmp_path / "m.texelc", device)):
        for to in ([2, 3], [3, -1]):
            np.testing.assert_array_equal(each.run({"x": x, "to": to})["y"], x.reshape(to).T)
        y = cl.array.empty(each.queue, (3, 2), np.float32)
        each.bind({"x": x, "to": np.array([2, 3])}, {"y": y}).run()
        np.testing.assert_array_equal(y.get(), x.reshape(2, 3).T)
    with pytest.raises(texelc.InputError, match='"to" decides a shape'):
        model.bind({"x": x, "to": cl.array.to_device(model.queue, np.array([2, 3]))}, {})


def test_an_initializer_may_be_fed(device):
    source = parse("net (float[3] x, float[3] k) => (float[3] y) { y = Add(x, k) }", k=np.ones(3, np.float32))
    model = texelc.compile(source, device)
    assert model.run({"x": [1, 2, 3]})["y"].tolist() == [2, 3, 4]
    assert model.run({"x": [1, 2, 3], "k": [3, 2, 1]})["y"].tolist() == [4, 4, 4]


def run_bound(model, x, y):
    """A bound run costs the launches of the dense plan, and nothing else."""
    model.specialise({"x": X})
    dense = model.stats()["launches"]
    binding = model.bind({"x": x}, {"y": y})
    with counting() as calls:
        binding.run().wait()
    assert calls.only_launched()
    assert len(calls.launches) == dense


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_padding_of_nan_changes_nothing_and_stays(device, order):
    model, layout = texelc.compile(NETWORK, device), texelc.Padded(1, 2, 3, 1, order)

    def elements(stored, shape):
        place = layout.strided(shape, np.float32)
        return np.ndarray(shape, np.float32, stored, place.offset, place.strides)

    frame, canvas = (np.full(layout.nbytes(shape, "f") // 4, np.nan, np.float32) for shape in (SHAPE, RESULT))
    elements(frame, SHAPE)[...] = X
    x, y = (cl.array.to_device(model.queue, each) for each in (frame, canvas))
    run_bound(model, texelc.View(x.data, SHAPE, layout), texelc.View(y.data, layout=layout))
    check(elements(y.get(), RESULT))
    assert np.count_nonzero(~np.isnan(y.get())) == np.prod(RESULT)
    np.testing.assert_array_equal(x.get(), frame)


def test_images_with_nan_outside_the_tensor(device):
    model = texelc.compile(NETWORK, device, target=unchained(device))
    x, y = (images.create(model.queue.context, ImageSpec(12, 20, "float32")) for _ in "xy")
    for image in (x, y):
        images.write(model.queue, image, np.full((20, 48), np.nan))
    images.write(model.queue, x, np.concatenate([X, np.nan * X[:, :1]], axis=1))
    run_bound(model, texelc.View(x, SHAPE), y)
    check(images.read(model.queue, y, RESULT))
    whole = images.read(model.queue, y, (20, 48))
    assert np.isnan(whole[18:]).all() and np.isnan(whole[:, 28:]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"z": SHAPE}}, 'no input "z"'),
        ({"shapes": {"x": (1, 4, 9, 7)}}, "axis 1 differs"),
        ({"shapes": {"x": (1, 3, -1, 7)}}, "tuple of sizes"),
        ({"shapes": SHAPE}, "expected a dict"),
        ({"shapes": {}}, "give its shape"),
        ({"layouts": {"z": texelc.Texture()}}, 'no port "z"'),
        ({"layouts": {"x": "NHWC"}}, "must be a Strided, Padded or Texture"),
        ({"device": "abacus"}, "no OpenCL device matches"),
    ],
)
def test_wrong_arguments_are_refused(options, message):
    with pytest.raises(texelc.Error, match=message):
        texelc.compile(NETWORK, **options)


def test_the_camera_example_finds_the_ball(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "camera.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines()[-1] == "frame 4: ball at (1500, 180), found at (1500, 180)"
