"""A finite value that half cannot hold is never lost: the model keeps it in fp32, or else says where it is."""

import warnings
from dataclasses import replace

import numpy as np
import pyopencl.array as cla
import pytest
from ml_dtypes import bfloat16
from support import exported, ptx
from support.onnx_graphs import graph, parsed, random, reference

import texelc
from texelc.compiler.driver import Compiler
from texelc.compiler.settings.targets import resolve
from texelc.plans.catalogue import Catalogue
from texelc.runtime.model import contents_of

pytestmark = pytest.mark.filterwarnings("error")

LAYERS = 4
BLOCKS = parsed(
    "g (float[n, 64] x0) => (float[n, 64] y) {"
    + " ".join(
        f"[up{n}] h{n} = MatMul(x{n}, up) r{n} = Relu(h{n}) o{n} = MatMul(r{n}, down) s{n} = Add(o{n}, x{n}) "
        f"x{n + 1} = LayerNormalization(s{n}, gain)"
        for n in range(LAYERS)
    )
    + f" y = Neg(x{LAYERS}) }}",
    up=random(64, 96) * 40,
    down=random(96, 64) / 4000,
    gain=np.full(64, 300, np.float32),
)
FEEDS = {"x0": random(9, 64) * 300}
KEPT = "now kept in fp32"


def assert_close(actual, source=BLOCKS, feeds=FEEDS):
    expected = reference(source, feeds)[0]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-2 * np.abs(expected).max())


@pytest.fixture
def compilations(monkeypatch):
    counted, specialise = [], Compiler.specialise
    monkeypatch.setattr(
        Compiler, "specialise", lambda *given, **named: counted.append(1) or specialise(*given, **named)
    )
    return counted


@pytest.mark.parametrize("memory", ["buffer", "texture"])
def test_all_guilty_layers_are_found_at_once(device, memory, compilations, layers_apart):
    model = texelc.compile(BLOCKS, device, precision="fp16", memory=memory)
    with pytest.warns(UserWarning, match=KEPT) as caught:
        assert_close(model.run(FEEDS)["y"])
    assert len(caught) == 1 and all(f'"up{n}"' in str(caught[0].message) for n in range(LAYERS))
    assert caught[0].filename == __file__
    assert_close(model.run(FEEDS)["y"])
    assert len(compilations) == 3


def test_the_cache_and_the_artifact_remember(device, plan_cache, tmp_path, layers_apart):
    def compiled():
        return texelc.compile(BLOCKS, device, precision="fp16", shapes=[{"x0": (9, 64)}, {"x0": (range(1, 4), 64)}])

    with pytest.warns(UserWarning, match=KEPT):
        (model := compiled()).run(FEEDS)
    model.save(tmp_path / "m.texelc")
    for later in compiled(), texelc.load(tmp_path / "m.texelc", device):
        for feeds in FEEDS, {"x0": FEEDS["x0"][:2]}:
            assert_close(later.run(feeds)["y"], feeds=feeds)


def test_an_artifact_and_its_c_name_the_node(device, tmp_path, layers_apart):
    source = graph("[big] a = MatMul(x, w) y = MatMul(a, w)", feeds := {"x": random(9, 64)}, w=random(64, 64) * 40)
    texelc.compile(source, device, precision="fp16").save(tmp_path / "m.texelc")
    model = texelc.load(tmp_path / "m.texelc", device)
    in_c = exported.Exported(exported.build(model, tmp_path), device)
    for runner, error in (model, texelc.InputError), (in_c, exported.Failure):
        with pytest.raises(error, match=r'"big" computes a value beyond .*keep_fp32'):
            runner.run({"x": feeds["x"] * 300})
        assert_close(runner.run(feeds)["y"], source, feeds)


def test_infinities_and_nan_in_the_data_raise_no_alarm(device, layers_apart):
    feeds = {"x": np.float32([np.inf, -np.inf, np.nan, 65519, -1]).repeat(3).reshape(1, 5, 3)}
    source = graph("y = MaxPool<kernel_shape = [2]>(pooled) pooled = MaxPool<kernel_shape = [2]>(x)", feeds)
    result = texelc.compile(source, device, precision="fp16").run(feeds)["y"]
    np.testing.assert_array_equal(result.ravel(), [np.inf, -np.inf, np.nan, 65504, -1])


def test_a_binding_to_host_arrays_runs_again(device, layers_apart):
    model, y = texelc.compile(BLOCKS, device, precision="fp16"), np.empty((9, 64), np.float32)
    with pytest.warns(UserWarning, match=KEPT):
        model.bind(FEEDS, {"y": y}).run().wait()
    assert_close(y)


def test_a_binding_to_device_memory_loses_one_run_and_says_so(device, layers_apart):
    model = texelc.compile(BLOCKS, device, precision="fp16")
    x, y = cla.to_device(model.queue, FEEDS["x0"]), cla.empty(model.queue, (9, 64), np.float32)
    first, second = (model.bind({"x0": x}, {"y": y}) for _ in range(2))
    for binding in first, second:
        with (
            warnings.catch_warnings(action="ignore"),
            pytest.raises(texelc.InputError, match=f'"up0", which is {KEPT}'),
        ):
            binding.run().wait()
        y.set(np.zeros(y.shape, y.dtype))
        binding.run().wait()
        assert_close(y.get())


class Emulating(Compiler):
    def emit(self, module, store):
        return ptx.emulated(super().emit(module, store))


INSIDE = {
    "a sum in half": "a = Conv(x, small) [product] b = Conv(a, cancelling) y = Conv(b, small)",
    "a window in half": "a = Conv(x, small) [product] b = Conv<group = 32>(a, taps) y = Conv(b, small)",
    "a computed operand": "a = Conv(x, small) m = Mul(a, nine) [product] b = Conv(m, tiny) "
    "c = Conv(b, small) y = Add(c, a)",
}


@pytest.mark.parametrize(
    ("case", "target"), [*((case, "mali-g610") for case in INSIDE), ("a computed operand", "desktop-gpu")]
)
def test_an_overflow_inside_a_product(device, case, target, layers_apart):
    """Each stored tensor fits in half. What does not is a part of a sum, or an operand that is never stored."""
    if target == "mali-g610" and "cl_khr_fp16" not in device.extensions and "operand" not in case:
        pytest.skip("this driver adds in fp32")
    signs = np.float32([2] * 16 + [-2] * 15 + [-1]).reshape(1, 32, 1, 1)
    weights = {"small": np.eye(32, dtype=np.float32)[..., None, None], "nine": np.float32(9)}
    weights |= {"cancelling": np.tile(signs, (32, 1, 1, 1)), "tiny": weights["small"] / 16}
    weights["taps"] = np.tile(np.float32([[3, 3, 3], [0, 1, 0], [-3, -3, -3]]), (32, 1, 1, 1))
    feeds = {"x": np.full((1, 32, 24, 24), 10_000, np.float32)}
    source = graph(INSIDE[case], feeds, **weights)
    features = ("fp16",) if target == "mali-g610" else ("ptx_async_copy", "ptx_mma", "ptx_shuffle")
    compiler = Emulating(source, replace(resolve(target), features=features, alignment=4096), precision="fp16")
    model = texelc.Model(Catalogue(compiler.signature, compiler), device)
    assert np.isnan(model.run({"x": feeds["x"] * np.float32("nan")})["y"]).all()
    with pytest.warns(UserWarning, match=f'{KEPT}: "product"'):
        assert_close(model.run(feeds)["y"], source, feeds)


def test_a_cache_that_overflows_moves_to_fp32_with_its_rows(device):
    source = parsed(
        """g (float[1, n, 16] x, float[1, p, 16] past) => (float[1, t, 16] y, float[1, t, 16] present) {
            [append] present = Concat<axis = 1>(past, x) y = MatMul(present, w)
        }""",
        w=random(16, 16) / 100,
    )
    model = texelc.compile(source, device, precision="fp16", state="auto")
    early, other, x = model.new_state(), model.new_state(), random(1, 2, 16).astype(np.float16).astype(np.float32)
    for state in early, other:
        model.run({"x": x}, state)
    with pytest.warns(UserWarning, match=f'{KEPT}: "append"'):
        result = model.run({"x": x * 1e5}, early)["y"]
    assert_close(result, source, {"x": x * 1e5, "past": x})
    assert_close(model.run({"x": x}, other)["y"], source, {"x": x, "past": x})
    assert early.length == other.length == 4


RULES = {
    "a running sum": "a = MatMul(x, w) r = Abs(a) c = CumSum(r, zero) d = Div(c, big) y = MatMul(d, w)",
    "the mean of norms": "a = MatMul(x, w) g = ReduceL2(a, rows) m = ReduceMean(g) n = Div(g, m) y = MatMul(n, w)",
    "the logarithm of a softmax": "a = MatMul(x, faint) s = Softmax(a) l = Log(s) y = ReduceMean(l) z = ReduceMax(s)",
    "a tiny weight": "a = MatMul(x, tiny) y = MatMul(a, w)",
}


@pytest.mark.parametrize("rule", RULES)
def test_what_stays_in_fp32_from_the_start(device, rule):
    w, feeds = random(16, 16) / 4, {"x": random(3000, 16) * 3000}
    constants = {"w": w, "faint": w / 500, "tiny": w / 1e7, "zero": 0, "rows": [0], "big": np.float32(3000)}
    source = graph(RULES[rule], feeds, "y z" if "z =" in RULES[rule] else "y", **constants)
    assert_close(texelc.compile(source, device, precision="fp16").run(feeds)["y"], source, feeds)


def test_bfloat16_keeps_its_range_on_every_plan(device):
    x, w, v = (each.astype(bfloat16) for each in (random(17, 32) * 300, random(32, 32) * 300, random(32, 8) / 1000))
    text = "g (bfloat16[n, 32] x) => (bfloat16[n, 8] y) { h = MatMul(x, w) r = Relu(h) y = MatMul(r, v) }"
    model = texelc.compile(parsed(text, w=w, v=v), device, precision="fp16")
    expected = np.maximum(x.astype(float) @ w.astype(float), 0) @ v.astype(float)
    for rows in 4, 17:
        actual = model.run({"x": x[:rows]})["y"].astype(float)
        np.testing.assert_allclose(actual, expected[:rows], atol=2e-2 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("bounding", "greatest_sum"),
    [
        ("Clip(a, zero, six)", 6 * 64),
        ("Sigmoid(a)", 64),
        ("Tanh(a)", 64),
        ("HardSigmoid(a)", 64),
        ("RMSNormalization(a, ones)", 64),
    ],
)
def test_only_a_result_that_cannot_overflow_goes_unchecked(device, bounding, greatest_sum, layers_apart):
    feeds = {"x": np.ones((9, 64), np.float32)}

    def scaled(total):
        body = f"a = MatMul(x, first)  b = {bounding}  h = MatMul(b, w)  y = MatMul(h, last)"
        weights = {"first": 1 + random(64, 64) / 99, "last": random(64, 64) / 99, "ones": np.ones(64, np.float32)}
        w = (1 + random(64, 64) / 99) * (total / greatest_sum)
        return graph(body, feeds, opset=23, w=w, zero=np.float32(0), six=np.float32(6), **weights)

    small = texelc.compile(scaled(100), device, precision="fp16")
    assert "MatMul#2" not in {check.node for check in contents_of(small).programs[0].plan.checks}
    large = texelc.compile(source := scaled(70_000), device, precision="fp16")
    with pytest.warns(UserWarning, match=KEPT):
        assert_close(large.run(feeds)["y"], source, feeds)
