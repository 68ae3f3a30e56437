"""Pictures as inputs, and the tolerances of `--check`."""

import numpy as np
import onnx
import pytest
from PIL import Image
from support.onnx_graphs import graph, random

from texelc.runtime.format.signature import Declared
from texelc.tools import cli
from texelc.tools.common import arrays
from texelc.tools.common.tolerances import Tolerances

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("p.png")


def read(flags, shape, dtype="float32"):
    args = cli._parser().parse_args(["run", "m.onnx", *flags.split()])
    return arrays.read_inputs([Declared("x", dtype, shape)], args)["x"]


def test_a_picture_takes_the_order_and_type_of_its_input():
    planes = PIXELS.transpose(2, 0, 1) / np.float32(255)
    np.testing.assert_array_equal(read("-i p.png", ("n", 3, "h", "w")), [planes], strict=True)
    np.testing.assert_array_equal(read("-i x=p.png", (2, "h", "w", 3), "uint8"), [PIXELS] * 2, strict=True)
    normalised = (planes - np.float32([0.1, 0.2, 0.3])[:, None, None]) * 2
    np.testing.assert_allclose(read("-i p.png --mean 0.1,0.2,0.3 --std 0.5", (3, 6, 8)), normalised, atol=1e-6)
    assert read("-i p.png", (1, 1, 28, 14)).shape == (1, 1, 28, 14)
    assert read("-i p.png --shape x=1x3x5x7", ("n", 3, "h", "w")).shape == (1, 3, 5, 7)


def test_a_photo_is_turned_upright_and_deep_grey_is_scaled():
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera lay on its side.
    Image.fromarray(np.repeat(np.uint8([[0, 255]]), 8, axis=1).repeat(8, axis=0)).save("PHOTO.JPG", exif=exif)
    np.testing.assert_allclose(read("-i PHOTO.JPG", ("h", "w"))[:, 0], [0] * 8 + [1] * 8, atol=0.02)
    Image.fromarray(np.uint16([[0, 0x8000, 0xFFFF]])).save("deep.png")
    assert read("-i deep.png", ("h", "w"), "uint8").tolist() == [[0, 128, 255]]


@pytest.mark.parametrize(
    ("flags", "shape", "message"),
    [
        ("-i p.png", (1, 64, 7, 7), "1, 3 or 4 channels"),
        ("-i p.png --mean 1,2", (1, 3, 7, 7), "--mean has 2 numbers"),
        ("-i p.png --std 0", (1, 3, 7, 7), "cannot be 0"),
        ("-i torn.png", (1, 3, 7, 7), 'cannot read the picture "torn.png"'),
    ],
)
def test_a_picture_that_does_not_fit_is_refused(flags, shape, message, tmp_path):
    (tmp_path / "torn.png").write_bytes((tmp_path / "p.png").read_bytes()[:80])
    with pytest.raises(arrays.InputError, match=message):
        read(flags, shape)


def test_an_fp16_artifact_is_checked_as_fp16():
    feeds = {"x": random(1, 3, 6, 8)}
    onnx.save(graph("a = Conv(x, w)  y = Conv(a, w)", feeds, w=random(3, 3, 1, 1)), "m.onnx")
    assert cli.main(["compile", "m.onnx", "--precision", "fp16"]) == 0
    check = ["run", "m.texelc", "-i", "p.png", "--reference", "m.onnx"]
    assert [cli.main(check), cli.main([*check, "--tolerance", "1e-5"])] == [0, 1]


def test_a_tolerance_follows_the_rounding_before_a_tensor():
    body = """a = Neg(x)  q = QuantizeLinear(a, s)  d = DequantizeLinear(q, s)  f = Flatten(d)  e = Exp(d)
        wq = QuantizeLinear(w, s)  wd = DequantizeLinear(wq, s)  b = Mul(a, wd)
        h = Cast<to = 10>(a)  c = Cast<to = 1>(h)  y = ArgMax(d)"""
    limits = Tolerances(None, "fp32", graph(body, {"x": random(3)}, s=np.float32(0.1), w=random(3)))
    allowed = {name: limits.allowed(name, np.float32([1, -2])) for name in "abcef"}
    assert allowed == pytest.approx({"a": 1e-4, "b": 1e-4, "c": 1e-2, "e": 1 / 127, "f": 0.05}, rel=0.02)
    assert limits.allowed("q", np.uint8([3, 20])) == pytest.approx(1 / 20, rel=0.02)
    assert limits.allowed("y", np.int64([2])) == 0
