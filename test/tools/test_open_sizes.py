"""A model that cannot run on a picture of one pixel makes the commands ask for a shape."""

import re
import shlex

import onnx
import pytest
from support.onnx_graphs import parsed, random

from texelc.tools.cli import main

PYRAMID = """g (float[batch, 3, height, width] images) => (float[batch, 6, height, width] y)
    <float[4] two = {1, 1, 2, 2}> { small = Conv<strides = [2, 2]>(images, w)
    large = Resize(small, "", two)  y = Concat<axis = 1>(images, large) }"""


@pytest.mark.parametrize("command", ["run", "bench"])
def test_a_detector_asks_for_a_shape_that_then_works(command, tmp_path, capsys):
    onnx.save(parsed(PYRAMID, w=random(3, 3, 1, 1)), path := tmp_path / "detector.onnx")
    assert main([command, str(path)]) == 1
    asked = re.search(r"error: give a shape, as in (--shape images=1x3x640x640), or a file", capsys.readouterr().err)
    assert asked and main(["run", str(path), "--check", *shlex.split(asked[1])]) == 0
