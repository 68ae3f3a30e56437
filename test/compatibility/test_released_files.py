"""Files of each released format version still open whole. Add a folder for a new version; never change an old one."""

from pathlib import Path

import numpy as np
import pytest
from support import drivers

import texelc
from texelc._matmul import product_model
from texelc.compiler.driver import Compiler
from texelc.compiler.tuning.records import Records
from texelc.runtime.format import steps
from texelc.runtime.format.files import artifact
from texelc.runtime.format.files.profiles import read_profile
from texelc.runtime.format.plan import Upload
from texelc.runtime.format.request import Request
from texelc.runtime.format.target import Target

V1, V2 = (Path(__file__).parent / folder for folder in ("v1", "v2"))


@pytest.mark.parametrize("name", ["buffers", "textures", "budgets", "offsets"])
def test_an_artifact_gives_onnxruntimes_result(each_device, name):
    results = "gpu_results.npz" if name in ("offsets", "chains") else "results.npz"
    with np.load(V1 / results) as saved, texelc.load(V1 / f"{name}.texelc", each_device) as model:
        np.testing.assert_allclose(*model.run({"x": saved["x"]}).values(), saved["y"], rtol=0, atol=1e-4)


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


def test_an_artifact_keeps_its_chains():
    (program,) = artifact.read(V1 / "chains.texelc").programs
    (chain, *_), plan = steps.chains(program.plan), program.plan
    assert len(steps.enqueued(plan)) < len(steps.launches(plan))
    assert "-cl-nv-maxrregcount=" in plan.kernels[chain.launch.kernel].options


def test_chains_of_version_1_still_run(device):
    drivers.needs(device, "ptx_chains")
    test_an_artifact_gives_onnxruntimes_result(device, "chains")


def test_a_streamed_weight_is_awaited_by_its_reader():
    (program,) = artifact.read(V1 / "offsets.texelc").programs
    uploads = [step for step in program.plan.steps if isinstance(step, Upload)]
    assert uploads and all(upload.through_arena for upload in uploads)
    assert sorted(each for launch in steps.launches(program.plan) for each in launch.awaits) == [*range(len(uploads))]


def test_a_profile_with_matrix_units_keeps_all_that_they_stood_for():
    assert read_profile(V1 / "nvidia.json").has("ptx_mma", "ptx_async_copy", "ptx_shuffle", "ptx_chains")


@pytest.mark.parametrize(("name", "runs"), [("ranged", 3), ("flow", 2), ("state", 3)])
def test_an_artifact_of_version_2_gives_onnxruntimes_results(each_device, name, runs):
    """In "state", later runs give an empty output for a cache that is written once."""
    with np.load(V2 / "results.npz") as saved, texelc.load(V2 / f"{name}.texelc", each_device) as model:
        state = model.new_state() if model.has_state else None
        for run in range(runs):
            feeds = {each.name: saved[f"{name} {run} {each.name}"] for each in model.inputs}
            actual = model.run(feeds, state=state)["y"]
            np.testing.assert_allclose(actual, saved[f"{name} {run} expected"], rtol=0, atol=1e-4)


def test_a_profile_of_version_2_keeps_its_fields():
    target = read_profile(V2 / "nvidia.json")
    assert (target.name, target.compute_units) == ("NVIDIA H200", 132) and target.has("ptx_wgmma", "ptx_chains")


def test_a_profile_of_version_2_keeps_the_costs_that_its_user_changed(tmp_path):
    assert not read_profile(V2 / "nvidia.json").product_costs
    (tmp_path / "own.json").write_text((V2 / "nvidia.json").read_text().replace("302.0", "99.0"))
    assert [(each.unit, each.latency) for each in read_profile(tmp_path / "own.json").product_costs] == [("mma", 99)]


def test_records_of_the_schedules_that_were_merged_give_the_same_tiles():
    """Rows and columns were counted in vectors or fragments, and attention's queries in warps."""
    stored = Records.read(V1 / "nvidia.tuning").for_target(Target("NVIDIA H100 80GB HBM3", "desktop"))
    sizes = "rows", "columns", "team", "teams", "queries", "keys"
    assert {each.config["schedule"]: [each.config[n] for n in sizes if n in each.config] for each in stored} == {
        "tiled": [4, 4],
        "tiled-mma": [16, 32],
        "tiled-wgmma": [64, 32],
        "attention-tiled-mma": [32, 1, 16, 32],
        "attention-tiled-wgmma": [128, 1, 64, 64],
    }


def test_the_precision_of_version_1_is_found_from_its_kernels():
    found = {name: artifact.read(V1 / f"{name}.texelc").programs[0].plan.precision for name in ("buffers", "halves")}
    assert found == {"buffers": "fp32", "halves": "fp16"}
