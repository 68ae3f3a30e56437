"""Files of each released format version still open whole. Add a folder for a new version; never change an old one."""

from pathlib import Path

import numpy as np
import pytest

import texelc
from texelc._matmul import product_model
from texelc.compiler.driver import Compiler
from texelc.runtime.format.plan import Request
from texelc.runtime.format.profiles import read_profile

V1 = Path(__file__).parent / "v1"


@pytest.mark.parametrize("name", ["buffers", "textures", "budgets"])
def test_an_artifact_gives_onnxruntimes_result(each_device, name):
    with np.load(V1 / "results.npz") as saved, texelc.load(V1 / f"{name}.texelc", each_device) as model:
        np.testing.assert_allclose(model.run({"x": saved["x"]})["y"], saved["y"], rtol=0, atol=1e-4)


def test_a_profile_keeps_its_fields():
    target = read_profile(V1 / "board.json")
    assert (target.name, target.kind, target.features) == ("adreno-650", "mobile", ("image_from_buffer",))
    assert (target.max_allocation, target.image_pitch_alignment, target.texture_cost) == (951 << 20, 64, 0.8)


def test_a_tuning_record_still_decides_its_kernel():
    compiler = Compiler(
        product_model(np.dtype(np.float32)), read_profile(V1 / "board.json"), tuning=V1 / "board.tuning"
    )
    (launch,) = compiler.specialise(Request({"a": (70, 16), "b": (16, 8)})).plan.steps
    assert (launch.global_size, launch.local_size) == ((20,), (4,))
