"""An exported model builds only the kernels that it runs, and keeps them in a folder that it creates."""

import numpy as np
from support import exported
from support.onnx_graphs import parsed, random

import texelc

SOURCE = parsed("g (float[n] x) => (y) { y = Neg(x) }")


def test_only_the_plans_that_run_are_built(device, tmp_path):
    place, cache = (
        exported.build(texelc.compile(SOURCE, device, shapes=[{"x": (3,)}, {"x": (700,)}]), tmp_path),
        "a/b c/",
    )
    model = exported.Exported(place, device, cache_folder=f"{tmp_path}/{cache}")
    for built, size in enumerate((3, 700)):
        assert len(list((tmp_path / cache).glob("*.bin"))) == built
        np.testing.assert_array_equal(model.run({"x": (x := random(size))})["y"], -x)
    assert len(list((tmp_path / cache).glob("*.bin"))) == 2 and not model.warning()


def test_a_folder_that_cannot_be_made_is_named(device, tmp_path):
    place = exported.build(texelc.compile(SOURCE, device, shapes={"x": (3,)}), tmp_path)
    model = exported.Exported(place, device, cache_folder=str(place / "m.h" / "cache"))
    assert "m.h/cache" in model.warning() and "Not a directory" in model.warning()
    np.testing.assert_array_equal(model.run({"x": (x := random(3))})["y"], -x)
