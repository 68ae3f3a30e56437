import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from support.counting import counting
from support.onnx_graphs import check, graph, random, reference

import texelc
from texelc import PythonOp

FEEDS = {"x": random(1, 3, 9, 7)}
WEIGHTS = {"k1": random(16, 3, 3, 3) / 5, "k2": random(5, 16, 1, 1) / 4}
LEAKY = PythonOp("LeakyRelu", lambda x, alpha: np.where(x > 0, x, alpha * x))
NETWORK = graph("a = Conv(x, k1)  b = LeakyRelu<alpha = 0.25>(a)  y = Conv(b, k2)", FEEDS, **WEIGHTS)
ALONE = graph("y = Relu(x)", FEEDS)


@pytest.mark.parametrize("options", [{}, {"memory": "texture"}, {"precision": "fp16"}, {"weight_budget": 3000}])
def test_it_runs_between_kernels_on_mapped_memory(each_device, options):
    model = texelc.compile(NETWORK, each_device, custom_ops=[LEAKY], **options)
    assert (model.stats()["python_calls"], model.stats()["launches"]) == (1, 2)
    x, y = cl.array.to_device(model.queue, FEEDS["x"]), cl.array.empty(model.queue, (1, 5, 7, 5), np.float32)
    binding = model.bind({"x": x}, {"y": y})
    with counting() as calls:
        binding.run().wait()
    assert calls.transfers.count("enqueue_map_buffer") == 2
    np.testing.assert_allclose(y.get(), reference(NETWORK, FEEDS)[0], atol=1e-2 if "precision" in options else 1e-5)
    assert [each.kernel for each in model.profile(FEEDS)[0]] == ["conv", "conv"]


def test_several_inputs_and_outputs(device):
    op = PythonOp(
        "Best",
        lambda x, k: ((x * k).max(axis=1), (x * k).argmax()),
        domain="my",
        shape=lambda node: [(node.inputs[0][0], *node.inputs[0][2:]), ()],
        dtypes=["float32", "int64"],
    )
    k = random(3, 1, 1)
    expected = [(FEEDS["x"] * k).max(axis=1), np.asarray((FEEDS["x"] * k).argmax())]
    check(graph("a, b = my.Best(x, k)", FEEDS, "a b", k=k), FEEDS, expected, device=device, custom_ops=[op])


def test_the_padding_of_a_bound_output_stays(device):
    model, padded = texelc.compile(ALONE, device, custom_ops=[PythonOp("Relu", np.abs)]), texelc.Padded(1, 2, 3, 1)
    y = cl.array.to_device(model.queue, np.full((1, 3, 13, 10), np.nan, np.float32))
    model.bind({"x": FEEDS["x"]}, {"y": texelc.View(y.data, layout=padded)}).run().wait()
    expected = np.pad(np.abs(FEEDS["x"]), [(0, 0), (0, 0), (1, 3), (1, 2)], constant_values=np.nan)
    np.testing.assert_array_equal(y.get(), expected)


def test_it_cannot_be_saved(tmp_path):
    with pytest.raises(texelc.ArtifactError, match='a Python function computes "LeakyRelu#1"'):
        texelc.compile(NETWORK, target="cpu", custom_ops=[LEAKY]).save(tmp_path / "m.texelc")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: 1 // 0, "failed: ZeroDivisionError"),
        (lambda x: x.fill(0), "read-only"),
        (lambda x: x[0], r"returned float32\[3, 9, 7\], not float32\[1, 3, 9, 7\]"),
        (lambda x: None, "returned object"),
    ],
)
def test_a_failure_is_reported_and_leaves_the_model_usable(device, wrong, message):
    functions = [np.abs, wrong]
    model = texelc.compile(ALONE, device, custom_ops=[PythonOp("Relu", lambda x: functions.pop()(x))])
    with pytest.raises(texelc.OptionError, match=f'"Relu#0".*{message}'):
        model.run(FEEDS)
    np.testing.assert_array_equal(model.run(FEEDS)["y"], np.abs(FEEDS["x"]))
